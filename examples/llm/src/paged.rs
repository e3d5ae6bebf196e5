//! A paged KV cache in kvferry's memory, with its heads split over several engines.
//!
//! A real deployment has one process and one GPU for each shard. Here one process holds them all.

use std::ops::Range;

use anyhow::{Result, ensure};
use kvferry::{Blocks, Cache, Engine, KvShape, Layout, Page};
use rand::seq::SliceRandom;

use crate::files::Config;
use crate::model::{KvStore, Part};

/// The order of the axes within a block: heads (H), tokens (N) and a head's numbers (D).
#[derive(Clone, Copy)]
pub enum Order {
    Hnd,
    Nhd,
}

/// One side's cache, big enough for one request of `tokens` tokens.
pub struct Paging {
    pub order: Order,
    pub shards: usize,
    pub block_tokens: usize,
    pub tokens: usize,
}

impl Paging {
    fn blocks_in_use(&self) -> usize {
        self.tokens.div_ceil(self.block_tokens)
    }

    /// Half of the pool stays free, so that the request's blocks lie scattered.
    fn pool_blocks(&self) -> u32 {
        2 * self.blocks_in_use() as u32
    }

    /// With more shards than heads, neighbours hold copies of one head.
    fn heads(&self, config: &Config, rank: usize) -> Range<usize> {
        let first = |rank| rank * config.kv_heads / self.shards;
        first(rank)..first(rank + 1).max(first(rank) + 1)
    }

    fn layout(&self, config: &Config, rank: usize) -> Layout {
        let (total, shards) = (config.kv_heads, self.shards);
        let shape = KvShape::new(self.pool_blocks(), self.block_tokens as u32)
            .layers(0..config.layers as u32)
            .heads(total as u32, config.head_size() * size_of::<f32>())
            .tensor_parallel(rank as u32, shards as u32);
        let is_even = total.is_multiple_of(shards) || shards.is_multiple_of(total);
        let shape =
            if is_even { shape } else { shape.held_heads(narrow(&self.heads(config, rank))) };
        match self.order {
            Order::Hnd => Layout::hnd(&shape),
            Order::Nhd => Layout::nhd(&shape),
        }
    }
}

pub struct Shard {
    pub engine: Engine,
    pub cache: Cache,
    /// Which of a token's numbers belong to this shard's heads.
    columns: Range<usize>,
}

pub struct PagedStore {
    pub shards: Vec<Shard>,
    /// The request's block ids in token order, the same on every shard.
    block_table: Vec<u32>,
    block_tokens: usize,
    width: usize,
}

impl PagedStore {
    pub fn new(
        config: &Config,
        paging: &Paging,
        new_engine: impl Fn() -> Result<Engine, kvferry::Error>,
    ) -> Result<Self> {
        let shard = |rank| {
            let engine = new_engine()?;
            let cache = engine.allocate(paging.layout(config, rank).fingerprint("llama/f32"))?;
            let heads = paging.heads(config, rank);
            let columns = heads.start * config.head_size()..heads.end * config.head_size();
            Ok(Shard { engine, cache, columns })
        };
        let mut block_table: Vec<u32> = (0..paging.pool_blocks()).collect();
        block_table.shuffle(&mut rand::rng());
        block_table.truncate(paging.blocks_in_use());
        Ok(Self {
            shards: (0..paging.shards).map(shard).collect::<Result<_>>()?,
            block_table,
            block_tokens: paging.block_tokens,
            width: config.kv_width(),
        })
    }

    /// The blocks that hold `tokens`.
    pub fn blocks(&self, tokens: Range<usize>) -> Blocks {
        let held = tokens.start / self.block_tokens..tokens.end.div_ceil(self.block_tokens);
        Blocks::new(&self.block_table[held], narrow(&tokens))
    }

    /// Starts something on every shard.
    pub fn each_cache<T>(
        &self,
        start: impl Fn(&Cache) -> Result<T, kvferry::Error>,
    ) -> Result<Vec<T>, kvferry::Error> {
        self.shards.iter().map(|shard| start(&shard.cache)).collect()
    }

    /// Negates one layer's values in the block that holds `token`, as far as that token.
    pub fn damage(&self, layer: usize, token: usize) -> Result<()> {
        let tokens = token - token % self.block_tokens..token + 1;
        let values = self.read(layer, Part::Values, tokens.end)?;
        let negated: Vec<_> = values[tokens.start * self.width..].iter().map(|x| -x).collect();
        self.write(layer, Part::Values, tokens, &negated)
    }

    /// Names `tokens`, which lie in one block, to kvferry's accessors.
    fn page(&self, layer: usize, part: Part, tokens: &Range<usize>) -> Page {
        let first = tokens.start % self.block_tokens;
        Page::new(self.block_table[tokens.start / self.block_tokens])
            .layer(layer as u32)
            .component(part as usize)
            .tokens(narrow(&(first..first + tokens.len())))
    }
}

impl KvStore for PagedStore {
    fn write(&self, layer: usize, part: Part, tokens: Range<usize>, data: &[f32]) -> Result<()> {
        let mut rest = data;
        for run in runs(tokens, self.block_tokens) {
            let rows;
            (rows, rest) = rest.split_at(run.len() * self.width);
            for shard in &self.shards {
                let own: Vec<_> =
                    rows.chunks(self.width).map(|row| &row[shard.columns.clone()]).collect();
                shard
                    .cache
                    .write(self.page(layer, part, &run), bytemuck::cast_slice(&own.concat()))?;
            }
        }
        Ok(())
    }

    fn read(&self, layer: usize, part: Part, tokens: usize) -> Result<Vec<f32>> {
        let mut data = vec![0.0; tokens * self.width];
        let mut filled = 0;
        for shard in &self.shards {
            let width = shard.columns.len();
            let mut own = vec![0f32; tokens * width];
            for run in runs(0..tokens, self.block_tokens) {
                let rows = &mut own[run.start * width..run.end * width];
                shard.cache.read(self.page(layer, part, &run), bytemuck::cast_slice_mut(rows))?;
            }
            for (row, own) in data.chunks_mut(self.width).zip(own.chunks(width)) {
                let place = &mut row[shard.columns.clone()];
                // A real copy would feed query heads of its own, so it must be right too.
                let is_copy = shard.columns.start < filled;
                ensure!(!is_copy || place == own, "two copies of a head differ in layer {layer}");
                place.copy_from_slice(own);
            }
            filled = shard.columns.end;
        }
        Ok(data)
    }
}

/// Cuts `tokens` at block boundaries.
fn runs(tokens: Range<usize>, block_tokens: usize) -> impl Iterator<Item = Range<usize>> {
    (tokens.start / block_tokens..tokens.end.div_ceil(block_tokens)).map(move |block| {
        tokens.start.max(block * block_tokens)..tokens.end.min((block + 1) * block_tokens)
    })
}

fn narrow(range: &Range<usize>) -> Range<u32> {
    range.start as u32..range.end as u32
}
