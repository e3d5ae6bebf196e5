//! An engine with one cache of opaque blocks, and the checks that follow every scenario.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use kvferry::{
    Cache, Engine, EngineBuilder, EventKind, Layout, Queue, RecvSession, Release, SendSession,
    Session,
};

use super::{Side, builder, eventually, outcome, received, register, released};

pub const BLOCKS: u32 = 64;
pub const BLOCK_BYTES: usize = 16 << 10;
const CANARY: u8 = 0xca;

pub fn ids(range: Range<u32>) -> Vec<u32> {
    range.collect()
}

/// A prefill node and a decode node of the usual size.
pub fn pair() -> (Node, Node) {
    (Node::new(builder(Side::Prefill)), Node::new(builder(Side::Decode)))
}

/// Checks that a fresh transfer succeeds, and then [audits](Node::audit) both nodes.
#[track_caller]
pub fn settle(prefill: &Node, decode: &Node) {
    decode.probe(prefill);
    prefill.audit();
    decode.audit();
}

/// Its helpers take a transfer's id as the seed of the bytes, and start sessions on `queue`.
pub struct Node {
    pub engine: Engine,
    pub cache: Cache,
    pub queue: Queue,
    pub block_bytes: usize,
    /// One block beyond those asked for, which only probes use.
    pub spare: u32,
    canaries: Mutex<BTreeSet<u32>>,
}

impl Node {
    pub fn new(builder: EngineBuilder) -> Self {
        Self::sized(builder, BLOCKS, BLOCK_BYTES)
    }

    pub fn sized(builder: EngineBuilder, blocks: u32, block_bytes: usize) -> Self {
        Self::on(&builder.build().unwrap(), blocks, block_bytes, |layout| layout)
    }

    /// Another cache on `engine`. `adjust` may give its layout a rank or a fingerprint.
    pub fn on(
        engine: &Engine,
        blocks: u32,
        block_bytes: usize,
        adjust: impl FnOnce(Layout) -> Layout,
    ) -> Self {
        let cache = register(engine, &adjust(Layout::opaque(blocks + 1, block_bytes)));
        Self::around(engine, cache, blocks, block_bytes)
    }

    /// Wraps an opaque cache of `blocks + 1` blocks.
    pub fn around(engine: &Engine, cache: Cache, blocks: u32, block_bytes: usize) -> Self {
        let (engine, queue) = (engine.clone(), Queue::new().unwrap());
        Self { engine, cache, queue, block_bytes, spare: blocks, canaries: Mutex::default() }
    }

    pub fn address(&self) -> SocketAddr {
        self.engine.local_addr().expect("only a prefill node listens")
    }

    /// Writes bytes that differ with the seed and with each block's position in the list.
    #[track_caller]
    pub fn fill(&self, seed: u64, blocks: &[u32]) {
        self.forget_canaries(blocks);
        for (position, &block) in blocks.iter().enumerate() {
            self.cache.write(block, &contents(seed, position, self.block_bytes)).unwrap();
        }
    }

    /// Whether the blocks hold what [`fill`](Self::fill) writes.
    #[track_caller]
    pub fn holds(&self, seed: u64, blocks: &[u32]) -> bool {
        let expected = |position| contents(seed, position, self.block_bytes);
        blocks.iter().enumerate().all(|(position, &block)| self.read(block) == expected(position))
    }

    #[track_caller]
    pub fn read(&self, block: u32) -> Vec<u8> {
        let mut bytes = vec![0; self.block_bytes];
        self.cache.read(block, &mut bytes).unwrap();
        bytes
    }

    /// Fills the blocks and offers them.
    #[track_caller]
    pub fn send(&self, id: u64, blocks: &[u32]) -> SendSession {
        self.fill(id, blocks);
        self.cache.send(id, blocks).start_on(&self.queue).unwrap()
    }

    #[track_caller]
    pub fn recv(&self, id: u64, from: SocketAddr, blocks: &[u32]) -> RecvSession {
        self.forget_canaries(blocks);
        self.cache.recv(id, [from], blocks).start_on(&self.queue).unwrap()
    }

    /// Waits for a receive to succeed, and checks its link, its size and every byte.
    #[track_caller]
    pub fn assert_receives(&self, rx: &Session, blocks: &[u32]) {
        assert_eq!(received(rx).bytes(), (blocks.len() * self.block_bytes) as u64);
        assert!(self.holds(rx.id().as_u64().unwrap(), blocks), "{rx:?} has the wrong bytes");
    }

    /// Waits for the release, and at once writes a canary that the audit expects to find.
    #[track_caller]
    pub fn reuse(&self, session: &Session, blocks: &[u32]) {
        released(session);
        self.plant_canary(blocks);
    }

    #[track_caller]
    pub fn plant_canary(&self, blocks: &[u32]) {
        let canary = vec![CANARY; self.block_bytes];
        blocks.iter().for_each(|&block| self.cache.write(block, &canary).unwrap());
        self.canaries.lock().unwrap().extend(blocks);
    }

    #[track_caller]
    pub fn check_canaries(&self) {
        let canary = vec![CANARY; self.block_bytes];
        for &block in self.canaries.lock().unwrap().iter() {
            assert!(self.read(block) == canary, "block {block} was written after its release");
        }
    }

    pub fn forget_canaries(&self, blocks: &[u32]) {
        let mut canaries = self.canaries.lock().unwrap();
        blocks.iter().for_each(|block| _ = canaries.remove(block));
    }

    /// Receives one block from `prefill`. Whatever either had sent on their control connection
    /// before has then been handled, and a lane is open.
    #[track_caller]
    pub fn probe(&self, prefill: &Node) {
        self.probe_via(prefill, prefill.address());
    }

    #[track_caller]
    pub fn probe_via(&self, prefill: &Node, address: SocketAddr) {
        let id = fresh_id();
        let tx = prefill.send(id, &[prefill.spare]);
        self.assert_receives(&self.recv(id, address, &[self.spare]), &[self.spare]);
        outcome(&tx).unwrap();
    }

    /// Checks that the engine's tables empty, that each session on the queue had one outcome and
    /// then one safe release, and that the canaries are whole.
    #[track_caller]
    pub fn audit(&self) {
        eventually("the engine has no session or request left", || {
            let snapshot = self.engine.snapshot();
            snapshot.sessions.is_empty() && snapshot.waiting_requests == 0
        });
        let snapshot = self.engine.snapshot();
        assert_eq!((snapshot.quarantined_blocks, snapshot.leaked_blocks), (0, 0));

        let (sessions, mut events) = (self.queue.len(), Vec::new());
        self.queue.poll(&mut events, 0, Duration::ZERO);
        assert!(self.queue.is_empty(), "a session was never released");
        let mut histories = HashMap::<_, Vec<_>>::new();
        for event in &events {
            histories.entry((event.id(), event.direction())).or_default().push(event.kind());
        }
        assert_eq!(histories.len(), sessions);
        for (session, history) in histories {
            let is_right =
                matches!(history[..], [EventKind::Outcome(_), EventKind::Release(Release::Safe)]);
            assert!(is_right, "{session:?} had the events {history:?}");
        }
        self.check_canaries();
    }
}

/// An id that no test picks, above all earlier ones.
pub fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Slices of one noise table, since a loop over every byte is slow in a debug build.
fn contents(seed: u64, position: usize, len: usize) -> Vec<u8> {
    const SLICE: usize = 16 << 10;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 2 * SLICE];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    let mut rng = fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4b) ^ position as u64);
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len {
        bytes.extend_from_slice(&rng.u64(..).to_le_bytes());
        let wanted = len.saturating_sub(bytes.len()).min(SLICE);
        bytes.extend_from_slice(&NOISE[rng.usize(..SLICE)..][..wanted]);
    }
    bytes.truncate(len);
    bytes
}
