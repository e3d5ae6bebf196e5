//! A prefill and a decode scheduler under cancellation, written with queues alone.
//!
//! Neither keeps a session handle or blocks on one transfer, and both free blocks in one place only:
//! on a release event. Run it with `cargo run --release -p kvferry --example scheduler`.

use std::time::Duration;

use kvferry::{Cache, Engine, EventKind, Layout, Queue, Release};

const POOL_BLOCKS: u32 = 256;
const BLOCK_BYTES: usize = 64 << 10;
const REQUEST_BLOCKS: usize = 16;
const REQUESTS: u64 = 300;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Worker {
    engine: Engine,
    cache: Cache,
    transfers: Queue,
    free: Vec<u32>,
    succeeded: u64,
    cancelled: u64,
}

impl Worker {
    fn new() -> Result<Self> {
        let engine = Engine::builder().listen("127.0.0.1:0").build()?;
        let cache = engine.allocate(Layout::opaque(POOL_BLOCKS, BLOCK_BYTES))?;
        let free = (0..POOL_BLOCKS).collect();
        Ok(Self { engine, cache, transfers: Queue::new()?, free, succeeded: 0, cancelled: 0 })
    }

    fn allocate(&mut self) -> Vec<u32> {
        self.free.split_off(self.free.len() - REQUEST_BLOCKS)
    }

    /// One scheduler step. However the transfers fare, it waits for a millisecond at most.
    fn step(&mut self, at_least: usize) {
        let mut events = Vec::new();
        self.transfers.poll(&mut events, at_least, Duration::from_millis(1));
        for event in events {
            match event.kind() {
                // A real decode would move the request to its batch, and keep the blocks till its end.
                EventKind::Outcome(Ok(_)) => self.succeeded += 1,
                EventKind::Outcome(Err(_)) => self.cancelled += 1,
                EventKind::Release(Release::Safe) => self.free.extend(event.blocks(0)),
                // Leaked blocks stay out of the pool for good.
                _ => {}
            }
        }
    }
}

fn main() -> Result<()> {
    let (mut prefill, mut decode) = (Worker::new()?, Worker::new()?);
    let peers = [prefill.engine.local_addr().ok_or("prefill does not listen")?];

    let mut next = 0;
    while next < REQUESTS || !prefill.transfers.is_empty() || !decode.transfers.is_empty() {
        let has_room = prefill.free.len().min(decode.free.len()) >= REQUEST_BLOCKS;
        let admits = next < REQUESTS && has_room;
        if admits {
            let (source, destination) = (prefill.allocate(), decode.allocate());
            prefill.cache.send(next, source).start_on(&prefill.transfers)?;
            decode.cache.recv(next, peers, destination).start_on(&decode.transfers)?;
            // Clients hang up at any time, and either side may be the one that hears of it.
            match next % 5 {
                1 => drop(prefill.engine.abort(next - 1)),
                3 => drop(decode.engine.abort(next)),
                _ => {}
            }
            next += 1;
        }
        prefill.step(0);
        decode.step(if admits { 0 } else { 1 });
    }

    for (name, Worker { succeeded, cancelled, free, .. }) in
        [("prefill", prefill), ("decode", decode)]
    {
        println!(
            "{name}: {succeeded} succeeded, {cancelled} cancelled, {} of {POOL_BLOCKS} blocks free",
            free.len()
        );
        assert_eq!((succeeded + cancelled, free.len()), (REQUESTS, POOL_BLOCKS as usize));
    }
    Ok(())
}
