//! What a port asks of the code behind each kind of lane.

use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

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

    /// Readable when a turn is due, unless the backend has its own [`sleep`](Self::sleep). It stays
    /// the same for the backend's life.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Sleeps until a turn is due, one of `others` is readable, or `timeout` has passed; or less.
    /// Returns whether the first of `others` is readable. A port sleeps in its `tcp` backend, if any.
    fn sleep(&mut self, others: &[BorrowedFd<'_>], timeout: Duration) -> bool {
        sleep_on(others.iter().copied().chain([self.fd()]), timeout)
    }
}

/// Sleeps until one of `fds` is readable, at most for `timeout`. Returns whether the first is.
pub(crate) fn sleep_on<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> bool {
    let mut fds: Vec<_> =
        fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    // Whatever ends the wait, a signal included, the caller turns again.
    let _ = rustix::event::poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
    fds.first().is_some_and(|fd| !fd.revents().is_empty())
}
