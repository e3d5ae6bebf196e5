//! The general form of a layout: groups of layers, made of strided components.

use std::collections::BTreeMap;
use std::ops::Range;

use super::geometry::{Form, Group, Layer, Origin};
use crate::error::{Error, Result};

/// Layers that one list of block ids indexes.
///
/// Most models have one group. A hybrid model has one for each kind of layer, or more: full
/// attention, sliding window, recurrent state. A sliding window needs no setting here, because
/// [`Blocks`](crate::Blocks) states which tokens each group holds.
///
/// ```
/// use kvferry::{Component, LayerGroup, Layout};
///
/// // Layer 0 attends and layer 1 is recurrent. Both draw 64 KiB pages from one pool.
/// const PAGE: usize = 64 << 10;
/// let keys = Component::new(0, 256).held_heads(0..8, 8).block_stride(PAGE);
/// let values = keys.clone().offset(PAGE / 2);
/// let state = Component::new(0, 48 << 10).block_stride(PAGE);
/// let layout = Layout::new([
///     LayerGroup::new(100, 16).layer(0, [keys, values]),
///     LayerGroup::state(100).shares_ids_with(0).layer(1, [state]),
/// ]);
/// assert_eq!(layout.region_bytes()?, [100 * PAGE]);
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerGroup {
    pub(super) blocks: u32,
    pub(super) block_tokens: u32,
    shares_ids_with: Option<usize>,
    pub(super) layers: BTreeMap<u32, Vec<Component>>,
}

impl LayerGroup {
    /// A group with the block ids `0..blocks`, each for `block_tokens` tokens.
    pub fn new(blocks: u32, block_tokens: u32) -> Self {
        Self { blocks, block_tokens, shares_ids_with: None, layers: BTreeMap::new() }
    }

    /// A group whose blocks each hold a recurrent state, as in Mamba.
    ///
    /// A block counts as one token, the last that the state has absorbed: after `n` tokens, name it
    /// with the range `n - 1..n`. Peers that disagree about `n` then fail.
    pub fn state(blocks: u32) -> Self {
        Self::new(blocks, 1)
    }

    /// Adds components to the layer with this number, which counts over all pipeline stages.
    ///
    /// Peers match a layer's components by their order.
    pub fn layer(mut self, number: u32, components: impl IntoIterator<Item = Component>) -> Self {
        self.layers.entry(number).or_default().extend(components);
        self
    }

    /// Draws block ids from the same pool as an earlier group, which must have as many blocks.
    ///
    /// An id then belongs to one of these groups at a time, so they may lie in the same memory, as
    /// long as they have one block stride there and blocks with different ids stay apart.
    pub fn shares_ids_with(mut self, group: usize) -> Self {
        self.shares_ids_with = Some(group);
        self
    }

    /// One more than the highest region in use.
    pub(super) fn regions(&self) -> usize {
        let components = self.layers.values().flatten();
        components.map(|component| component.region.saturating_add(1)).max().unwrap_or(0)
    }

    /// The rank and group size that its first sharded component states.
    pub(super) fn rank(&self) -> Option<(u32, u32)> {
        self.layers.values().flatten().find_map(|component| component.rank)
    }

    pub(super) fn build(&self, earlier: &[Group]) -> Result<Group> {
        let index = earlier.len();
        let space = match self.shares_ids_with {
            None => index as u32,
            Some(other) => earlier.get(other).map(|group| group.space).ok_or_else(|| {
                Error::invalid(format!(
                    "group {index} shares ids with group {other}, which does not come before it"
                ))
            })?,
        };
        let mut group = Group::new(space, self.blocks, self.block_tokens);
        for (&number, components) in &self.layers {
            let forms = components.iter().map(|component| component.form(self.block_tokens));
            let forms: Box<[Form]> = forms.collect::<Result<_>>()?;
            if group.kinds.last() != Some(&forms) {
                group.kinds.push(forms);
            }
            let origins = components.iter().map(Component::origin).collect();
            group.layers.push(Layer { number, kind: group.kinds.len() - 1, origins });
        }
        Ok(group)
    }
}

/// One array of a layer: its keys, its values, their scales, or a segment of a state.
///
/// The unit is the *cell*: the contiguous bytes of one head for one token. A cell lies at
/// `offset + block * block_stride + token * token_stride + head * head_stride` in its region, where
/// `head` counts from this shard's first. All lengths are in bytes.
///
/// A new component is opaque and replicated: it has one head, which every rank holds. Data that
/// ranks divide has several, be they attention heads or channels of a state. If ranks divide several
/// segments of an array separately, make each segment a component.
#[derive(Clone, Debug)]
#[must_use]
pub struct Component {
    region: usize,
    offset: usize,
    cell_bytes: usize,
    heads: Result<Heads>,
    rank: Option<(u32, u32)>,
    block_stride: Option<usize>,
    strides: Option<(usize, usize)>,
    per_block: bool,
}

/// The heads of one shard.
#[derive(Clone, Debug)]
pub(super) struct Heads {
    pub(super) held: Range<u32>,
    total: u32,
    replica: (u32, u32),
}

impl Heads {
    pub(super) fn of_rank(total: u32, rank: u32, ranks: u32) -> Result<Self> {
        if rank >= ranks {
            return Err(Error::invalid(format!(
                "tensor-parallel rank {rank} is not one of {ranks} ranks"
            )));
        }
        if total > 0 && total.is_multiple_of(ranks) {
            let each = total / ranks;
            Ok(Self { held: rank * each..(rank + 1) * each, total, replica: (0, 1) })
        } else if ranks.is_multiple_of(total) {
            let copies = ranks / total;
            let head = rank / copies;
            Ok(Self { held: head..head + 1, total, replica: (rank % copies, copies) })
        } else {
            Err(Error::invalid(format!(
                "{total} heads do not divide evenly among {ranks} ranks; \
                 state an uneven share with `held_heads`"
            )))
        }
    }
}

impl Component {
    /// Cells of `cell_bytes` from the start of a region, dense in the order block, token, head.
    pub fn new(region: usize, cell_bytes: usize) -> Self {
        Self {
            region,
            offset: 0,
            cell_bytes,
            heads: Ok(Heads { held: 0..1, total: 1, replica: (0, 1) }),
            rank: None,
            block_stride: None,
            strides: None,
            per_block: false,
        }
    }

    /// Where the first cell of block 0 lies in the region.
    pub fn offset(mut self, offset: usize) -> Self {
        self.offset = offset;
        self
    }

    /// The distance between blocks. By default each begins where the one before ends.
    pub fn block_stride(mut self, block_stride: usize) -> Self {
        self.block_stride = Some(block_stride);
        self
    }

    /// The distances between a block's tokens and between its heads.
    pub fn strides(mut self, token_stride: usize, head_stride: usize) -> Self {
        self.strides = Some((token_stride, head_stride));
        self
    }

    /// The heads that this shard holds, out of the model's `total`.
    pub fn held_heads(mut self, held: Range<u32>, total: u32) -> Self {
        self.heads = Ok(Heads { held, total, replica: (0, 1) });
        self
    }

    /// The even share of `total` heads that tensor-parallel `rank` of `ranks` holds. With more
    /// ranks than heads, neighbouring ranks hold copies of one head.
    pub fn shard(mut self, total: u32, rank: u32, ranks: u32) -> Self {
        self.heads = Heads::of_rank(total, rank, ranks);
        self.rank = Some((rank, ranks));
        self
    }

    /// Gives each head one cell a block rather than one a token, as for block-wise scales.
    ///
    /// Such a cell moves with the last wanted token of its block. Peers need equal block sizes, and
    /// a receiver's tokens must start at a block boundary.
    pub fn per_block(mut self) -> Self {
        self.per_block = true;
        self
    }

    fn origin(&self) -> Origin {
        Origin { region: self.region.try_into().unwrap_or(u32::MAX), offset: self.offset as u64 }
    }

    fn form(&self, block_tokens: u32) -> Result<Form> {
        let Heads { held, total, replica } = self.heads.clone()?;
        let cell = self.cell_bytes;
        let (token_stride, head_stride) =
            self.strides.unwrap_or((cell.saturating_mul(held.len()), cell));
        let rows = if self.per_block { 1 } else { block_tokens as usize };
        let block_stride = self.block_stride.unwrap_or_else(|| {
            cell.saturating_add(token_stride.saturating_mul(rows.saturating_sub(1)))
                .saturating_add(head_stride.saturating_mul(held.len().saturating_sub(1)))
        });
        Ok(Form {
            cell: cell as u64,
            heads: held,
            total_heads: total,
            replica,
            per_block: self.per_block,
            block_stride: block_stride as u64,
            token_stride: token_stride as u64,
            head_stride: head_stride as u64,
        })
    }
}
