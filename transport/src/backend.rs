//! What a port asks of the code behind each kind of lane.

use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use crate::chunk::{Chunk, ChunkId};
use crate::error::Result;
use crate::link::{LaneId, LinkEvent};
use crate::pool::PoolId;
use crate::setup::Lane;
use crate::staging::Staging;
use crate::transport::Shared;

/// What a backend gets from its port.
#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) transport: Arc<Shared>,
    pub(crate) staging: Staging,
}

/// The lanes of one kind on one port, under the contract of [`Link`](crate::Link).
///
/// No method blocks. Dropping a backend fences its lanes, waits a bounded time for the proof that
/// they are quiet, and leaks whatever lacks it.
pub(crate) trait Backend {
    /// Takes over a lane and its connected, non-blocking socket.
    fn attach(&mut self, id: LaneId, lane: Lane, socket: TcpStream) -> Result<()>;

    /// Whether the lane should write this chunk's destination itself. If not, because it is GPU
    /// memory out of reach or the pieces are tiny, the port submits it into a staging buffer.
    fn writes_in_place(&self, lane: LaneId, chunk: &Chunk) -> bool;

    fn submit(&mut self, lane: LaneId, chunk: Chunk, events: &mut Vec<LinkEvent>);

    fn cancel(&mut self, lane: LaneId, chunk: ChunkId, events: &mut Vec<LinkEvent>);

    fn fence(&mut self, lane: LaneId, events: &mut Vec<LinkEvent>);

    /// Lets go of a withdrawn pool in bounded time, closing lanes if that is what it takes.
    fn revoke(&mut self, pool: PoolId, events: &mut Vec<LinkEvent>);

    /// Does a bounded amount of work, well under a millisecond's worth for each busy lane.
    /// Returns whether there was any.
    fn turn(&mut self, events: &mut Vec<LinkEvent>) -> bool;

    /// Called after an idle turn. Arms what must be armed, and returns when the next turn is due
    /// even if [`fd`](Self::fd) stays quiet.
    fn prepare_to_sleep(&mut self) -> Option<Instant>;

    /// Readable when a turn is due.
    fn fd(&self) -> BorrowedFd<'_>;
}
