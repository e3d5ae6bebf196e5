//! What a page costs the receiver's CPU before any byte moves.
//!
//! An element is a page: one component of one layer in one of the receiver's blocks.

use std::hint::black_box;
use std::slice;

use criterion::{Criterion, Throughput};
use kvferry::Axis::{Block, Head, Kv, Layer, Token};
use kvferry::planning::Planner;
use kvferry::{Blocks, KvShape, Layout};
use kvferry_transport::internals::RequestBuilder;
use kvferry_transport::{Access, Chunk, ChunkId, LinkKind, Options, Pool, Transport};

use crate::allocations;
use crate::fixtures::{PAGE_BYTES, foreign_regions, shuffled};

const OPAQUE_BLOCKS: u32 = 1 << 17;
const LLAMA_BLOCKS: u32 = 1 << 12;
const LLAMA_PAGES_A_BLOCK: usize = 64;
/// As on the `rdma` link.
const CHUNK_BYTES: usize = 512 << 10;
/// What a request may allocate whatever its size, besides one list of runs for each chunk.
const ALLOCATIONS_A_REQUEST: usize = 48;

fn opaque() -> Layout {
    Layout::opaque(OPAQUE_BLOCKS, PAGE_BYTES)
}

/// Llama-3-8B in 16 bits, for each tensor-parallel rank. With 8 ranks a page has 4 KiB.
fn llama(layout: impl Fn(&KvShape) -> Layout, ranks: u32) -> Vec<Layout> {
    let shape = KvShape::new(LLAMA_BLOCKS, 16).layers(0..32).heads(8, 256);
    (0..ranks).map(|rank| layout(&shape.clone().tensor_parallel(rank, ranks))).collect()
}

/// From the comparison of layouts to the runs of the last chunk.
pub fn planner(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("plan");
    let mut measure = |name, senders: &[Layout], receiver, pool_blocks, blocks, pages: usize| {
        let planner = Planner::new(senders, &receiver).unwrap();
        let [offered, wanted] =
            [1, 2].map(|seed| Blocks::from(&shuffled(pool_blocks, seed)[..blocks]));
        group.throughput(Throughput::Elements(pages as u64));
        group.bench_function(format!("{name}/{blocks}"), |bencher| {
            let consume = |runs| drop(black_box(runs));
            bencher.iter(|| planner.plan(&offered, &wanted, CHUNK_BYTES, consume).unwrap());
        });
    };
    for blocks in [1, 1000, 100_000] {
        measure("opaque", &[opaque()], opaque(), OPAQUE_BLOCKS, blocks, blocks);
    }
    let one_pool = |shape: &KvShape| Layout::tensors(shape, &[], &[Block, Layer, Kv, Head, Token]);
    for (name, senders, mut receivers, blocks) in [
        ("hnd-tp8", llama(Layout::hnd, 8), llama(Layout::hnd, 8), 1),
        ("hnd-tp8", llama(Layout::hnd, 8), llama(Layout::hnd, 8), 512),
        ("one-pool-tp8", llama(one_pool, 8), llama(one_pool, 8), 512),
        ("hnd-tp2-to-tp4", llama(Layout::hnd, 2), llama(Layout::hnd, 4), 512),
        ("nhd-tp2-to-tp4", llama(Layout::nhd, 2), llama(Layout::nhd, 4), 512),
        ("hnd-to-nhd", llama(Layout::hnd, 1), llama(Layout::nhd, 1), 512),
    ] {
        let pages = blocks * LLAMA_PAGES_A_BLOCK;
        measure(name, &senders, receivers.remove(0), LLAMA_BLOCKS, blocks, pages);
    }
    group.finish();
}

/// Leasing, planning, checking chunks, building RDMA READ requests and releasing, for scattered
/// 4 KiB pages. A 400 Gb/s NIC needs a page every 82 ns, and the target is 50 ns: 20 Melem/s.
pub fn whole_cost(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("page");
    let hnd = llama(Layout::hnd, 8);
    for (name, senders, pool_blocks, blocks, pages_a_block) in [
        ("opaque", slice::from_ref(&opaque()), OPAQUE_BLOCKS, 1000, 1),
        ("opaque", slice::from_ref(&opaque()), OPAQUE_BLOCKS, 100_000, 1),
        ("hnd-tp8", &hnd, LLAMA_BLOCKS, 512, LLAMA_PAGES_A_BLOCK),
    ] {
        let pages = blocks * pages_a_block;
        let mut receiver = None;
        group.throughput(Throughput::Elements(pages as u64));
        group.bench_function(format!("{name}/{blocks}"), |bencher| {
            let receiver = receiver.get_or_insert_with(|| {
                let mut receiver = Receiver::new(senders, pool_blocks, blocks);
                receiver.check(pages);
                receiver
            });
            bencher.iter(|| receiver.prepare());
        });
    }
    group.finish();
}

/// The receiver's path from block ids to requests, with no device at its end.
struct Receiver {
    planner: Planner,
    builder: RequestBuilder,
    pool: Pool,
    offered: Blocks,
    ids: Vec<u32>,
    _transport: Transport,
}

impl Receiver {
    /// It has the layout of the first of `senders`.
    fn new(senders: &[Layout], pool_blocks: u32, blocks: usize) -> Self {
        let mut options = Options::default();
        // So that a host with a NIC does not pin memory that is never touched.
        options.link = Some(LinkKind::Tcp);
        let transport = Transport::new(options).unwrap();
        let pool = transport.register(foreign_regions(&senders[0]), pool_blocks).unwrap();
        Self {
            planner: Planner::new(senders, &senders[0]).unwrap(),
            builder: RequestBuilder::new(pool.regions().len() as u32),
            pool,
            offered: shuffled(pool_blocks, 1)[..blocks].into(),
            ids: shuffled(pool_blocks, 2)[..blocks].into(),
            _transport: transport,
        }
    }

    /// Returns the bytes planned and the requests built.
    fn prepare(&mut self) -> (u64, usize) {
        let wanted = Blocks::from(&self.ids);
        let lease = self.pool.lease(self.ids[..].into(), Access::Exclusive, drop).unwrap();
        let mut requests = 0;
        let bytes = self.planner.plan(&self.offered, &wanted, CHUNK_BYTES, |runs| {
            let chunk = Chunk::new(ChunkId(0), self.pool.id(), lease.clone(), runs).unwrap();
            let (_, _, _token, runs) = chunk.into_parts();
            requests += self.builder.build(&runs);
        });
        (bytes.unwrap(), requests)
    }

    /// Asserts that each page gets its request, and that none costs an allocation.
    fn check(&mut self, pages: usize) {
        self.prepare();
        let ((bytes, requests), allocations) = allocations::count(|| self.prepare());
        assert_eq!(bytes, (pages * PAGE_BYTES) as u64);
        // The rare neighbours among the scattered blocks share a request.
        assert!((pages * 99 / 100..=pages).contains(&requests), "{requests} for {pages} pages");
        let chunks = (pages * PAGE_BYTES).div_ceil(CHUNK_BYTES);
        assert!(
            (1..=ALLOCATIONS_A_REQUEST + chunks).contains(&allocations),
            "{allocations} allocations for {pages} pages in {chunks} chunks"
        );
        println!("{allocations} allocations for {pages} pages in {chunks} chunks");
    }
}
