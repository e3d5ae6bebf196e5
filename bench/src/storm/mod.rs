//! `storm`: aborts in flight, while the other side carries on, freezes or dies.
//!
//! This process aborts, and its child is the other side. Both run the same [`Party`].

mod party;
mod peer;
mod round;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use kvferry::{ErrorKind, Gate, Phase};
use rustix::process::Signal;

use self::party::{Damage, Party, Scope};
use self::peer::Peer;
pub use self::peer::obey_parent;
use self::round::{Round, Settlement, Verdict};
use crate::flags::{EngineFlags, LOOPBACK, PoolFlags};
use crate::progress::Progress;
use crate::report::Report;
use crate::samples::Samples;
use crate::units::parse_count;
use crate::waiting::{self, sleep_until};

/// Blocks that are not back this long after their abort count as leaked.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for transfers that run their course, on however slow a link.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);
/// The time that stray bytes get to land before the canaries are checked.
const AFTERMATH: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Side {
    Sender,
    Receiver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Fault {
    None,
    Kill,
    Freeze,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Sabotage {
    Source,
    Canary,
    Lease,
}

#[derive(Clone, Debug, Args)]
pub struct Flags {
    /// How often to fill the pool with transfers and abort them
    #[arg(long, value_name = "N", value_parser = parse_count, default_value_t = 10)]
    cycles: usize,

    /// Transfers at a time, which share the pool evenly
    #[arg(long, value_name = "N", value_parser = parse_count, default_value_t = 300)]
    concurrency: usize,

    /// Who aborts
    #[arg(long, value_enum, ignore_case = true, default_value_t = Side::Receiver)]
    side: Side,

    /// What happens to the other side in mid-transfer
    #[arg(long, value_enum, ignore_case = true, default_value_t = Fault::None)]
    fault: Fault,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    engine: EngineFlags,

    /// Damage the source, damage a canary or keep a lease, to show that the counters notice.
    #[arg(long, value_enum, hide = true)]
    sabotage: Option<Sabotage>,
}

#[derive(Default)]
struct Tally {
    aborted_in_flight: usize,
    succeeded: usize,
    wrong_successes: usize,
    damage: Damage,
    releases: Samples,
    probe_failure: Option<String>,
}

struct Storm<'a> {
    flags: &'a Flags,
    party: Party,
    peer: Peer,
    rounds: u64,
    /// The aborts of a cycle are spread over this time.
    span: Duration,
    tally: Tally,
}

pub fn run(flags: &Flags) -> Result<Report> {
    let progress = Progress::new("setting up");
    flags.pool.check_holds(flags.concurrency, "--concurrency")?;
    let mut party = Party::new(flags, flags.side, LOOPBACK)?;
    let peer = Peer::spawn(&party.sender)?;
    party.sender.clone_from(&peer.sender);
    let tally = Tally::default();
    let mut storm = Storm { flags, party, peer, rounds: 0, span: Duration::ZERO, tally };
    storm.run(&progress).map_err(|error| storm.peer.child.explain(error))
}

impl Storm<'_> {
    fn run(&mut self, progress: &Progress) -> Result<Report> {
        let flags = self.flags;
        // The first fill opens the lanes and takes the page faults; the second is timed.
        for _ in 0..2 {
            let (time, failure) = self.transfer(Scope::Pool)?;
            ensure!(failure.is_none(), "a plain transfer failed: {}", failure.unwrap_or_default());
            self.audit()?;
            self.span = time.mul_f64(0.7);
            if !self.tally.is_intact() {
                break;
            }
        }
        let link =
            if flags.side == Side::Receiver { self.party.link()? } else { self.peer.link()? };

        let mut cycles = 0;
        while cycles < flags.cycles && self.tally.is_intact() {
            let stage = format!("{} aborted in flight", self.tally.aborted_in_flight);
            progress.show(cycles as f64 / flags.cycles as f64, stage);
            cycles += 1;
            self.cycle().with_context(|| format!("in cycle {cycles}"))?;
        }
        if self.tally.is_intact() {
            self.probe(Scope::Pool)?;
        }

        let (mut report, tally) = (Report::default(), &mut self.tally);
        let probe_ok = tally.is_intact();
        let Damage { leaked_blocks, late_bytes } = tally.damage;
        report.link(&link);
        flags.pool.memory.describe(self.party.cache(), &mut report);
        report.text("side", "aborting side", &format!("{:?}", flags.side).to_lowercase());
        report.text("fault", "fault", &format!("{:?}", flags.fault).to_lowercase());
        report.count("cycles", "cycles", cycles);
        report.count("concurrency", "transfers a cycle", flags.concurrency);
        report.count("aborted_in_flight", "aborted in flight", tally.aborted_in_flight);
        report.count("succeeded", "succeeded before the abort", tally.succeeded);
        report.count("leaked_blocks", "leaked blocks", leaked_blocks);
        report.count("late_bytes", "late bytes", late_bytes);
        report.count("wrong_successes", "wrong successes", tally.wrong_successes);
        report.flag("probe_ok", "probes succeeded", probe_ok && tally.probe_failure.is_none());
        report.micros("release_p50_us", "release, median", tally.releases.percentile(50));
        report.micros("release_p99_us", "release, p99", tally.releases.percentile(99));
        report.micros("release_max_us", "release, worst", tally.releases.max());
        flags.pool.memory.report_copy_rates(flags.pool.block_bytes, &mut report)?;
        report.require(leaked_blocks == 0, format!("{leaked_blocks} blocks leaked"));
        report.require(late_bytes == 0, format!("{late_bytes} bytes changed after their release"));
        let wrong = tally.wrong_successes;
        report.require(wrong == 0, format!("{wrong} transfers succeeded wrongly"));
        if let Some(failure) = &tally.probe_failure {
            report.require(false, format!("a probe failed: {failure}"));
        }
        report.require(
            tally.aborted_in_flight > 0 || !probe_ok,
            "no abort landed in flight, so nothing was shown; raise --pool-bytes or --cycles",
        );
        Ok(report)
    }

    fn cycle(&mut self) -> Result<()> {
        let Flags { fault, concurrency, side, .. } = *self.flags;
        let (mut round, began) = self.begin(Scope::Pool)?;
        let at = |fraction| began + self.span.mul_f64(fraction);
        let mut aborts: Vec<_> =
            (0..concurrency).map(|index| (at(fastrand::f64()), index)).collect();
        aborts.sort_unstable();
        let fault_before = (concurrency as f64 * (0.1 + 0.4 * fastrand::f64())) as usize;

        let (mut in_flight, mut peer_is_dead) = (0, false);
        for (nth, (time, index)) in aborts.into_iter().enumerate() {
            if !peer_is_dead {
                sleep_until(time);
            }
            match fault {
                Fault::Freeze if nth == fault_before => self.peer.child.freeze()?,
                Fault::Kill if nth == fault_before => {
                    self.peer.child.signal(Signal::KILL)?;
                    peer_is_dead = true;
                }
                _ => {}
            }
            let session = &round.sessions()[index];
            let (phase, aborted_at) = (session.status().phase, Instant::now());
            let abort_won = session
                .abort()
                .outcome
                .is_err_and(|error| error.kind() == ErrorKind::Aborted && !error.is_from_peer());
            let was_moving = matches!(phase, Phase::Transferring | Phase::Committing);
            in_flight += usize::from(abort_won && was_moving);
            // A dead receiver can't see the refill, and the other aborts race with news of its death.
            match side {
                Side::Sender if !peer_is_dead => round.reuse_now(index, aborted_at),
                _ => round.reuse_on_release(index, aborted_at),
            }
        }
        let ours = self.party.settle(round, RELEASE_TIMEOUT)?;
        ours.release_times.iter().for_each(|&time| self.tally.releases.push(time));
        let succeeded = ours.verdicts.iter().filter(|&&verdict| verdict != Verdict::Failed).count();
        self.tally.aborted_in_flight += in_flight;
        self.tally.succeeded += succeeded;
        // Keep the aborts in flight, with a few close enough to the end to race with the commit.
        if succeeded * 2 > concurrency {
            self.span /= 2;
        } else if succeeded == 0 && fault == Fault::None {
            self.span = self.span.mul_f64(1.25);
        }

        let theirs = if peer_is_dead {
            self.peer.restart()?;
            Settlement::default()
        } else {
            self.peer.child.signal(Signal::CONT)?;
            self.peer.settle()?
        };
        self.count(&ours, &theirs);
        self.probe(Scope::Probe)
    }

    /// A transfer that must succeed, and then a check of every block.
    fn probe(&mut self, scope: Scope) -> Result<()> {
        self.tally.probe_failure = self.transfer(scope)?.1;
        std::thread::sleep(AFTERMATH);
        self.audit()
    }

    /// Lets a round run its course. Returns its time, and the first failure on either side.
    fn transfer(&mut self, scope: Scope) -> Result<(Duration, Option<String>)> {
        let (mut round, began) = self.begin(scope)?;
        for session in round.sessions() {
            let _ = session.wait_until(began + TRANSFER_TIMEOUT);
        }
        let time = began.elapsed();
        round.reuse_all_on_release();
        let ours = self.party.settle(round, RELEASE_TIMEOUT)?;
        let theirs = self.peer.settle()?;
        self.count(&ours, &theirs);
        Ok((time, ours.first_failure.or(theirs.first_failure)))
    }

    /// Starts a round on both sides, and lets all its transfers go at the same moment.
    fn begin(&mut self, scope: Scope) -> Result<(Round, Instant)> {
        self.rounds += 1;
        self.peer.start(self.rounds, scope)?;
        let gate = Gate::new();
        let round = self.party.start(self.rounds, scope, Some(&gate))?;
        waiting::until_met(round.sessions())?;
        let began = Instant::now();
        gate.open();
        Ok((round, began))
    }

    fn count(&mut self, ours: &Settlement, theirs: &Settlement) {
        let (sent, received) = match self.flags.side {
            Side::Sender => (&ours.verdicts, &theirs.verdicts),
            Side::Receiver => (&theirs.verdicts, &ours.verdicts),
        };
        let is_wrong = |&(index, &verdict): &(usize, &Verdict)| match verdict {
            Verdict::Failed => false,
            Verdict::Succeeded => sent.get(index) == Some(&Verdict::Failed),
            Verdict::WrongBytes => true,
        };
        self.tally.wrong_successes += received.iter().enumerate().filter(is_wrong).count();
    }

    fn audit(&mut self) -> Result<()> {
        self.peer.begin_audit()?;
        self.tally.damage += self.party.audit()?;
        self.tally.damage += self.peer.finish_audit()?;
        Ok(())
    }
}

impl Tally {
    /// Whether it makes sense to go on.
    fn is_intact(&self) -> bool {
        self.damage.leaked_blocks == 0 && self.probe_failure.is_none()
    }
}
