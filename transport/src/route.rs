//! The choice of link and rails towards a peer.

pub(crate) mod card;
mod pairing;
mod subnets;

use std::net::IpAddr;

use self::card::Card;
use self::subnets::Subnets;
use crate::chunk::Chunk;
use crate::error::{Error, ErrorKind, Result};
use crate::link::LinkKind;
use crate::registration::Affinity;
use crate::tagged::link_number;
use crate::transport::Transport;

/// From the best to the worst, for host memory.
const LINKS: [LinkKind; 3] = [LinkKind::Local, LinkKind::Rdma, LinkKind::Tcp];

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
    /// The fewest lanes that keep one rail busy, however many ports share them.
    pub lanes_per_rail: usize,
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
    /// On `rdma`, the index of our rail and of the peer's.
    pub(crate) ports: (usize, usize),
}

impl Rail {
    fn new(link: LinkKind) -> Self {
        Self { link, local_ip: None, peer_ip: None, ports: (0, 0) }
    }

    /// The address to bind a lane's socket to, if it matters.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.local_ip
    }

    /// The address to connect a lane's socket to, if not the peer's usual one.
    pub fn peer_ip(&self) -> Option<IpAddr> {
        self.peer_ip
    }
}

/// A link's rails, and a remark on them.
type Found = (Vec<Rail>, Option<String>);

impl Transport {
    /// What a peer needs for [`route`](Self::route), in at most 16 KiB. Give it to trusted peers only.
    pub fn card(&self) -> Vec<u8> {
        let shared = &self.0;
        let lacking = |link| Some((link_number(link), shared.offers(link).err()?.to_string()));
        let card = Card {
            tcp: shared.offers(LinkKind::Tcp).ok().map(|()| shared.options.tcp_rails.clone()),
            local: shared.local().ok().map(|host| host.identity()),
            rdma: shared.rdma().map(|fabric| fabric.addresses()).unwrap_or_default(),
            lacking: LINKS.into_iter().filter_map(lacking).collect(),
        };
        card.encode()
    }

    /// Chooses how to read from a pool of the peer that sent `card`, into one of ours.
    ///
    /// The order is `local`, `rdma`, `tcp`, except that `rdma` comes first if either pool is on a
    /// GPU. If either end asked for a link by name, no other is considered.
    ///
    /// # Errors
    /// If the card is malformed, or the two ends have no link in common, with the reason for each.
    pub fn route(&self, card: &[u8], source: Affinity, destination: Affinity) -> Result<Route> {
        let card = Card::decode(card)?;
        let mut links = LINKS.to_vec();
        let on_gpu = source.on_device() || destination.on_device();
        if on_gpu {
            links.swap(0, 1);
        }
        links.retain(|&link| self.0.options.allows(link).is_ok());
        let mut reasons = Vec::new();
        for link in links {
            let found = self.0.offers(link).and_then(|()| match link {
                LinkKind::Local => self.local_rails(&card),
                LinkKind::Rdma => self.rdma_rails(&card, source, destination),
                LinkKind::Tcp => self.tcp_rails(&card),
            });
            match found {
                Ok((rails, remark)) => {
                    if self.0.options.link.is_some() {
                        reasons.push("asked for by name".into());
                    } else if reasons.is_empty() {
                        reasons.push("the best link that both ends have".into());
                    }
                    reasons.extend(remark);
                    return Ok(Route::new(link, reasons.join("; "), rails, on_gpu));
                }
                // A shortage passes, and must not settle the choice for as long as the peer lives.
                Err(error)
                    if error.kind() == ErrorKind::Exhausted && self.0.offers(link).is_ok() =>
                {
                    return Err(error);
                }
                Err(error) => reasons.push(format!("not {link}: {error}")),
            }
        }
        let why = format!("no link in common with the peer: {}", reasons.join("; "));
        Err(Error::new(ErrorKind::Unavailable, why))
    }

    fn local_rails(&self, card: &Card) -> Result<Found> {
        let identity = card.local.as_ref().ok_or_else(|| card.lacks(LinkKind::Local))?;
        let peer = self.0.local()?.reach_peer(identity)?;
        Ok((vec![Rail::new(LinkKind::Local)], peer.caveat().map(String::from)))
    }

    fn rdma_rails(&self, card: &Card, source: Affinity, destination: Affinity) -> Result<Found> {
        if card.rdma.is_empty() {
            return Err(card.lacks(LinkKind::Rdma));
        }
        let ours = self.0.rdma()?.addresses();
        let nearest = (destination.nearest(ours.len()), source.nearest(card.rdma.len()));
        let pairs = pairing::rdma(&ours, &card.rdma, nearest, &Subnets::of_this_host());
        if pairs.is_empty() {
            let why = format!(
                "our port ({}) and the peer's ({}) are on different kinds of fabric; name rails or \
                 GID indices that match",
                ours[0], card.rdma[0]
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        let rail = |ports| Rail { ports, ..Rail::new(LinkKind::Rdma) };
        Ok((pairs.into_iter().map(rail).collect(), None))
    }

    fn tcp_rails(&self, card: &Card) -> Result<Found> {
        let theirs = card.tcp.as_ref().ok_or_else(|| card.lacks(LinkKind::Tcp))?;
        let (ours, usual) = (&self.0.options.tcp_rails, Rail::new(LinkKind::Tcp));
        if ours.is_empty() {
            return Ok((vec![usual], None));
        }
        let pairs = pairing::tcp(ours, theirs, &Subnets::of_this_host());
        if pairs.is_empty() {
            let remark = "one rail, as the peer names no tcp rail that pairs with ours";
            return Ok((vec![usual], Some(remark.into())));
        }
        let rail = |(our, their)| Rail {
            local_ip: Some(ours[our]),
            peer_ip: Some(theirs[their]),
            ..usual
        };
        Ok((pairs.into_iter().map(rail).collect(), None))
    }
}

impl Route {
    fn new(link: LinkKind, reason: String, rails: Vec<Rail>, on_gpu: bool) -> Self {
        let (lanes_per_rail, chunk_bytes, window_bytes) = match link {
            // A small window keeps the socket's buffers in the CPU's cache.
            LinkKind::Tcp if !on_gpu => (1, 256 << 10, 2 << 20),
            LinkKind::Tcp | LinkKind::Local => (1, Chunk::MAX_BYTES, 4 << 20),
            // A queue pair has only some 16 reads under way, too few to fill a NIC with small pages.
            LinkKind::Rdma => (4, 512 << 10, 1 << 20),
        };
        Self { link, reason, rails, lanes_per_rail, chunk_bytes, window_bytes }
    }
}
