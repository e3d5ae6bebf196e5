//! What several benchmarks set up alike.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kvferry::{Cache, EngineBuilder, Layout, Memory, Receipt, RecvSession, SendSession};

pub const PAGE_BYTES: usize = 4096;

/// An id that no session of this process has had.
pub fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// All ids of a pool, in random order.
pub fn shuffled(pool_blocks: u32, seed: u64) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..pool_blocks).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut ids);
    ids
}

/// The regions of `layout` as the caller's own memory. A page costs nothing until it is touched.
pub fn foreign_regions(layout: &Layout) -> Vec<Memory> {
    let region = |len: usize| {
        let mut owner = vec![0u8; len + PAGE_BYTES];
        let start = owner.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE_BYTES));
        // SAFETY: the range lies within the buffer of `owner`, which nothing else can reach.
        unsafe { Memory::from_host_pointer(start, len, owner) }.unwrap()
    };
    layout.region_bytes().unwrap().into_iter().map(region).collect()
}

/// Runs `work`, and says how long it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    let result = work();
    (result, began.elapsed())
}

/// Whose memory a cache is in.
#[derive(Clone, Copy)]
pub enum Owner {
    Library,
    Caller,
}

/// A prefill and a decode engine in this process, each with a cache.
pub struct Pair {
    pub source: Cache,
    pub destination: Cache,
    pub prefill: SocketAddr,
}

impl Pair {
    pub fn new(settings: EngineBuilder, layout: &Layout, owner: Owner) -> Self {
        let prefill = settings.clone().listen("127.0.0.1:0").build().unwrap();
        let decode = settings.build().unwrap();
        let [source, destination] = [&prefill, &decode].map(|engine| match owner {
            Owner::Library => engine.allocate(layout).unwrap(),
            Owner::Caller => engine.register(layout, foreign_regions(layout)).unwrap(),
        });
        Self { source, destination, prefill: prefill.local_addr().unwrap() }
    }

    pub fn start(&self, from: &[u32], to: &[u32]) -> (SendSession, RecvSession) {
        let id = fresh_id();
        let send = self.source.send(id, from).start().unwrap();
        (send, self.destination.recv(id, [self.prefill], to).start().unwrap())
    }

    /// Moves blocks, and waits until both sides have succeeded.
    pub fn transfer(&self, from: &[u32], to: &[u32]) -> Receipt {
        let (send, recv) = self.start(from, to);
        let receipt = recv.wait().unwrap();
        send.wait().unwrap();
        receipt
    }
}
