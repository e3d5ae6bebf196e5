//! From two geometries and their blocks to chunks of strided runs.
//!
//! [`assign`] decides once a session which sender supplies what. Each sender's [`Intake`] turns the
//! pieces that it offers into [`Plan`]s, and a plan makes the runs of a chunk when asked.

mod assign;
mod coverage;
mod cut;
#[cfg(any(test, feature = "__internals"))]
pub mod hooks;
mod intake;
mod runs;
#[cfg(test)]
mod tests;
mod tile;
mod walk;

pub(crate) use runs::RunList;
pub(crate) use tile::{Side, Tile};
pub(crate) use {assign::assign, coverage::Coverage, intake::Intake, walk::Plan};

use std::ops::Range;

/// The common part of two ranges, which may be empty or reversed.
fn common<T: Ord + Copy>(a: &Range<T>, b: &Range<T>) -> Range<T> {
    a.start.max(b.start)..a.end.min(b.end)
}
