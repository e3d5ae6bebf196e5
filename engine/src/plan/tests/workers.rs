//! Random models and deployments. Each worker has a layout, and beside it a table of addresses that
//! is worked out here, without the code under test.

use std::ops::Range;

use fastrand::Rng;

use crate::layout::{Axis, Component, KvShape, LayerGroup, Layout};

/// A stride that no run can express.
pub(super) const WIDE: usize = 1 << 32;

/// A component as the model has it, before sharding.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kind {
    heads: u32,
    pub(super) cell: usize,
    pub(super) per_block: bool,
}

#[derive(Debug)]
pub(super) struct ModelGroup {
    pub(super) is_state: bool,
    /// Set where both sides must agree on it.
    block_tokens: Option<u32>,
    layers: Vec<(u32, Vec<Kind>)>,
}

#[derive(Debug)]
pub(super) struct Model {
    pub(super) layers: u32,
    pub(super) tokens: u32,
    pub(super) groups: Vec<ModelGroup>,
    /// For a model of dense tensors: each tensor's kind, and whether it has K and V.
    tensors: Vec<(Kind, bool)>,
}

/// A component in one worker's memory.
#[derive(Debug)]
pub(super) struct Array {
    pub(super) group: usize,
    pub(super) layer: u32,
    pub(super) component: usize,
    pub(super) kind: Kind,
    pub(super) heads: Range<u32>,
    pub(super) region: usize,
    offset: usize,
    /// Of blocks, tokens and heads.
    strides: [usize; 3],
}

impl Array {
    pub(super) fn address(&self, block: u32, token: u32, head: u32) -> usize {
        let index = [block, token, head - self.heads.start];
        self.offset + (0..3).map(|axis| index[axis] as usize * self.strides[axis]).sum::<usize>()
    }
}

#[derive(Debug)]
pub(super) struct Worker {
    pub(super) layout: Layout,
    pub(super) arrays: Vec<Array>,
    pub(super) block_tokens: Vec<u32>,
    /// The block ids that each group may use. Groups that share ids get different ones.
    pub(super) ids: Vec<Vec<u32>>,
}

struct Shard {
    layers: Range<u32>,
    rank: u32,
    ranks: u32,
}

impl Shard {
    fn heads(&self, total: u32) -> Range<u32> {
        total * self.rank / self.ranks..(total * (self.rank + 1)).div_ceil(self.ranks)
    }

    fn is_even(&self, total: u32) -> bool {
        total.is_multiple_of(self.ranks) || self.ranks.is_multiple_of(total)
    }
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn block_tokens(rng: &mut Rng) -> u32 {
    pick(rng, &[1, 2, 3, 4, 4, 4, 6, 8, 16])
}

impl Model {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let (layers, tokens) = (rng.u32(1..=5), rng.u32(1..=36));
        let kind = |rng: &mut Rng, may_be_per_block: bool| Kind {
            heads: pick(rng, &[1, 2, 4, 4, 8]),
            cell: rng.usize(1..=3),
            per_block: may_be_per_block && rng.u8(..4) == 0,
        };
        let mut model = Self { layers, tokens, groups: Vec::new(), tensors: Vec::new() };
        if rng.bool() {
            model.tensors = (0..rng.u8(1..=2)).map(|n| (kind(rng, n > 0), rng.bool())).collect();
            let per_block = model.tensors.iter().any(|(kind, _)| kind.per_block);
            let block_tokens = per_block.then(|| block_tokens(rng));
            model.groups.push(ModelGroup { is_state: false, block_tokens, layers: Vec::new() });
            return model;
        }
        let groups = rng.u32(1..=3);
        for index in 0..groups {
            let is_state = index > 0 && rng.bool();
            let (mut kinds, mut members) = (Vec::new(), Vec::new());
            for layer in 0..layers {
                if kinds.is_empty() || rng.u8(..4) == 0 {
                    kinds = (0..rng.u8(1..=3)).map(|_| kind(rng, !is_state)).collect();
                }
                if layer % groups == index || rng.u8(..4) == 0 {
                    members.push((layer, kinds.clone()));
                }
            }
            let per_block = members.iter().flat_map(|(_, kinds)| kinds).any(|kind| kind.per_block);
            let block_tokens =
                if is_state { Some(1) } else { per_block.then(|| block_tokens(rng)) };
            model.groups.push(ModelGroup { is_state, block_tokens, layers: members });
        }
        model
    }

    /// The workers of a prefill or decode group, with uneven pipeline stages.
    pub(super) fn deploy(&self, rng: &mut Rng) -> Vec<Worker> {
        let dense = !self.tensors.is_empty();
        let ranks = pick(rng, if dense { &[1, 1, 2, 4, 8] } else { &[1, 1, 2, 3, 4] });
        let mut cuts: Vec<u32> = (1..self.layers).filter(|_| rng.u8(..4) == 0).collect();
        cuts.insert(0, 0);
        cuts.push(self.layers);
        let size = ranks * (cuts.len() as u32 - 1);
        let mut workers = Vec::new();
        for stage in cuts.windows(2) {
            for rank in 0..ranks {
                let shard = Shard { layers: stage[0]..stage[1], rank, ranks };
                let mut worker = self.worker(rng);
                match dense {
                    true => self.lay_out_tensors(rng, &shard, &mut worker),
                    false => self.lay_out_pages(rng, &shard, &mut worker),
                }
                worker.layout = worker.layout.rank(workers.len() as u32, size);
                workers.push(worker);
            }
        }
        workers
    }

    fn worker(&self, rng: &mut Rng) -> Worker {
        let sizes = self.groups.iter().map(|group| group.block_tokens);
        let block_tokens = sizes.map(|size| size.unwrap_or_else(|| block_tokens(rng))).collect();
        Worker { layout: Layout::new([]), arrays: Vec::new(), block_tokens, ids: Vec::new() }
    }

    /// Dense tensors, with their axes in any order.
    fn lay_out_tensors(&self, rng: &mut Rng, shard: &Shard, worker: &mut Worker) {
        let block_tokens = worker.block_tokens[0];
        let blocks = self.tokens.div_ceil(block_tokens) + rng.u32(..3);
        worker.ids = vec![shuffled_ids(rng, blocks)];
        let (mut first_region, mut first_component) = (0, 0);
        for &(kind, has_kv) in &self.tensors {
            let mut axes = vec![Axis::Layer, Axis::Kv, Axis::Block, Axis::Token, Axis::Head];
            axes.retain(|&axis| {
                (axis != Axis::Kv || has_kv) && (axis != Axis::Token || !kind.per_block)
            });
            for _ in 0..pick(rng, &[0, 1, 5]) {
                let (a, b) = (rng.usize(..axes.len()), rng.usize(..axes.len()));
                axes.swap(a, b);
            }
            let (regions, axes): (Vec<_>, Vec<_>) =
                axes.iter().partition(|axis| matches!(axis, Axis::Layer | Axis::Kv) && rng.bool());
            let shape = KvShape::new(blocks, block_tokens)
                .layers(shard.layers.clone())
                .heads(kind.heads, kind.cell)
                .tensor_parallel(shard.rank, shard.ranks);
            worker.layout = worker.layout.clone().and_tensors(&shape, &regions, &axes);

            let (heads, halves) = (shard.heads(kind.heads), 1 + usize::from(has_kv));
            let sizes = [shard.layers.len(), halves, blocks as _, block_tokens as _, heads.len()];
            let flat = |order: &[Axis], index: [usize; 5]| {
                order
                    .iter()
                    .fold(0, |flat, &axis| flat * sizes[axis as usize] + index[axis as usize])
            };
            let strides = [[0, 0, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1]];
            for (position, layer) in shard.layers.clone().enumerate() {
                worker.arrays.extend((0..halves).map(|half| Array {
                    group: 0,
                    layer,
                    component: first_component + half,
                    kind,
                    heads: heads.clone(),
                    region: first_region + flat(&regions, [position, half, 0, 0, 0]),
                    offset: flat(&axes, [position, half, 0, 0, 0]) * kind.cell,
                    strides: strides.map(|step| flat(&axes, step) * kind.cell),
                }));
            }
            first_region += regions.iter().map(|&axis| sizes[axis as usize]).product::<usize>();
            first_component += halves;
        }
    }

    /// Components packed into padded pages, which alias where groups share their ids.
    fn lay_out_pages(&self, rng: &mut Rng, shard: &Shard, worker: &mut Worker) {
        let (count, shared) = (self.groups.len(), rng.bool());
        let each = self.tokens + rng.u32(..3);
        let blocks = if shared { each * count as u32 } else { each };
        let ids = shuffled_ids(rng, blocks);
        let start = |group: usize| if shared { group * each as usize } else { 0 };
        worker.ids =
            (0..count).map(|group| ids[start(group)..][..each as usize].to_vec()).collect();

        let mut pages: Vec<Vec<usize>> = Vec::new();
        let wide = rng.u8(..8) == 0;
        for (index, group) in self.groups.iter().enumerate() {
            let usable = if shared { 0 } else { pages.len() };
            for (layer, kinds) in group.layers.iter().filter(|(n, _)| shard.layers.contains(n)) {
                for (component, &kind) in kinds.iter().enumerate() {
                    let heads = shard.heads(kind.heads);
                    let rows = if kind.per_block { 1 } else { worker.block_tokens[index] as usize };
                    let (token, head, bytes) =
                        page_strides(rng, kind.cell, rows, heads.len(), wide);
                    let region = rng.usize(usable..=pages.len());
                    pages.resize(pages.len().max(region + 1), vec![0; count]);
                    let offset = pages[region][index];
                    pages[region][index] += bytes + pick(rng, &[0, 0, 0, 1]);
                    let (group, layer, strides) = (index, *layer, [0, token, head]);
                    let array =
                        Array { group, layer, component, kind, heads, region, offset, strides };
                    worker.arrays.push(array);
                }
            }
        }

        let groups = (0..count).map(|index| {
            let mut group = LayerGroup::new(blocks, worker.block_tokens[index]);
            if shared && index > 0 {
                group = group.shares_ids_with(index - 1);
            }
            for array in worker.arrays.iter_mut().filter(|array| array.group == index) {
                array.strides[0] = *pages[array.region].iter().max().unwrap();
                let total = array.kind.heads;
                let mut component = Component::new(array.region, array.kind.cell)
                    .offset(array.offset)
                    .block_stride(array.strides[0])
                    .strides(array.strides[1], array.strides[2])
                    .held_heads(array.heads.clone(), total);
                if shard.is_even(total) && rng.bool() {
                    component = component.shard(total, shard.rank, shard.ranks);
                }
                if array.kind.per_block {
                    component = component.per_block();
                }
                group = group.layer(array.layer, [component]);
            }
            group
        });
        worker.layout = Layout::new(groups);
    }
}

/// The token and head strides of a page, and the bytes that it takes of a block's stride.
fn page_strides(
    rng: &mut Rng,
    cell: usize,
    tokens: usize,
    heads: usize,
    wide: bool,
) -> (usize, usize, usize) {
    let inner = cell + pick(rng, &[0, 0, 0, 0, 1]);
    let padding = pick(rng, &[0, 0, 0, 0, 2]);
    match (wide, rng.bool()) {
        (true, true) => (WIDE, inner, inner * heads),
        (true, false) => (inner, WIDE, inner * tokens),
        (false, true) => (inner * heads + padding, inner, (inner * heads + padding) * tokens),
        (false, false) => (inner, inner * tokens + padding, (inner * tokens + padding) * heads),
    }
}

/// All ids, in order or with some or many out of place.
fn shuffled_ids(rng: &mut Rng, blocks: u32) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..blocks).collect();
    for _ in 0..pick(rng, &[0, 2, blocks]) {
        let (a, b) = (rng.usize(..ids.len()), rng.usize(..ids.len()));
        ids.swap(a, b);
    }
    ids
}
