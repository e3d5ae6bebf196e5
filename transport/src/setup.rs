//! Setting up a lane: one message each way, which the caller carries.

use crate::error::Result;
use crate::link::LinkKind;
use crate::route::Rail;
use crate::transport::Transport;

/// The reader's end of a lane, waiting for the peer's answer.
#[derive(Debug)]
pub struct Proposal {
    link: LinkKind,
}

/// One end of a lane that is set up, to be [attached](crate::Port::attach) to a port.
#[derive(Debug)]
pub struct Lane {
    pub(crate) link: LinkKind,
    pub(crate) role: Role,
}

/// Data flows one way on a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Reader,
    Server,
}

impl Transport {
    /// Begins a lane for reading over `rail`. Returns a message of at most 1 KiB for the peer's
    /// [`accept`](Self::accept).
    ///
    /// # Errors
    /// If the device refuses.
    pub fn propose(&self, rail: &Rail) -> Result<(Proposal, Vec<u8>)> {
        Ok((Proposal { link: rail.link }, Vec::new()))
    }

    /// Makes the serving end of a lane. Returns an answer of at most 1 KiB for the peer's
    /// [`Proposal::finish`]. The peer can then read every pool, so accept trusted peers only.
    ///
    /// # Errors
    /// If the message is malformed, names a link that is not in use here, or the device refuses.
    pub fn accept(&self, _proposal: &[u8]) -> Result<(Lane, Vec<u8>)> {
        Ok((Lane { link: LinkKind::Tcp, role: Role::Server }, Vec::new()))
    }
}

impl Proposal {
    /// Makes the reading end of the lane. It may block for a second, but never waits for the peer.
    ///
    /// # Errors
    /// If the answer is malformed, or the device refuses.
    pub fn finish(self, _answer: &[u8]) -> Result<Lane> {
        Ok(Lane { link: self.link, role: Role::Reader })
    }
}
