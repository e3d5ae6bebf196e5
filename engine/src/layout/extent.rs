//! Blocks that have been checked against a geometry.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::{Blocks, Part};
use super::geometry::{Geometry, Group};
use crate::error::{Error, Result};

/// The most ids in one [`Blocks`].
const MAX_IDS: usize = 1 << 20;

/// Tokens of one group. `ids[0]` is the block that holds the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) group: u16,
    pub(crate) tokens: Range<u32>,
    pub(crate) ids: Arc<[u32]>,
}

/// An extent in some layers, by global number. Numbers that the group lacks are ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) extent: Extent,
    pub(crate) layers: Range<u32>,
}

impl Group {
    /// How many blocks `tokens` touch.
    pub(crate) fn blocks_for(&self, tokens: &Range<u32>) -> usize {
        if tokens.is_empty() {
            return 0;
        }
        (tokens.end.div_ceil(self.block_tokens) - tokens.start / self.block_tokens) as usize
    }
}

impl Geometry {
    /// Checks `blocks`, and returns the groups that have any.
    pub(crate) fn resolve(&self, blocks: &Blocks) -> Result<Vec<Extent>> {
        if blocks.len() > MAX_IDS {
            return Err(Error::invalid(format!(
                "a transfer names at most {MAX_IDS} blocks at once, not {}",
                blocks.len()
            )));
        }
        let mut extents = Vec::with_capacity(blocks.parts.len());
        for Part { group, tokens, ids } in blocks.parts.iter() {
            let tokens = match tokens {
                Some(tokens) => tokens.clone(),
                None => self.whole_blocks(ids.len())?,
            };
            self.check_ids(*group, &tokens, ids)?;
            if !ids.is_empty() {
                extents.push(Extent { group: *group as u16, tokens, ids: ids.clone() });
            }
        }
        Ok(extents)
    }

    /// Like [`resolve`](Self::resolve), for a receiver, where a forgotten group would go unnoticed.
    pub(crate) fn resolve_all(&self, blocks: &Blocks) -> Result<Vec<Extent>> {
        let extents = self.resolve(blocks)?;
        if extents.is_empty() {
            return Ok(extents);
        }
        for (index, group) in self.groups().iter().enumerate() {
            if !group.layers.is_empty() && blocks.part(index).is_none() {
                return Err(Error::invalid(format!(
                    "the blocks leave out group {index}; if it needs nothing, state it with no ids"
                )));
            }
        }
        for Extent { group: index, tokens, .. } in &extents {
            let group = &self.groups()[usize::from(*index)];
            if !tokens.start.is_multiple_of(group.block_tokens) && group.has_per_block_cells() {
                return Err(Error::invalid(format!(
                    "group {index} has per-block components, which would overwrite those of \
                     earlier tokens; receive from a multiple of {} tokens, not from {}",
                    group.block_tokens, tokens.start
                )));
            }
        }
        Ok(extents)
    }

    /// The lease slots of resolved extents.
    pub(crate) fn slots_of(&self, extents: &[Extent]) -> Arc<[u32]> {
        let first_slot = |extent: &Extent| self.groups()[usize::from(extent.group)].first_slot;
        match extents {
            [only] if first_slot(only) == 0 => only.ids.clone(),
            _ => {
                let mut slots = Vec::with_capacity(extents.iter().map(|e| e.ids.len()).sum());
                for extent in extents {
                    let first = first_slot(extent);
                    slots.extend(extent.ids.iter().map(|id| first + id));
                }
                slots.into()
            }
        }
    }

    /// Cuts a checked piece at block boundaries, into pieces of at most `max_ids` ids.
    pub(crate) fn split(&self, piece: Piece, max_ids: usize) -> Vec<Piece> {
        let max_ids = max_ids.max(1);
        if piece.extent.ids.len() <= max_ids {
            return vec![piece];
        }
        let Piece { extent: Extent { group, tokens, ids }, layers } = piece;
        let block_tokens = u64::from(self.block_tokens(group));
        let mut start = tokens.start;
        let pieces = ids.chunks(max_ids).map(|ids| {
            let boundary = (u64::from(start) / block_tokens + ids.len() as u64) * block_tokens;
            let tokens = start..boundary.min(tokens.end.into()) as u32;
            start = tokens.end;
            Piece { extent: Extent { group, tokens, ids: ids.into() }, layers: layers.clone() }
        });
        pieces.collect()
    }

    /// Checks that `ids` are blocks of the group, as many as `tokens` touch.
    pub(crate) fn check_ids(
        &self,
        index: usize,
        tokens: &Range<u32>,
        ids: &[u32],
    ) -> Result<&Group> {
        let Some(group) = self.groups().get(index) else {
            return Err(Error::invalid(format!(
                "the blocks name group {index}, but the layout has only {}, numbered from 0",
                self.groups().len()
            )));
        };
        if tokens.start > tokens.end {
            return Err(Error::invalid(format!(
                "the tokens {tokens:?} of group {index} end before they start"
            )));
        }
        let needed = group.blocks_for(tokens);
        if ids.len() != needed {
            return Err(Error::invalid(format!(
                "the tokens {tokens:?} of group {index} lie in {needed} blocks of {} tokens, \
                 but {} ids were given",
                group.block_tokens,
                ids.len()
            )));
        }
        // A fold without an early exit is vectorised.
        let highest = ids.iter().fold(0, |highest, &id| id.max(highest));
        if highest >= group.blocks {
            return Err(Error::invalid(format!(
                "block {highest} is out of range: group {index} has {} blocks",
                group.blocks
            )));
        }
        Ok(group)
    }

    /// The tokens that a plain list of ids stands for.
    fn whole_blocks(&self, ids: usize) -> Result<Range<u32>> {
        if ids > 0 && self.groups().len() > 1 {
            return Err(Error::invalid(format!(
                "a plain list of ids is ambiguous in a layout with {} groups; use `Blocks::group`",
                self.groups().len()
            )));
        }
        let block_tokens = self.block_tokens(0);
        (ids as u32).checked_mul(block_tokens).map(|end| 0..end).ok_or_else(|| {
            Error::invalid(format!("{ids} blocks of {block_tokens} tokens exceed 2^32 tokens"))
        })
    }
}
