//! A plan, and the walk over blocks that yields the runs of one of its chunks.

use std::ops::Range;
use std::sync::Arc;

use kvferry_transport::Run;

use super::common;
use super::cut::{Stage, cut};
use super::runs::RunList;
use super::tile::{Side, Tile};
use crate::error::Result;
use crate::layout::{Extent, Form, Geometry, Group, Origin};

/// The chunks that bring the wanted part of one offered piece. Its size is independent of the
/// number of blocks.
#[derive(Debug)]
pub(crate) struct Plan {
    route: Route,
    /// In order of address in the source.
    strands: Vec<Strand>,
    stages: Vec<Stage>,
    chunks: u32,
    bytes: u64,
}

/// The two ends of a plan, for one group.
#[derive(Debug)]
pub(super) struct Route {
    pub(super) source: Arc<Geometry>,
    pub(super) destination: Arc<Geometry>,
    pub(super) offer: Extent,
    pub(super) wanted: Extent,
}

/// Heads of one component of one layer. Layers are indices into each side's group.
#[derive(Clone, Debug)]
pub(super) struct Strand {
    pub(super) source_layer: u16,
    pub(super) layer: u16,
    pub(super) component: u16,
    pub(super) heads: Range<u32>,
    /// How many strands, from this one, lie within the same source blocks. Such a *bundle* is
    /// walked block by block rather than strand by strand. Only its first strand counts them.
    pub(super) bundle: u16,
    /// How many strands of the bundle, from this one, are alike and evenly spaced on both sides, as
    /// the layers of a pool are. Only the first of such a series counts them.
    pub(super) series: u16,
}

/// A strand with its addresses looked up.
#[derive(Clone, Copy)]
pub(super) struct Located {
    pub(super) from: Side,
    pub(super) to: Side,
    pub(super) cell: u64,
    pub(super) heads: u32,
    pub(super) per_block: bool,
}

impl Located {
    #[inline]
    fn tile(&self, tokens: u32) -> Tile {
        Tile::new(&self.from, &self.to, self.cell, tokens, self.heads).flattened()
    }

    /// How far `next` lies after this strand on each side, if that is all that differs.
    pub(super) fn steps_to(&self, next: &Self) -> Option<(u64, u64)> {
        let step = |a: &Side, b: &Side| {
            let outline =
                |s: &Side| (s.origin.region, s.block_stride, s.token_stride, s.head_stride);
            (outline(a) == outline(b)).then(|| b.origin.offset.wrapping_sub(a.origin.offset))
        };
        let steps = (step(&self.from, &next.from)?, step(&self.to, &next.to)?);
        ((self.cell, self.heads) == (next.cell, next.heads)).then_some(steps)
    }

    /// The most runs for up to `tokens` tokens within one block.
    pub(super) fn most_runs(&self, tokens: u32) -> u64 {
        Tile::new(&self.from, &self.to, self.cell, tokens, self.heads).runs()
    }
}

/// The positions that move. For per-block components a position is a block, not a token.
pub(super) struct Track {
    pub(super) positions: Range<u32>,
    /// Positions in a block of the source and of the destination.
    pub(super) block_sizes: (u32, u32),
}

impl Track {
    /// The positions in the smaller kind of block.
    pub(super) fn unit(&self) -> u32 {
        self.block_sizes.0.min(self.block_sizes.1)
    }
}

impl Route {
    fn groups(&self) -> (&Group, &Group) {
        let index = usize::from(self.offer.group);
        (&self.source.groups()[index], &self.destination.groups()[index])
    }

    pub(super) fn track(&self, per_block: bool) -> Track {
        let (source, destination) = self.groups();
        let tokens = common(&self.offer.tokens, &self.wanted.tokens);
        if !per_block {
            let block_sizes = (source.block_tokens, destination.block_tokens);
            return Track { positions: tokens, block_sizes };
        }
        // A block's cell moves once, with the last of its wanted tokens.
        let size = source.block_tokens;
        let is_last = tokens.end == self.wanted.tokens.end;
        let end = if is_last { tokens.end.div_ceil(size) } else { tokens.end / size };
        Track { positions: tokens.start / size..end, block_sizes: (1, 1) }
    }

    #[inline]
    pub(super) fn locate(&self, strand: &Strand) -> Located {
        let (source, destination) = self.groups();
        let (theirs, from) = component(source, strand.source_layer, strand.component);
        let (ours, to) = component(destination, strand.layer, strand.component);
        Located {
            from: Side::new(theirs, from, strand.heads.start),
            to: Side::new(ours, to, strand.heads.start),
            cell: ours.cell,
            heads: strand.heads.end - strand.heads.start,
            per_block: ours.per_block,
        }
    }

    fn segments(&self, track: &Track, positions: Range<u32>) -> Segments<'_> {
        let (source, destination) = self.groups();
        let start = positions.start;
        Segments {
            from: Cursor::new(&self.offer, source, track.block_sizes.0, start),
            to: Cursor::new(&self.wanted, destination, track.block_sizes.1, start),
            left: positions.end - start,
        }
    }
}

#[inline]
fn component(group: &Group, layer: u16, component: u16) -> (&Form, Origin) {
    let (layer, component) = (usize::from(layer), usize::from(component));
    (&group.forms(layer)[component], group.layers[layer].origins[component])
}

impl Plan {
    /// `None` if nothing moves.
    pub(super) fn new(
        route: Route,
        mut strands: Vec<Strand>,
        chunk_bytes: usize,
    ) -> Result<Option<Self>> {
        let (source, _) = route.groups();
        strands.sort_by_key(|strand| {
            let (form, origin) = component(source, strand.source_layer, strand.component);
            (form.per_block, origin)
        });
        let (stages, chunks, bytes) = cut(&route, &mut strands, chunk_bytes)?;
        Ok((chunks > 0).then_some(Self { route, strands, stages, chunks, bytes }))
    }

    pub(crate) fn chunks(&self) -> u32 {
        self.chunks
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// At least the bytes of a chunk, and exactly them unless it is the last part of a split page.
    pub(crate) fn chunk_bytes(&self, index: u32) -> usize {
        self.stage(index).map_or(0, |stage| {
            let positions = stage.window(index, &self.route.track(stage.per_block));
            positions.len() * stage.position_bytes as usize
        })
    }

    /// The runs of a chunk; none only if `index` is out of range.
    pub(crate) fn runs(&self, index: u32) -> Vec<Run> {
        let Some(stage) = self.stage(index) else {
            return Vec::new();
        };
        let track = self.route.track(stage.per_block);
        let segments = self.route.segments(&track, stage.window(index, &track));
        let unit = track.unit().min(segments.left);
        let mut runs = RunList::with_capacity(stage.most_runs as usize);
        let mut rest = &self.strands[stage.strands.start as usize..stage.strands.end as usize];
        while let Some(head) = rest.first() {
            let bundle;
            (bundle, rest) = rest.split_at(head.bundle.into());
            let first = stage.slice(index, self.route.locate(head));
            runs.set_reach(first.from.block_stride);
            match bundle {
                [_] => walk([first], segments, unit, &mut runs),
                [_, second] if head.series == 1 => {
                    walk([first, self.route.locate(second)], segments, unit, &mut runs);
                }
                _ => self.walk_series(bundle, segments, unit, &mut runs),
            }
        }
        runs.finish()
    }

    /// Walks any bundle, a series at a time.
    fn walk_series(&self, bundle: &[Strand], segments: Segments, unit: u32, runs: &mut RunList) {
        let look_up = |start: usize| {
            let (first, count) = (self.route.locate(&bundle[start]), bundle[start].series);
            let second = bundle.get(start + 1).filter(|_| count > 1);
            let steps = second.and_then(|second| first.steps_to(&self.route.locate(second)));
            Series { first, whole: first.tile(unit), count, steps: steps.unwrap_or_default() }
        };
        // Most bundles are one series.
        let leading = look_up(0);
        for segment in segments {
            leading.emit(&segment, unit, runs);
            let mut start = usize::from(leading.count);
            while start < bundle.len() {
                let series = look_up(start);
                series.emit(&segment, unit, runs);
                start += usize::from(series.count);
            }
        }
    }

    fn stage(&self, index: u32) -> Option<&Stage> {
        let started = self.stages.partition_point(|stage| stage.first_chunk <= index);
        self.stages[..started].last().filter(|_| index < self.chunks)
    }
}

/// A series of strands with its addresses looked up, and its tile for whole blocks.
struct Series {
    first: Located,
    whole: Tile,
    count: u16,
    steps: (u64, u64),
}

impl Series {
    #[inline(always)]
    fn emit(&self, segment: &Segment, unit: u32, runs: &mut RunList) {
        let (from, to) = segment.origins(&self.first);
        let tile = if segment.len == unit { &self.whole } else { &self.first.tile(segment.len) };
        tile.emit_series(from, to, self.count.into(), self.steps, runs);
    }
}

/// Walks a bundle that is small enough to be looked up once, with its tiles for whole blocks.
fn walk<const N: usize>(
    bundle: [Located; N],
    mut segments: Segments,
    unit: u32,
    runs: &mut RunList,
) {
    let whole = bundle.map(|strand| strand.tile(unit));
    loop {
        if let Some((from, to)) = segments.whole_blocks() {
            walk_whole_blocks(&bundle, &whole, from, to, runs);
        }
        let Some(segment) = segments.next() else {
            return;
        };
        for (strand, whole) in bundle.iter().zip(&whole) {
            let (from, to) = segment.origins(strand);
            let tile = if segment.len == unit { whole } else { &strand.tile(segment.len) };
            tile.emit(from, to, runs);
        }
    }
}

/// The common path. It is a function of its own so that its few values stay in registers.
#[inline(never)]
fn walk_whole_blocks<const N: usize>(
    bundle: &[Located; N],
    tiles: &[Tile; N],
    from: &[u32],
    to: &[u32],
    runs: &mut RunList,
) {
    for (&from, &to) in from.iter().zip(to) {
        for (strand, tile) in bundle.iter().zip(tiles) {
            tile.emit(strand.from.at(from, 0), strand.to.at(to, 0), runs);
        }
    }
}

/// Positions that lie within one block on each side, given as block id and position within it.
struct Segment {
    from: (u32, u32),
    to: (u32, u32),
    len: u32,
}

impl Segment {
    #[inline(always)]
    fn origins(&self, strand: &Located) -> (Origin, Origin) {
        (strand.from.at(self.from.0, self.from.1), strand.to.at(self.to.0, self.to.1))
    }
}

#[derive(Clone, Copy)]
struct Segments<'a> {
    from: Cursor<'a>,
    to: Cursor<'a>,
    left: u32,
}

impl<'a> Segments<'a> {
    /// Takes the ids of the whole blocks that come next, if both sides' blocks line up here.
    #[inline(always)]
    fn whole_blocks(&mut self) -> Option<(&'a [u32], &'a [u32])> {
        let size = self.from.block_size;
        if (self.to.block_size, self.from.within, self.to.within) != (size, 0, 0)
            || self.left < size
        {
            return None;
        }
        let blocks = (self.left / size) as usize;
        self.left %= size;
        self.from.ids.split_off(..blocks).zip(self.to.ids.split_off(..blocks))
    }
}

impl Iterator for Segments<'_> {
    type Item = Segment;

    #[inline(always)]
    fn next(&mut self) -> Option<Segment> {
        if self.left == 0 {
            return None;
        }
        let len = self.left.min(self.from.room()).min(self.to.room());
        self.left -= len;
        Some(Segment { from: self.from.advance(len)?, to: self.to.advance(len)?, len })
    }
}

/// A position in a list of blocks.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    ids: &'a [u32],
    within: u32,
    block_size: u32,
}

impl<'a> Cursor<'a> {
    fn new(extent: &'a Extent, group: &Group, block_size: u32, position: u32) -> Self {
        let skipped = position / block_size - extent.tokens.start / group.block_tokens;
        Self { ids: &extent.ids[skipped as usize..], within: position % block_size, block_size }
    }

    #[inline(always)]
    fn room(&self) -> u32 {
        self.block_size - self.within
    }

    /// Moves on by at most `room`, and returns the block and position that it left.
    #[inline(always)]
    fn advance(&mut self, len: u32) -> Option<(u32, u32)> {
        let (&id, rest) = self.ids.split_first()?;
        let within = self.within;
        self.within += len;
        if self.within == self.block_size {
            (self.ids, self.within) = (rest, 0);
        }
        Some((id, within))
    }
}
