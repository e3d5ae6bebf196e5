//! Transfers between groups of ranks that lay the same model out differently.

use std::ops::Range;

use kvferry::Axis::{Block, Head, Kv, Layer, Token};
use kvferry::{Blocks, Component, ErrorKind, KvShape, LayerGroup, Layout};

use crate::support::*;

const LAYERS: u32 = 4;

#[derive(Clone, Copy)]
enum Order {
    Hnd,
    Nhd,
    /// One tensor for all layers, as TensorRT-LLM has it.
    BlockFirst,
    /// HND, with a scale for each cell.
    Scaled,
    Mla,
}

#[derive(Clone, Copy)]
struct Deployment {
    order: Order,
    heads: u32,
    head_bytes: usize,
    block_tokens: u32,
    tensor_ranks: u32,
    /// The first layer of each pipeline stage.
    stages: &'static [u32],
}

const PLAIN: Deployment = Deployment {
    order: Order::Hnd,
    heads: 4,
    head_bytes: 256,
    block_tokens: 4,
    tensor_ranks: 1,
    stages: &[0],
};

impl Deployment {
    /// Enough blocks for `tokens` and one more, in an order that differs between the sides.
    fn blocks(&self, side: Side, tokens: &Range<u32>) -> (u32, Blocks) {
        let count = tokens.end.div_ceil(self.block_tokens) - tokens.start / self.block_tokens;
        let mut blocks = ids(0..count + 1);
        fastrand::Rng::with_seed(side as u64).shuffle(&mut blocks);
        (count + 1, Blocks::new(&blocks[1..], tokens.clone()))
    }

    fn start(&self, side: Side, tokens: &Range<u32>) -> (Vec<Shard>, Blocks) {
        let (count, blocks) = self.blocks(side, tokens);
        let places = (0..self.stages.len())
            .flat_map(|stage| (0..self.tensor_ranks).map(move |rank| (stage, rank)));
        (places.map(|(stage, rank)| self.shard(side, count, stage, rank)).collect(), blocks)
    }

    fn shard(&self, side: Side, blocks: u32, stage: usize, rank: u32) -> Shard {
        let layers = self.stages[stage]..*self.stages.get(stage + 1).unwrap_or(&LAYERS);
        let shape = KvShape::new(blocks, self.block_tokens)
            .layers(layers.clone())
            .heads(self.heads, self.head_bytes)
            .tensor_parallel(rank, self.tensor_ranks)
            .pipeline_parallel(stage as u32, self.stages.len() as u32);
        let (cell, scales) = (self.head_bytes, shape.clone().heads(self.heads, 4));
        let (layout, cells) = match self.order {
            Order::Hnd => (Layout::hnd(&shape), vec![cell; 2]),
            Order::Nhd => (Layout::nhd(&shape), vec![cell; 2]),
            Order::BlockFirst => {
                (Layout::tensors(&shape, &[], &[Block, Layer, Kv, Head, Token]), vec![cell; 2])
            }
            Order::Scaled => (
                Layout::hnd(&shape).and_tensors(&scales, &[Layer], &[Kv, Block, Token, Head]),
                vec![cell, cell, 4, 4],
            ),
            Order::Mla => (Layout::mla(&shape), vec![cell]),
        };
        let part = |layer, (component, &cell_bytes): (usize, &usize)| Part {
            group: 0,
            layer,
            component,
            heads: Part::heads_of(self.heads, rank, self.tensor_ranks),
            cell_bytes,
            block_tokens: self.block_tokens,
        };
        let parts =
            layers.flat_map(|layer| cells.iter().enumerate().map(move |each| part(layer, each)));
        Shard::new(side, &layout, blocks, parts.collect())
    }
}

/// Checks every byte of every decode rank, and that each crossed once. Returns what each sender sent.
#[track_caller]
fn transfer(prefill: &[Shard], from: &Blocks, decode: &[Shard], to: &Blocks) -> Vec<u64> {
    let send = |(rank, shard): (u8, &Shard)| {
        shard.compute(1, from, 0..LAYERS);
        shard.cache.send(1, from).side_data([rank]).start().unwrap()
    };
    let sends: Vec<_> = (0..).zip(prefill).map(send).collect();
    let recv = |rank: &Shard| rank.cache.recv(1, prefill.iter().map(Shard::address), to).start();
    let receives: Vec<_> = decode.iter().map(|rank| recv(rank).unwrap()).collect();
    for (rank, rx) in decode.iter().zip(&receives) {
        let receipt = received(rx);
        assert_eq!(receipt.bytes(), rank.bytes_of(to));
        for sender in 0..prefill.len() {
            assert_eq!(receipt.side_data_from(sender), Some(&[sender as u8][..]));
        }
        rank.assert_holds_only(1, to);
    }
    let sent: Vec<_> = sends.iter().map(|tx| outcome(tx).unwrap().bytes()).collect();
    assert_eq!(sent.iter().sum::<u64>(), decode.iter().map(|rank| rank.bytes_of(to)).sum());
    sent
}

/// Offers tokens `0..end` to a receiver that has the first three already.
#[track_caller]
fn reshard(prefill: Deployment, decode: Deployment, end: u32) -> Vec<u64> {
    let (prefill, from) = prefill.start(Side::Prefill, &(0..end));
    let (decode, to) = decode.start(Side::Decode, &(3..end));
    transfer(&prefill, &from, &decode, &to)
}

#[test]
fn heads_are_split_over_more_ranks() {
    reshard(Deployment { tensor_ranks: 2, ..PLAIN }, Deployment { tensor_ranks: 4, ..PLAIN }, 14);
}

#[test]
fn heads_are_gathered_on_fewer_ranks() {
    let nhd = Deployment { order: Order::Nhd, ..PLAIN };
    reshard(Deployment { tensor_ranks: 4, ..nhd }, Deployment { tensor_ranks: 2, ..nhd }, 14);
}

#[test]
fn ranks_whose_heads_do_not_nest_exchange_them() {
    let six = Deployment { heads: 6, order: Order::Nhd, ..PLAIN };
    reshard(Deployment { tensor_ranks: 3, ..six }, Deployment { tensor_ranks: 2, ..six }, 9);
}

#[test]
fn ranks_that_share_a_head_share_the_work() {
    let two = Deployment { heads: 2, ..PLAIN };
    let sent = reshard(Deployment { tensor_ranks: 4, ..two }, two, 14);
    assert_eq!(sent, [sent[0]; 4]);
}

#[test]
fn unequal_pipeline_splits_meet() {
    let prefill = Deployment { stages: &[0, 1, 3], ..PLAIN };
    reshard(prefill, Deployment { stages: &[0, 2], tensor_ranks: 2, ..PLAIN }, 9);
}

#[test]
fn unequal_block_sizes_meet() {
    let sized = |block_tokens| Deployment { block_tokens, order: Order::Nhd, ..PLAIN };
    reshard(sized(4), sized(16), 37);
    reshard(sized(6), sized(4), 23);
}

#[test]
fn the_order_of_axes_may_differ() {
    let ordered = |order| Deployment { order, ..PLAIN };
    reshard(ordered(Order::Hnd), ordered(Order::Nhd), 9);
    reshard(ordered(Order::Nhd), ordered(Order::BlockFirst), 9);
}

#[test]
fn tiny_pieces_arrive_in_place() {
    // Some thousand pieces of 8 bytes, which are packed on their way.
    let tiny = Deployment { head_bytes: 8, heads: 2, block_tokens: 16, ..PLAIN };
    let nhd = Deployment { order: Order::Nhd, ..tiny };
    reshard(Deployment { tensor_ranks: 2, ..tiny }, nhd, 150);
    reshard(nhd, Deployment { tensor_ranks: 2, ..tiny }, 150);
}

#[test]
fn scales_follow_their_cells() {
    let scaled = Deployment { order: Order::Scaled, ..PLAIN };
    reshard(Deployment { tensor_ranks: 2, ..scaled }, Deployment { tensor_ranks: 4, ..scaled }, 9);
}

#[test]
fn a_latent_that_every_rank_holds_is_read_evenly() {
    let mla = Deployment { order: Order::Mla, heads: 1, head_bytes: 1152, ..PLAIN };
    let prefill = Deployment { tensor_ranks: 4, ..mla };
    let sent = reshard(prefill, Deployment { tensor_ranks: 2, block_tokens: 8, ..mla }, 21);
    assert_eq!(sent, [sent[0]; 4]);
}

/// Two layers of full attention, one with a sliding window and one with a recurrent state, which
/// all draw on one pool of ids and lie in the same two tensors.
fn hybrid(side: Side, rank: u32, ranks: u32) -> Shard {
    const BLOCKS: u32 = 8;
    let page = 4 * 4 * 64 / ranks as usize;
    let mut groups = [
        LayerGroup::new(BLOCKS, 4),
        LayerGroup::new(BLOCKS, 4).shares_ids_with(0),
        LayerGroup::state(BLOCKS).shares_ids_with(0),
    ];
    let mut parts = Vec::new();
    for (layer, group, tensor, cell_bytes, block_tokens) in
        [(0, 0, 0, 64, 4), (1, 1, 0, 64, 4), (2, 0, 1, 64, 4), (3, 2, 1, 200, 1)]
    {
        let component = Component::new(tensor, cell_bytes).shard(4, rank, ranks).block_stride(page);
        groups[group] = groups[group].clone().layer(layer, [component]);
        let heads = Part::heads_of(4, rank, ranks);
        parts.push(Part { group, layer, component: 0, heads, cell_bytes, block_tokens });
    }
    Shard::new(side, &Layout::new(groups).rank(rank, ranks), BLOCKS, parts)
}

#[test]
fn a_hybrid_model_moves_its_window_and_its_state() {
    let prefill = [0, 1].map(|rank| hybrid(Side::Prefill, rank, 2));
    let decode = [hybrid(Side::Decode, 0, 1)];
    let from = Blocks::new([0, 1, 2], 0..11).group(1, [3, 4], 4..11).group(2, [5], 10..11);
    let to = Blocks::new([7, 2], 4..11).group(1, [0, 5], 6..11).group(2, [3], 10..11);
    transfer(&prefill, &from, &decode, &to);
}

#[test]
fn a_receiver_that_leaves_out_a_rank_learns_which_heads_are_missing() {
    let (prefill, decode) = (Shard::small(Side::Prefill, 0, 2), Shard::small(Side::Decode, 0, 1));
    let tx = prefill.cache.send(1, [0]).start().unwrap();
    let rx = decode.cache.recv(1, [prefill.address()], [0]).start().unwrap();
    for session in [&*tx, &*rx] {
        assert!(assert_fails(session, ErrorKind::Mismatch).to_string().contains("heads 2..4"));
    }
}
