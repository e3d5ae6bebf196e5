//! `scale`: how time and memory grow with blocks and sessions.
//!
//! The sender and the receiver are two engines in this process.

mod usage;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use kvferry::{Cache, Engine, EventKind, Layout, Queue};

use crate::content::{Content, scattered};
use crate::flags::EngineFlags;
use crate::progress::Progress;
use crate::report::{ChosenLink, Report};
use crate::samples::median;
use crate::units::{parse_count, parse_seconds, parse_size};
use crate::waiting;

/// The large case of each measurement is this many times the small one.
const SPREAD: usize = 100;

#[derive(Debug, Args)]
pub struct Flags {
    /// Blocks in the large request; the small one has a hundredth
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(100..=1 << 23))]
    blocks: u32,

    /// Sessions at a time in the large case; the small one has a hundredth
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(100..=60_000))]
    sessions: u32,

    /// The size of a block
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "4KiB")]
    block_bytes: usize,

    /// Pairs of runs behind each ratio
    #[arg(long, value_name = "N", value_parser = parse_count, default_value_t = 5)]
    rounds: usize,

    /// How long to watch the idle engines
    #[arg(long, value_name = "S", value_parser = parse_seconds, default_value = "3")]
    idle_seconds: Duration,

    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(flags: &Flags) -> Result<Report> {
    let progress = Progress::new("setting up");
    let (blocks, sessions) = (flags.blocks as usize, flags.sessions as usize);
    let (mut report, resident_before) = (Report::default(), usage::resident_private_bytes()?);
    let mut pair = Pair::new(flags)?;

    progress.show(0.0, "blocks");
    let per_block = compare(flags, blocks, |size| pair.time_per_block(blocks, size, 1))?;
    report.link(&ChosenLink::of(&pair.receiver)?);
    per_block.report("block", "a block", "a request", &mut report);
    let resident = usage::resident_private_bytes()?.saturating_sub(resident_before);

    progress.show(0.4, "sessions");
    let per_session = compare(flags, sessions, |count| pair.time_per_block(sessions, 1, count))?;
    per_session.report("session", "a session", "at a time", &mut report);

    progress.show(0.7, "polls");
    let per_poll = compare(flags, sessions, |waiting| pair.time_per_poll(waiting))?;
    per_poll.report("poll", "a poll", "waiting", &mut report);

    progress.show(0.8, "memory and idling");
    drop(pair);
    report.size("engine_bytes", "memory of an engine", resident / 2);
    measure_waiting(flags, &mut report)?;
    // A run with a wrong byte ends the command with an error.
    report.flag("verified", "verified", true);
    Ok(report)
}

/// On fresh engines, whose tables have no room left over from earlier sessions.
fn measure_waiting(flags: &Flags, report: &mut Report) -> Result<()> {
    let (mut pair, sessions) = (Pair::new(flags)?, flags.sessions as usize);
    pair.time_per_block(1, 1, 1)?;
    let queue = Queue::new()?;
    let sends = usage::heap_growth(|| pair.start_waiting_sends(&queue, sessions))?;
    let receives = usage::heap_growth(|| pair.start_waiting_receives(&queue, sessions))?;
    report.size("waiting_send_bytes", "heap of a waiting send", sends / sessions);
    report.size("waiting_recv_bytes", "heap of a waiting receive", receives / sessions);

    let (began, used_before) = (Instant::now(), usage::processor_time());
    std::thread::sleep(flags.idle_seconds);
    let share = (usage::processor_time() - used_before).div_duration_f64(began.elapsed());
    report.number("idle_cpu_percent", "both engines, idle", share * 100.0, "% of a core");
    Ok(())
}

/// Nanoseconds for each unit of work in the small and the large case, round by round.
struct Comparison {
    sizes: [usize; 2],
    nanos: [Vec<f64>; 2],
}

/// The two cases take turns to go first, after a warm-up of each.
fn compare(
    flags: &Flags,
    large: usize,
    mut nanos_at: impl FnMut(usize) -> Result<f64>,
) -> Result<Comparison> {
    let (sizes, mut nanos) = ([large / SPREAD, large], [Vec::new(), Vec::new()]);
    for round in 0..=flags.rounds {
        for case in [round % 2, 1 - round % 2] {
            let measured = nanos_at(sizes[case])?;
            nanos[case].extend((round > 0).then_some(measured));
        }
    }
    Ok(Comparison { sizes, nanos })
}

impl Comparison {
    fn report(&self, key: &str, unit: &str, setting: &str, report: &mut Report) {
        for (case, name) in ["small", "large"].into_iter().enumerate() {
            let (size, nanos) = (self.sizes[case], median(self.nanos[case].iter().copied()));
            report.number(
                &format!("{key}_{name}_ns"),
                &format!("{unit}, {size} {setting}"),
                nanos,
                "ns",
            );
        }
        let [small, large] = &self.nanos;
        let ratio = median(large.iter().zip(small).map(|(large, small)| large / small));
        report.number(&format!("{key}_ratio"), "  ratio", ratio, "");
    }
}

struct Pair {
    sender: Engine,
    receiver: Engine,
    address: String,
    source: Cache,
    destination: Cache,
    pool_blocks: usize,
    block_bytes: usize,
    next_id: u64,
}

impl Pair {
    fn new(flags: &Flags) -> Result<Self> {
        let (pool_blocks, block_bytes) = (flags.blocks.max(flags.sessions), flags.block_bytes);
        let layout = Layout::opaque(pool_blocks, block_bytes);
        let ((sender, address), receiver) = (flags.engine.sender()?, flags.engine.receiver()?);
        let (source, destination) = (sender.allocate(&layout)?, receiver.allocate(&layout)?);
        let pool_blocks = pool_blocks as usize;
        Content::new(block_bytes).fill(&source, pool_blocks)?;
        Ok(Self {
            sender,
            receiver,
            address,
            source,
            destination,
            pool_blocks,
            block_bytes,
            next_id: 0,
        })
    }

    fn fresh_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    /// Moves and verifies `total` scattered blocks, in requests of `size`, `at_once` at a time.
    /// Returns the nanoseconds a block, for both sides' starts, the transfer and the polls.
    fn time_per_block(&mut self, total: usize, size: usize, at_once: usize) -> Result<f64> {
        let seed = self.fresh_id();
        let [sources, blocks] = [seed, !seed].map(|seed| scattered(self.pool_blocks, seed));
        let (sources, blocks) = (&sources[..total], &blocks[..total]);
        let (queue, mut events) = (Queue::new()?, Vec::new());
        let began = Instant::now();
        for (sources, blocks) in sources.chunks(size * at_once).zip(blocks.chunks(size * at_once)) {
            for (sources, blocks) in sources.chunks(size).zip(blocks.chunks(size)) {
                let id = self.fresh_id();
                self.source.send(id, sources).start_on(&queue)?;
                self.destination.recv(id, [&self.address], blocks).start_on(&queue)?;
            }
            while !queue.is_empty() {
                queue.poll(&mut events, Queue::ALL, Duration::from_secs(1));
                for event in events.drain(..) {
                    if let EventKind::Outcome(Err(error)) = event.kind() {
                        return Err(error.clone().into());
                    }
                }
            }
        }
        let nanos = began.elapsed().as_nanos() as f64 / total as f64;

        let (mut content, zeros) = (Content::new(self.block_bytes), vec![0; self.block_bytes]);
        for (&block, &source) in blocks.iter().zip(sources) {
            let wrong = content.wrong_bytes(&self.destination, block, source.into())?;
            ensure!(wrong == 0, "verification failed: block {block} holds {wrong} wrong bytes");
            self.destination.write(block, &zeros)?;
        }
        Ok(nanos)
    }

    /// The nanoseconds of a poll that reports one session's end, while `waiting` others wait.
    fn time_per_poll(&mut self, waiting: usize) -> Result<f64> {
        const POLLS: usize = 1000;
        let (queue, mut events) = (Queue::new()?, Vec::with_capacity(2));
        self.start_waiting_sends(&queue, waiting)?;
        let mut nanos = Vec::with_capacity(POLLS);
        for _ in 0..POLLS {
            let id = self.fresh_id();
            self.source.send(id, [0]).start_on(&queue)?.abort();
            let began = Instant::now();
            let found = queue.poll(&mut events, 0, Duration::ZERO);
            nanos.push(began.elapsed().as_nanos() as f64);
            ensure!(found == 2, "a poll reported {found} events for one aborted send");
            events.clear();
        }
        Ok(median(nanos))
    }

    fn start_waiting_sends(&mut self, queue: &Queue, count: usize) -> Result<()> {
        for block in 0..count as u32 {
            let id = self.fresh_id();
            self.source.send(id, [block]).start_on(queue)?;
        }
        Ok(())
    }

    /// Returns once the sender has a record of each.
    fn start_waiting_receives(&mut self, queue: &Queue, count: usize) -> Result<()> {
        for block in 0..count as u32 {
            let id = self.fresh_id();
            self.destination.recv(id, [&self.address], [block]).start_on(queue)?;
        }
        waiting::until("the requests to arrive", || {
            self.sender.snapshot().waiting_requests == count
        })
    }
}
