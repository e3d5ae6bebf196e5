//! The choice of link and rails towards a peer.

use std::net::IpAddr;

use crate::chunk::Chunk;
use crate::error::Result;
use crate::link::LinkKind;
use crate::registration::Affinity;
use crate::transport::Transport;

/// How to read from one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The link.
    pub link: LinkKind,
    /// Why this one, and not a better one.
    pub reason: String,
    /// The rails to stripe over; at least one.
    pub rails: Vec<Rail>,
    /// How many lanes on each rail and port suit the link.
    pub lanes_per_port: usize,
    /// The size of chunk that suits the link.
    pub chunk_bytes: usize,
    /// The bytes in flight that keep one lane busy.
    pub window_bytes: usize,
}

/// One pair of NICs between us and a peer.
#[derive(Clone, Debug)]
pub struct Rail {
    pub(crate) link: LinkKind,
    pub(crate) local_ip: Option<IpAddr>,
    pub(crate) peer_ip: Option<IpAddr>,
}

impl Rail {
    /// The address to bind a lane's socket to, if it matters.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.local_ip
    }

    /// The address to connect a lane's socket to, if not the peer's usual one.
    pub fn peer_ip(&self) -> Option<IpAddr> {
        self.peer_ip
    }
}

impl Transport {
    /// What a peer needs for [`route`](Self::route), in at most 16 KiB. Give it to trusted peers only.
    pub fn card(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Chooses how to read from a pool of the peer that sent `card`, into one of ours.
    ///
    /// # Errors
    /// If the two ends have no link in common, with the reason for each.
    pub fn route(&self, _card: &[u8], _source: Affinity, _destination: Affinity) -> Result<Route> {
        let link = LinkKind::Tcp;
        Ok(Route {
            link,
            reason: "the only link".into(),
            rails: vec![Rail { link, local_ip: None, peer_ip: None }],
            lanes_per_port: 1,
            chunk_bytes: Chunk::MAX_BYTES,
            window_bytes: 4 << 20,
        })
    }
}
