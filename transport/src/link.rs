//! The narrow interface behind which every link sits.

use std::fmt;
use std::str::FromStr;
use std::time::Instant;

use crate::chunk::{Chunk, ChunkId};
use crate::error::Error;

/// A way to move bytes between two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// TCP, on io_uring or, where that is denied, on epoll.
    Tcp,
    /// RDMA READ on reliable connections. Needs the `rdma` feature.
    Rdma,
    /// A copy by the receiver, between processes of one host.
    Local,
}

impl LinkKind {
    /// The link's name: `tcp`, `rdma` or `local`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::Local => "local",
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for LinkKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        [Self::Tcp, Self::Rdma, Self::Local]
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| Error::invalid(format!("unknown link {text:?}; use tcp, rdma or local")))
    }
}

/// The caller's name for a lane, which is one data connection. Never reuse one on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u64);

/// How a chunk ended. Except after `Leaked`, nothing writes its destination any more.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Completion {
    /// Every byte is in place, and visible to any later reader or GPU kernel.
    Done,
    /// Cancelled, or its lane was fenced or broke. Any part may have been written. It can be
    /// submitted again, on another lane.
    Interrupted,
    /// It cannot succeed on any lane.
    Failed(Error),
    /// The device could not be stopped. The lease ends as [`Leaked`](crate::Release::Leaked).
    Leaked(Error),
}

/// What [`Link::poll`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkEvent {
    /// The one final completion of a chunk. Its lease token has been dropped.
    Completed(ChunkId, Completion),
    /// The lane takes no more work, for this reason. Reported once, as soon as it is fenced or
    /// breaks, and before the `Interrupted` completions that this causes.
    Closed(LaneId, Error),
}

/// Reads chunks from peers, over lanes. Sealed.
pub trait Link: crate::sealed::Sealed {
    /// Starts reading `chunk`. It gets exactly one [`LinkEvent::Completed`], whatever happens: on
    /// an unknown or closed lane it is `Interrupted`. Chunks may complete in any order.
    fn submit(&mut self, lane: LaneId, chunk: Chunk);

    /// Stops a chunk as soon as that harms no other. The completion may still need the peer, so
    /// follow up with [`fence`](Self::fence) if it is late. Unknown chunks are ignored.
    fn cancel(&mut self, lane: LaneId, chunk: ChunkId);

    /// Closes a lane. All its chunks then complete in bounded time, with no help from the peer or
    /// the network. Unknown lanes are ignored.
    fn fence(&mut self, lane: LaneId);

    /// Makes progress and appends to `events`. Returns when there is an event, the port is woken,
    /// or `deadline` has passed. A deadline in the past makes one round without sleeping.
    fn poll(&mut self, events: &mut Vec<LinkEvent>, deadline: Instant);
}
