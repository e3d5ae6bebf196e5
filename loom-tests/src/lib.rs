//! loom models over the engine's production types. Without `--cfg loom` this crate is empty.
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test -p kvferry-loom-tests --target-dir target/loom
//! ```
#![cfg(all(loom, test))]

mod commit;
mod release;
mod teardown;
mod waking;

use kvferry::sim::{Read, Rig};
use kvferry::{Cache, Error, ErrorKind, EventKind, Queue, RecvSession, SendSession};
use loom::thread::{Builder, JoinHandle};

const ID: u64 = 1;
/// The engine needs more than loom's default.
const STACK_WORDS: usize = 1 << 15;

/// Checks `body` in every interleaving with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 10_000;
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || spawn(body).join().unwrap());
}

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(STACK_WORDS).spawn(body).unwrap()
}

/// Runs `action` on another thread, as the peer or the link.
fn meanwhile<T: Send + 'static>(
    rig: &Rig,
    action: impl FnOnce(Rig) -> T + Send + 'static,
) -> JoinHandle<T> {
    let rig = rig.clone();
    spawn(move || action(rig))
}

/// A send of block 0 with its one reader attached, and that reader's connection.
fn sending(rig: &Rig, cache: &Cache) -> (SendSession, u64) {
    (cache.send(ID, [0]).start().unwrap(), rig.request(ID, 0, 1))
}

/// A receive into the first blocks, its connection, and a read in flight for each block.
fn receiving<const BLOCKS: usize>(
    rig: &Rig,
    cache: &Cache,
    queue: &Queue,
) -> (RecvSession, u64, [Read; BLOCKS]) {
    let blocks: Vec<_> = (0..BLOCKS as u32).collect();
    let rx = cache.recv(ID, [Rig::PEER], blocks).start_on(queue).unwrap();
    let (connection, reads) = rig.offer(cache, &rx, BLOCKS as u32);
    (rx, connection, reads.try_into().unwrap())
}

fn is_writable(cache: &Cache, block: u32) -> bool {
    cache.write(block, &[0; 8]).is_ok()
}

fn kind<T>(result: Result<T, Error>) -> Result<(), ErrorKind> {
    result.map(drop).map_err(|error| error.kind())
}

fn drain(queue: &Queue) -> Vec<EventKind> {
    let mut events = Vec::new();
    queue.poll(&mut events, 0, std::time::Duration::MAX);
    events.iter().map(|event| event.kind().clone()).collect()
}
