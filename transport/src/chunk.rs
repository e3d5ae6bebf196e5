//! The unit of work: a bounded list of strided runs to read from a peer.

use crate::error::{Error, Result};
use crate::lease::{Access, Lease};
use crate::pool::{Pool, PoolId};

/// Where the pieces of a [`Run`] lie on one side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// Index of the region in its pool.
    pub region: u32,
    /// Byte offset of the first piece in the region.
    pub offset: u64,
    /// Bytes from the start of one piece to the start of the next. Unused for a single piece.
    pub stride: u32,
}

/// `count` pieces of `len` bytes each, to copy from a peer's pool into ours.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// Where the pieces are in the peer's pool.
    pub source: Place,
    /// Where they go in ours.
    pub destination: Place,
    /// Bytes in each piece.
    pub len: u32,
    /// Number of pieces.
    pub count: u32,
}

impl Run {
    pub(crate) fn source_span(&self) -> Span {
        Span { place: self.source, len: self.len, count: self.count }
    }

    pub(crate) fn destination_span(&self) -> Span {
        Span { place: self.destination, len: self.len, count: self.count }
    }
}

/// One side of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) place: Place,
    pub(crate) len: u32,
    pub(crate) count: u32,
}

impl Span {
    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.len) * u64::from(self.count)
    }

    /// Whether the span is non-empty, its pieces don't overlap, and it ends within `region_len`.
    #[inline]
    pub(crate) fn fits(&self, region_len: u64) -> bool {
        let well_formed =
            self.len > 0 && (self.count == 1 || (self.count > 1 && self.place.stride >= self.len));
        well_formed && {
            let extent =
                u64::from(self.count - 1) * u64::from(self.place.stride) + u64::from(self.len);
            self.place.offset.checked_add(extent).is_some_and(|end| end <= region_len)
        }
    }
}

/// Checks spans against `pool` and the limits of a chunk, and returns their total bytes.
pub(crate) fn check_spans(
    pool: &Pool,
    spans: impl ExactSizeIterator<Item = Span>,
) -> Result<usize> {
    if !(1..=Chunk::MAX_RUNS).contains(&spans.len()) {
        return Err(Error::invalid(format!(
            "a chunk has 1 to {} runs, not {}",
            Chunk::MAX_RUNS,
            spans.len()
        )));
    }
    let regions = pool.regions();
    let mut bytes = 0u64;
    for span in spans {
        if !regions
            .get(span.place.region as usize)
            .is_some_and(|region| span.fits(region.len() as u64))
        {
            return Err(outside(
                span.place.region,
                span.place.offset,
                span.place.stride,
                span.len,
                span.count,
            ));
        }
        bytes = bytes.saturating_add(span.bytes());
    }
    if bytes > Chunk::MAX_BYTES as u64 {
        return Err(Error::invalid(format!(
            "a chunk has at most {} bytes, not {bytes}",
            Chunk::MAX_BYTES
        )));
    }
    Ok(bytes as usize)
}

/// Out of line and by parts, so that the check need not keep each span in memory for it.
#[cold]
fn outside(region: u32, offset: u64, stride: u32, len: u32, count: u32) -> Error {
    let span = Span { place: Place { region, offset, stride }, len, count };
    Error::invalid(format!("{span:?} does not lie within the pool's regions"))
}

/// The caller's name for a chunk. Chunks in flight on one port need distinct ids, or one may be
/// reported done with the other's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChunkId(pub u64);

/// Runs to read from one pool of a peer, with a token of the lease on their destination.
#[derive(Debug)]
pub struct Chunk {
    pub(crate) id: ChunkId,
    pub(crate) source: PoolId,
    pub(crate) destination: Lease,
    /// Every destination span lies within the pool of `destination`; links rely on it.
    pub(crate) runs: Vec<Run>,
    pub(crate) bytes: usize,
}

impl Chunk {
    /// The most bytes in one chunk.
    pub const MAX_BYTES: usize = 1 << 20;
    /// The most runs in one chunk.
    pub const MAX_RUNS: usize = 4096;

    /// Makes a chunk. The caller sees to it that the runs land in the leased slots.
    ///
    /// # Errors
    /// If the lease is not exclusive, a run lies outside its pool, or a limit is exceeded.
    pub fn new(id: ChunkId, source: PoolId, destination: Lease, runs: Vec<Run>) -> Result<Self> {
        if destination.access() != Access::Exclusive {
            return Err(Error::invalid("a chunk needs an exclusive lease on its destination"));
        }
        let bytes = check_spans(destination.pool(), runs.iter().map(Run::destination_span))?;
        Ok(Self { id, source, destination, runs, bytes })
    }

    /// Takes the chunk apart, for a simulated link.
    #[cfg(feature = "__internals")]
    #[doc(hidden)]
    pub fn into_parts(self) -> (ChunkId, PoolId, Lease, Vec<Run>) {
        (self.id, self.source, self.destination, self.runs)
    }
}
