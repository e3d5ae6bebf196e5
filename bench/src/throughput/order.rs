//! How a pull tells a server what it wants, over the engine's own authenticated connection.
//!
//! The pull asks for a transfer whose id spells its order. The server finds that id among the
//! requests that wait for it, and answers with side data or a failure. From then on both sides work
//! out each request's id and blocks on their own. A second transfer, the lifeline, never gets any
//! blocks: it ends when the pull does, however that happens.

use anyhow::{Context, Result, bail};
use kvferry::TransferId;

use crate::content::scattered;

const PREFIX: &str = "kvferry-bench order ";
const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// Random. It sets this pull's ids and blocks apart from those of any other.
    pub seed: u64,
    pub block_bytes: usize,
    pub blocks: usize,
    pub inflight: usize,
}

impl Order {
    pub fn id(&self) -> TransferId {
        let Self { seed, block_bytes, blocks, inflight } = self;
        format!("{PREFIX}{VERSION} {seed} {block_bytes} {blocks} {inflight}").into()
    }

    /// `None` if the id is no order at all.
    pub fn from_id(id: &TransferId) -> Option<Result<Self>> {
        id.as_str()?.strip_prefix(PREFIX).map(Self::parse)
    }

    fn parse(words: &str) -> Result<Self> {
        let numbers: Result<Vec<u64>, _> = words.split(' ').map(str::parse).collect();
        let Ok(&[VERSION, seed, block_bytes @ (1..), blocks @ (1..), inflight @ (1..)]) =
            numbers.as_deref()
        else {
            bail!("the order is not understood; run the same kvferry-bench on both hosts");
        };
        let size = |number| usize::try_from(number).context("the order is too large");
        Ok(Self {
            seed,
            block_bytes: size(block_bytes)?,
            blocks: size(blocks)?,
            inflight: size(inflight)?,
        })
    }

    pub fn lifeline_id(&self) -> TransferId {
        format!("kvferry-bench lifeline {}", self.seed).into()
    }

    pub fn request_id(&self, request: usize) -> TransferId {
        self.seed.wrapping_add(request as u64).into()
    }
}

/// The source blocks of each request: a window that moves round a shuffled pool.
pub struct Sources {
    /// The pool's ids, and then the first window again.
    ids: Vec<u32>,
    blocks: usize,
}

impl Sources {
    /// The pool must hold one request.
    pub fn new(order: &Order, pool_blocks: usize) -> Self {
        let mut ids = scattered(pool_blocks, order.seed);
        ids.extend_from_within(..order.blocks);
        Self { ids, blocks: order.blocks }
    }

    pub fn requests_per_pass(&self) -> usize {
        (self.ids.len() - self.blocks) / self.blocks
    }

    pub fn of(&self, request: usize) -> &[u32] {
        // Each pass is shifted by one, so that no destination gets the same block as last time.
        let shift = request / self.requests_per_pass();
        let start = (request * self.blocks + shift) % (self.ids.len() - self.blocks);
        &self.ids[start..][..self.blocks]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ORDER: Order = Order { seed: u64::MAX, block_bytes: 4096, blocks: 8, inflight: 2 };

    #[test]
    fn an_order_survives_its_id() {
        assert_eq!(Order::from_id(&ORDER.id()).unwrap().unwrap(), ORDER);
        assert!(Order::from_id(&ORDER.lifeline_id()).is_none());
        for words in ["2 1 1 1 1", "1 1 0 1 1", "1 1", "x"] {
            assert!(Order::from_id(&format!("{PREFIX}{words}").into()).unwrap().is_err());
        }
    }

    #[test]
    fn a_pass_differs_from_the_last_in_every_block() {
        let sources = Sources::new(&ORDER, 32);
        for request in 0..100 {
            assert!(sources.of(request).iter().zip(sources.of(request + 4)).all(|(a, b)| a != b));
        }
    }
}
