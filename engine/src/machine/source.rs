//! One sender of a receive, as the receiver sees it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::peers::PeerCache;
use super::{PeerId, RouteId};
use crate::error::{Error, Result};
use crate::layout::Piece;
use crate::limits;
use crate::plan::{Intake, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// There is no connection yet.
    Unasked,
    Asked,
    /// The sender has a session for us.
    Attached,
    /// Its offers are sealed, and have all been planned and found complete.
    Planned,
    /// We have said `Done`.
    Done,
    Committed,
    /// It has failed or is lost, so it needs no notice.
    Gone,
}

pub(super) struct Source {
    pub(super) peer: PeerId,
    pub(super) stage: Stage,
    pub(super) cache: Option<PeerCache>,
    /// What we take from it; known once every sender is attached.
    pub(super) intake: Option<Intake>,
    /// Offers that are not planned yet.
    pub(super) offers: Vec<Piece>,
    offer_count: usize,
    offered_blocks: usize,
    pub(super) side_data: Option<Bytes>,

    pub(super) route: Option<RouteId>,
    /// Chunks to read, for the first time or again.
    pub(super) work: VecDeque<(Arc<Plan>, Range<u32>)>,
    pub(super) in_flight: usize,
    pub(super) bytes: u64,

    /// Where its stall clock runs from.
    pub(super) progress_at: Instant,
    /// Whether it has had a turn on a lane since then. Until it has, others' progress counts too.
    pub(super) had_turn: bool,
    /// The sender's stall clock runs from its seal, so we must show life this often.
    pub(super) working_interval: Duration,
    pub(super) working_due: Option<Instant>,
}

impl Source {
    pub(super) fn new(peer: PeerId, now: Instant) -> Self {
        Self {
            peer,
            stage: Stage::Unasked,
            cache: None,
            intake: None,
            offers: Vec::new(),
            offer_count: 0,
            offered_blocks: 0,
            side_data: None,
            route: None,
            work: VecDeque::new(),
            in_flight: 0,
            bytes: 0,
            progress_at: now,
            had_turn: false,
            working_interval: Duration::ZERO,
            working_due: None,
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        self.in_flight > 0 || !self.work.is_empty()
    }

    pub(super) fn note_progress(&mut self, now: Instant) {
        (self.progress_at, self.had_turn) = (now, self.in_flight > 0);
    }

    pub(super) fn attach(&mut self, cache: PeerCache, stall_timeout: Duration) -> Result<()> {
        expect(self.stage == Stage::Asked, "attached twice")?;
        (self.stage, self.cache, self.working_interval) =
            (Stage::Attached, Some(cache), stall_timeout / 4);
        Ok(())
    }

    pub(super) fn offer(&mut self, piece: Piece) -> Result<()> {
        expect(
            self.stage == Stage::Attached && self.side_data.is_none(),
            "offered blocks out of turn",
        )?;
        self.offer_count += 1;
        self.offered_blocks += piece.extent.ids.len();
        let within_limits = self.offer_count <= limits::SESSION_OFFERS
            && self.offered_blocks <= limits::SESSION_OFFERED_BLOCKS;
        expect(within_limits, "offered more than a session may")?;
        self.offers.push(piece);
        Ok(())
    }

    pub(super) fn seal(&mut self, side_data: Bytes, now: Instant) -> Result<()> {
        expect(self.stage == Stage::Attached && self.side_data.is_none(), "sealed out of turn")?;
        (self.side_data, self.working_due) = (Some(side_data), Some(now + self.working_interval));
        Ok(())
    }

    pub(super) fn commit(&mut self) -> Result<()> {
        expect(
            matches!(self.stage, Stage::Done | Stage::Committed),
            "committed before we were done",
        )?;
        self.stage = Stage::Committed;
        Ok(())
    }

    /// A commit is final, so a failure after it changes nothing.
    pub(super) fn fail(&mut self, cause: &Error) -> Result<()> {
        if self.stage == Stage::Committed {
            return Ok(());
        }
        self.stage = Stage::Gone;
        Err(cause.clone())
    }
}

fn expect(condition: bool, breach: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::protocol(format!("the sender {breach}"))) }
}
