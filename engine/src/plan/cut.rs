//! Cuts a plan into chunks by arithmetic alone, so that any chunk can be made without the others.

use std::ops::Range;

use kvferry_transport::Chunk;

use super::walk::{Located, Route, Strand, Track};
use crate::error::{Error, ErrorKind, Result};

/// Consecutive chunks over the same strands: one for each window of positions and, where a single
/// page exceeds a chunk, for each slice of its heads or of its cell.
#[derive(Debug)]
pub(super) struct Stage {
    pub(super) first_chunk: u32,
    pub(super) strands: Range<u32>,
    pub(super) per_block: bool,
    /// Where the first window would start if the track did not clip it.
    origin: u32,
    window: u32,
    slices: u32,
    slice_heads: u32,
    slice_cell: u32,
    /// The most bytes that a chunk has for each position.
    pub(super) position_bytes: u32,
    pub(super) most_runs: u32,
}

impl Stage {
    /// The positions of a chunk.
    pub(super) fn window(&self, chunk: u32, track: &Track) -> Range<u32> {
        let start = self.origin + (chunk - self.first_chunk) / self.slices * self.window;
        super::common(&(start..start.saturating_add(self.window)), &track.positions)
    }

    /// The part of a strand that belongs to a chunk.
    #[inline]
    pub(super) fn slice(&self, chunk: u32, mut strand: Located) -> Located {
        if self.slices > 1 {
            let slice = (chunk - self.first_chunk) % self.slices;
            let cell_slices = (strand.cell as u32).div_ceil(self.slice_cell);
            let head = slice / cell_slices * self.slice_heads;
            let byte = u64::from(slice % cell_slices * self.slice_cell);
            for side in [&mut strand.from, &mut strand.to] {
                side.origin.offset += u64::from(head) * side.head_stride + byte;
            }
            strand.heads = self.slice_heads.min(strand.heads - head);
            strand.cell = u64::from(self.slice_cell).min(strand.cell - byte);
        }
        strand
    }
}

/// Marks the bundles among sorted strands. Returns the stages, their chunks and their bytes.
pub(super) fn cut(
    route: &Route,
    strands: &mut [Strand],
    chunk_bytes: usize,
) -> Result<(Vec<Stage>, u32, u64)> {
    let limit = chunk_bytes.clamp(1, Chunk::MAX_BYTES) as u64;
    let mut cutter = Cutter { limit, stages: Vec::new(), chunks: 0, bytes: 0 };
    let per_token = strands.partition_point(|strand| !route.locate(strand).per_block);
    for (per_block, mut rest) in [(false, 0..per_token), (true, per_token..strands.len())] {
        if rest.is_empty() {
            continue;
        }
        let grid = Grid::new(route.track(per_block), per_block);
        while grid.positions > 0 && !rest.is_empty() {
            let (first, cost) = cutter.mark_bundle(route, &grid, &mut strands[rest.clone()]);
            let end = rest.start + usize::from(strands[rest.start].bundle);
            cutter.add_bundle(&grid, rest.start as u32..end as u32, &first, cost)?;
            rest.start = end;
        }
    }
    Ok((cutter.stages, cutter.chunks, cutter.bytes))
}

/// Whether `next` starts within the first source block of `first`.
fn interleaved(first: &Located, next: &Located) -> bool {
    let (a, b) = (&first.from, &next.from);
    (a.origin.region, a.block_stride) == (b.origin.region, b.block_stride)
        && a.origin.offset.abs_diff(b.origin.offset) < a.block_stride
}

/// A track, divided into *units*: blocks of the side whose blocks are smaller.
struct Grid {
    track: Track,
    per_block: bool,
    positions: u32,
    units: u32,
    /// The most positions that move in one unit.
    unit_positions: u32,
    /// Into how many segments the other side's block boundaries may cut a unit.
    unit_segments: u64,
}

impl Grid {
    fn new(track: Track, per_block: bool) -> Self {
        let (unit, Range { start, end }) = (track.unit(), track.positions.clone());
        let larger = track.block_sizes.0.max(track.block_sizes.1);
        Self {
            track,
            per_block,
            positions: end - start,
            units: end.div_ceil(unit) - start / unit,
            unit_positions: unit.min(end - start),
            unit_segments: if larger.is_multiple_of(unit) { 1 } else { 2 },
        }
    }

    fn cost(&self, strand: &Located) -> Cost {
        Cost {
            position_bytes: strand.cell * u64::from(strand.heads),
            unit_runs: strand.most_runs(self.unit_positions) * self.unit_segments,
        }
    }
}

#[derive(Clone, Copy)]
struct Cost {
    position_bytes: u64,
    unit_runs: u64,
}

impl Cost {
    fn plus(self, other: Self) -> Self {
        Self {
            position_bytes: self.position_bytes + other.position_bytes,
            unit_runs: self.unit_runs + other.unit_runs,
        }
    }
}

const MAX_RUNS: u64 = Chunk::MAX_RUNS as u64;

struct Cutter {
    limit: u64,
    stages: Vec<Stage>,
    chunks: u32,
    bytes: u64,
}

impl Cutter {
    fn units_in_a_chunk(&self, grid: &Grid, cost: Cost) -> u64 {
        let unit_bytes = cost.position_bytes * u64::from(grid.unit_positions);
        (self.limit / unit_bytes).min(MAX_RUNS / cost.unit_runs)
    }

    /// Makes a bundle of as many leading strands as interleave and have room for a unit in a chunk.
    /// Returns its first strand and its cost.
    fn mark_bundle(&self, route: &Route, grid: &Grid, strands: &mut [Strand]) -> (Located, Cost) {
        let first = route.locate(&strands[0]);
        let (mut last, mut cost) = (first, grid.cost(&first));
        let (mut series, mut series_steps) = (0, None);
        for index in 1..strands.len().min(u16::MAX.into()) {
            let next = route.locate(&strands[index]);
            if !interleaved(&first, &next) {
                break;
            }
            let joined = cost.plus(grid.cost(&next));
            if self.units_in_a_chunk(grid, joined) == 0 {
                break;
            }
            strands[0].bundle += 1;
            let steps = last.steps_to(&next);
            if steps.is_some() && (strands[series].series == 1 || steps == series_steps) {
                strands[series].series += 1;
                series_steps = steps;
            } else {
                series = index;
            }
            (last, cost) = (next, joined);
        }
        (first, cost)
    }

    fn add_bundle(
        &mut self,
        grid: &Grid,
        strands: Range<u32>,
        first: &Located,
        cost: Cost,
    ) -> Result<()> {
        let bytes = cost.position_bytes.saturating_mul(grid.positions.into());
        self.bytes = self.bytes.saturating_add(bytes);
        if self.share_last_chunk(grid, &strands, cost) {
            return Ok(());
        }
        let (unit, start) = (grid.track.unit(), grid.track.positions.start);
        let mut stage = Stage {
            first_chunk: self.chunks,
            strands,
            per_block: grid.per_block,
            origin: start - start % unit,
            window: unit,
            slices: 1,
            slice_heads: first.heads,
            slice_cell: first.cell as u32,
            position_bytes: cost.position_bytes as u32,
            most_runs: 0,
        };
        match self.units_in_a_chunk(grid, cost) as u32 {
            0 => self.split_page(grid, *first, &mut stage),
            most => {
                // Even windows, rather than full ones and a small rest.
                let units = grid.units.div_ceil(grid.units.div_ceil(most));
                stage.window = unit.saturating_mul(units);
                stage.most_runs = cost.unit_runs as u32 * units;
            }
        }
        let windows = (grid.track.positions.end - stage.origin).div_ceil(stage.window);
        let chunks = windows.checked_mul(stage.slices).and_then(|n| n.checked_add(self.chunks));
        self.chunks = chunks.ok_or_else(|| {
            let problem = format!("the transfer needs over 2^32 chunks of {} bytes", self.limit);
            Error::new(ErrorKind::Exhausted, problem)
        })?;
        self.stages.push(stage);
        Ok(())
    }

    /// Adds a whole bundle to the last stage, if that is a single chunk with room for it.
    fn share_last_chunk(&mut self, grid: &Grid, strands: &Range<u32>, cost: Cost) -> bool {
        let Some(last) = self.stages.last_mut() else {
            return false;
        };
        let position_bytes = u64::from(last.position_bytes) + cost.position_bytes;
        let runs = cost.unit_runs.saturating_mul(grid.units.into());
        let fits = last.first_chunk + 1 == self.chunks
            && last.per_block == grid.per_block
            && position_bytes.saturating_mul(grid.positions.into()) <= self.limit
            && runs <= MAX_RUNS - u64::from(last.most_runs);
        if fits {
            last.strands.end = strands.end;
            last.position_bytes = position_bytes as u32;
            last.most_runs += runs as u32;
        }
        fits
    }

    /// Halves a lone strand's page along the source's outer axis until a part fits a chunk.
    fn split_page(&self, grid: &Grid, whole: Located, stage: &mut Stage) {
        // A window that is not aligned may cross a block boundary of each side.
        const SEGMENTS: u64 = 3;
        let (mut part, mut positions) = (whole, grid.unit_positions);
        part.cell = part.cell.min(self.limit);
        let heads_are_outer = part.from.head_stride > part.from.token_stride;
        while part.cell * u64::from(part.heads) * u64::from(positions) > self.limit
            || part.most_runs(positions) * SEGMENTS > MAX_RUNS
        {
            if positions == 1 || (heads_are_outer && part.heads > 1) {
                part.heads = part.heads.div_ceil(2);
            } else {
                positions = positions.div_ceil(2);
            }
        }
        if positions < grid.unit_positions {
            (stage.origin, stage.window) = (grid.track.positions.start, positions);
        }
        stage.slices = whole.heads.div_ceil(part.heads) * whole.cell.div_ceil(part.cell) as u32;
        (stage.slice_heads, stage.slice_cell) = (part.heads, part.cell as u32);
        stage.position_bytes = part.cell as u32 * part.heads;
        stage.most_runs = (part.most_runs(positions) * SEGMENTS) as u32;
    }
}
