//! Scattered blocks over each link, between two engines in this process.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use kvferry::{Engine, EngineBuilder, Layout, LinkKind};

use crate::fixtures::{Owner, PAGE_BYTES, Pair, shuffled, timed};

const POOL_BYTES: usize = 256 << 20;
/// The bytes of a block, and the blocks of a request.
const SHAPES: [(usize, usize); 3] = [(4 << 10, 4096), (32 << 10, 2048), (2 << 20, 32)];

pub fn transfers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("link");
    group.sampling_mode(SamplingMode::Flat).sample_size(20);
    for (name, link, io_uring, owner) in [
        ("tcp", LinkKind::Tcp, true, Owner::Library),
        ("tcp-epoll", LinkKind::Tcp, false, Owner::Library),
        ("local", LinkKind::Local, true, Owner::Library),
        ("local-foreign", LinkKind::Local, true, Owner::Caller),
        ("rdma", LinkKind::Rdma, true, Owner::Library),
    ] {
        let settings = Engine::builder().link(link).io_uring(io_uring);
        if link == LinkKind::Rdma
            && let Err(why) = settings.clone().build()
        {
            eprintln!("link/{name} is not measured: {why}");
            continue;
        }
        for (block_bytes, blocks) in SHAPES {
            let mut workload = None;
            group.throughput(Throughput::BytesDecimal((block_bytes * blocks) as u64));
            group.bench_function(format!("{name}/{}KiB-x{blocks}", block_bytes >> 10), |bencher| {
                let workload = workload.get_or_insert_with(|| {
                    Workload::new(settings.clone(), link, owner, block_bytes, blocks)
                });
                bencher.iter_custom(|requests| workload.sample(requests));
            });
        }
    }
    group.finish();
}

struct Workload {
    pair: Pair,
    link: LinkKind,
    block_bytes: usize,
    blocks: usize,
    sources: Vec<u32>,
    destinations: Vec<u32>,
    requests: usize,
}

impl Workload {
    fn new(
        settings: EngineBuilder,
        link: LinkKind,
        owner: Owner,
        block_bytes: usize,
        blocks: usize,
    ) -> Self {
        let pool_blocks = (POOL_BYTES / block_bytes) as u32;
        let pair = Pair::new(settings, &Layout::opaque(pool_blocks, block_bytes), owner);
        for block in 0..pool_blocks {
            pair.source.write(block, &content(block, block_bytes)).unwrap();
        }
        let [sources, destinations] = [1, 2].map(|seed| shuffled(pool_blocks, seed));
        Self { pair, link, block_bytes, blocks, sources, destinations, requests: 0 }
    }

    /// Times some requests. The last one lands in cleared blocks, and is verified byte for byte.
    fn sample(&mut self, requests: u64) -> Duration {
        let mut total = Duration::ZERO;
        for left in (0..requests).rev() {
            let first = self.requests * self.blocks % self.sources.len();
            let [from, to] =
                [&self.sources, &self.destinations].map(|ids| &ids[first..first + self.blocks]);
            if left == 0 {
                self.clear(to);
            }
            let (receipt, took) = timed(|| self.pair.transfer(from, to));
            assert_eq!(receipt.link(), Some(self.link));
            if left == 0 {
                self.verify(from, to);
            }
            total += took;
            self.requests += 1;
        }
        total
    }

    fn clear(&self, blocks: &[u32]) {
        let zeros = vec![0; self.block_bytes];
        blocks.iter().for_each(|&block| self.pair.destination.write(block, &zeros).unwrap());
    }

    fn verify(&self, from: &[u32], to: &[u32]) {
        let mut landed = vec![0; self.block_bytes];
        for (&source, &destination) in from.iter().zip(to) {
            self.pair.destination.read(destination, &mut landed).unwrap();
            assert!(landed == content(source, self.block_bytes), "block {destination} is wrong");
        }
    }
}

/// Each page of the pool repeats a word of its own.
fn content(block: u32, block_bytes: usize) -> Vec<u8> {
    let pages = block_bytes / PAGE_BYTES;
    let page = |index: usize| {
        let number = (block as usize * pages + index + 1) as u64;
        number.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes().repeat(PAGE_BYTES / 8)
    };
    (0..pages).map(page).collect::<Vec<_>>().concat()
}
