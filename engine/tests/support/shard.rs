//! One rank's part of a model, in which each cell's bytes follow from its global coordinates.

use std::net::SocketAddr;
use std::ops::Range;

use kvferry::{Blocks, Cache, Engine, KvShape, Layout, Page};

use super::{Side, builder, register};

/// One component of one layer, as the test expects the layout to have it.
#[derive(Clone, Debug)]
pub struct Part {
    pub group: usize,
    pub layer: u32,
    pub component: usize,
    pub heads: Range<u32>,
    pub cell_bytes: usize,
    pub block_tokens: u32,
}

impl Part {
    /// The heads of tensor-parallel rank `rank`. With more ranks than heads, neighbours share one.
    pub fn heads_of(total: u32, rank: u32, ranks: u32) -> Range<u32> {
        let first = rank * total / ranks;
        first..first + (total / ranks).max(1)
    }

    fn row(&self, seed: u64, token: u32) -> Vec<u8> {
        let mut row = vec![0; self.heads.len() * self.cell_bytes];
        for (head, cell) in self.heads.clone().zip(row.chunks_mut(self.cell_bytes)) {
            let coordinates = [self.layer, self.component as u32, head, token];
            let seed = coordinates.iter().fold(seed, |seed, &at| seed * 1009 + u64::from(at));
            fastrand::Rng::with_seed(seed).fill(cell);
        }
        row
    }

    /// Each block that `blocks` names, its first position, and its tokens that are named.
    fn pages(&self, blocks: &Blocks) -> Vec<(u32, u32, Range<u32>)> {
        let (tokens, size) = (blocks.tokens(self.group).unwrap_or(0..0), self.block_tokens);
        let starts = (tokens.start / size..).map(|nth| nth * size);
        let page = |(&id, start): (&u32, u32)| {
            (id, start, tokens.start.max(start)..tokens.end.min(start + size))
        };
        blocks.ids(self.group).iter().zip(starts).map(page).collect()
    }

    fn page(&self, block: u32) -> Page {
        Page::new(block).layer(self.layer).component(self.component)
    }
}

pub struct Shard {
    pub engine: Engine,
    pub cache: Cache,
    pub parts: Vec<Part>,
    pub blocks: u32,
}

impl Shard {
    pub fn new(side: Side, layout: &Layout, blocks: u32, parts: Vec<Part>) -> Self {
        let engine = builder(side).workers(1).staging_bytes(4 << 20).build().unwrap();
        Self { cache: register(&engine, layout), engine, parts, blocks }
    }

    /// Rank `rank` of `ranks` of a small HND model: 4 layers, 4 heads, 8 blocks of 4 tokens.
    pub fn small(side: Side, rank: u32, ranks: u32) -> Self {
        let shape = KvShape::new(8, 4).layers(0..4).heads(4, 64).tensor_parallel(rank, ranks);
        let heads = Part::heads_of(4, rank, ranks);
        let part = |index: u32| Part {
            group: 0,
            layer: index / 2,
            component: index as usize % 2,
            heads: heads.clone(),
            cell_bytes: 64,
            block_tokens: 4,
        };
        Self::new(side, &Layout::hnd(&shape), 8, (0..8).map(part).collect())
    }

    pub fn address(&self) -> SocketAddr {
        self.engine.local_addr().unwrap()
    }

    /// Writes these layers of the named tokens, as prefill would.
    #[track_caller]
    pub fn compute(&self, seed: u64, blocks: &Blocks, layers: Range<u32>) {
        for part in self.parts.iter().filter(|part| layers.contains(&part.layer)) {
            for (id, start, tokens) in part.pages(blocks) {
                let page = part.page(id).tokens(tokens.start - start..tokens.end - start);
                let rows: Vec<_> = tokens.map(|token| part.row(seed, token)).collect();
                self.cache.write(page, &rows.concat()).unwrap();
            }
        }
    }

    /// The bytes that the named tokens take on this rank.
    pub fn bytes_of(&self, blocks: &Blocks) -> u64 {
        let tokens = |part: &Part| blocks.tokens(part.group).map_or(0, |tokens| tokens.len());
        let bytes = |part: &Part| (tokens(part) * part.heads.len() * part.cell_bytes) as u64;
        self.parts.iter().map(bytes).sum()
    }

    /// Checks the named tokens, and that the rest of the cache is still zero.
    #[track_caller]
    pub fn assert_holds_only(&self, seed: u64, blocks: &Blocks) {
        for part in &self.parts {
            // Groups may share their memory.
            let other_groups = || blocks.groups().filter(|&group| group != part.group);
            let is_foreign = |id: &u32| other_groups().any(|group| blocks.ids(group).contains(id));
            let (named, row_bytes) = (part.pages(blocks), part.heads.len() * part.cell_bytes);
            for id in (0..self.blocks).filter(|id| !is_foreign(id)) {
                let mut expected = vec![0; part.block_tokens as usize * row_bytes];
                for (_, start, tokens) in named.iter().filter(|page| page.0 == id) {
                    for token in tokens.clone() {
                        expected[(token - start) as usize * row_bytes..][..row_bytes]
                            .copy_from_slice(&part.row(seed, token));
                    }
                }
                let mut found = vec![0xff; expected.len()];
                self.cache.read(part.page(id), &mut found).unwrap();
                assert!(found == expected, "block {id} is wrong in {part:?}");
            }
        }
    }
}
