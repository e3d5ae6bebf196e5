//! The senders that we call: dialling with back-off, declines that wait for it, and their messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transport::{Affinity, PoolId};

use super::connections::Side;
use super::timers::Timer;
use super::{Command, ConnectionId, Machine, RouteId};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::id::TransferId;
use crate::layout::Geometry;
use crate::limits;
use crate::telemetry::Report;
use crate::wire::handshake::Welcome;
use crate::wire::message::{Message, SessionNo};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PeerId(pub(super) u64);

pub(super) struct Peer {
    pub(super) address: Address,
    pub(super) contact: Contact,
    pub(super) last_error: Option<Error>,
    failures: u32,
    /// The undecided receives that name this peer, and that it has not committed.
    pub(super) sessions: BTreeSet<SessionNo>,
    pub(super) declines: VecDeque<PendingDecline>,
    /// A layout that we can't read fails the sessions that use it, and no others.
    caches: BTreeMap<PoolId, Result<PeerCache>>,
    pub(super) routes: BTreeMap<(Affinity, Affinity), RouteId>,
}

pub(super) enum Contact {
    Down { retry_at: Instant },
    Dialling(ConnectionId),
    Up(ConnectionId, Welcome),
}

#[derive(Clone)]
pub(super) struct PeerCache {
    pub(super) pool: PoolId,
    pub(super) affinity: Affinity,
    pub(super) geometry: Arc<Geometry>,
}

pub(super) struct PendingDecline {
    message: Message,
    expires: Instant,
    /// Set if it concerns one run of the peer's process, and must not reach a later one.
    incarnation: Option<u64>,
}

impl Peer {
    pub(super) fn connection(&self) -> Option<ConnectionId> {
        match self.contact {
            Contact::Up(connection, _) => Some(connection),
            _ => None,
        }
    }
}

/// Doubles from 10 ms up to `cap`.
pub(super) fn back_off(failures: u32, cap: Duration) -> Duration {
    (Duration::from_millis(10) * (1 << failures.saturating_sub(1).min(16))).min(cap)
}

impl Machine {
    /// Finds or makes each peer. New ones are dialled, or forgotten, by the next `tend_peer`.
    pub(super) fn peers_at(&mut self, addresses: Vec<Address>) -> Result<Vec<PeerId>> {
        let unknown =
            addresses.iter().filter(|address| !self.peer_ids.contains_key(address)).count();
        if self.peers.len() + unknown > limits::PEERS {
            let message =
                format!("an engine receives from at most {} peers at a time", limits::PEERS);
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        Ok(addresses.into_iter().map(|address| self.peer_at(address)).collect())
    }

    fn peer_at(&mut self, address: Address) -> PeerId {
        if let Some(&id) = self.peer_ids.get(&address) {
            return id;
        }
        let id = PeerId(self.next_serial());
        self.peer_ids.insert(address.clone(), id);
        let peer = Peer {
            address,
            contact: Contact::Down { retry_at: self.now },
            last_error: None,
            failures: 0,
            sessions: BTreeSet::new(),
            declines: VecDeque::new(),
            caches: BTreeMap::new(),
            routes: BTreeMap::new(),
        };
        self.peers.insert(id, peer);
        id
    }

    /// Dials a peer that is needed, and forgets one that is neither needed nor connected.
    pub(super) fn tend_peer(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let Contact::Down { retry_at } = peer.contact else { return };
        while peer.declines.front().is_some_and(|decline| decline.expires <= self.now) {
            peer.declines.pop_front();
        }
        if peer.sessions.is_empty() && peer.declines.is_empty() {
            self.peer_ids.remove(&peer.address);
            self.peers.remove(&id);
            self.timers.cancel(Timer::Peer(id));
        } else if retry_at > self.now {
            self.timers.arm(Timer::Peer(id), retry_at);
        } else {
            self.serial += 1;
            let (connection, address) = (ConnectionId(self.serial), peer.address.clone());
            peer.contact = Contact::Dialling(connection);
            self.command(Command::Dial(connection, address));
        }
    }

    fn dialler(&mut self, connection: ConnectionId) -> Option<(PeerId, &mut Peer)> {
        let is_dialling = |peer: &Peer| matches!(peer.contact, Contact::Dialling(dialled) if dialled == connection);
        self.peers.iter_mut().find(|(_, peer)| is_dialling(peer)).map(|(&id, peer)| (id, peer))
    }

    pub(crate) fn connected(&mut self, connection: ConnectionId, welcome: Welcome) {
        let Some((id, peer)) = self.dialler(connection) else {
            return self.command(Command::HangUp(connection));
        };
        let (peer_timeout, incarnation) = (welcome.peer_timeout, welcome.owner.incarnation);
        (peer.contact, peer.failures, peer.last_error) =
            (Contact::Up(connection, welcome), 0, None);
        let (name, sessions, declines) =
            (peer.address.to_string(), peer.sessions.clone(), std::mem::take(&mut peer.declines));
        self.establish(connection, name, Side::Outbound(id), peer_timeout);
        for decline in declines
            .into_iter()
            .filter(|decline| decline.incarnation.is_none_or(|only| only == incarnation))
        {
            self.say(connection, decline.message);
        }
        sessions.into_iter().for_each(|session| self.reconsider(session));
    }

    pub(super) fn dial_failed(&mut self, connection: ConnectionId, cause: &Error) {
        let now = self.now;
        let Some((id, peer)) = self.dialler(connection) else { return };
        peer.failures = peer.failures.saturating_add(1);
        peer.contact =
            Contact::Down { retry_at: now + back_off(peer.failures, Duration::from_millis(250)) };
        peer.last_error = Some(cause.clone());
        // A peer that is down may be starting up. One that turns us away will do so again.
        if cause.kind() != ErrorKind::Unreachable {
            let cause =
                Error::new(cause.kind(), format!("cannot use peer {}: {cause}", peer.address));
            for session in peer.sessions.clone() {
                self.abort(session, cause.clone());
            }
            // A lack of descriptors or room may pass, and the sender holds blocks until it is told.
            if cause.kind() != ErrorKind::Exhausted {
                self.peers.entry(id).and_modify(|peer| peer.declines.clear());
                self.report(Report::TurnedAway(cause));
            }
        }
        self.tend_peer(id);
    }

    pub(super) fn lose_sender(&mut self, id: PeerId, cause: &Error) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        // Still `Up` while its sessions end, so that they see which run of it they had asked.
        let (sessions, routes) = (peer.sessions.clone(), std::mem::take(&mut peer.routes));
        for session in sessions {
            self.update_recv(session, |machine, recv| machine.source_lost(recv, id, cause));
        }
        routes.into_values().for_each(|route| self.close_route(route));
        if let Some(peer) = self.peers.get_mut(&id) {
            peer.contact = Contact::Down { retry_at: self.now + back_off(1, Duration::MAX) };
            peer.caches.clear();
        }
        self.tend_peer(id);
    }

    /// Tells senders that a decode group will never fetch a transfer.
    pub(crate) fn decline(
        &mut self,
        id: &TransferId,
        consumer: u32,
        addresses: Vec<Address>,
    ) -> Result<()> {
        self.check_running()?;
        let cause = Error::new(ErrorKind::Declined, "decode declined the transfer");
        for peer in self.peers_at(addresses)? {
            self.send_decline(
                peer,
                Message::Decline { id: id.clone(), consumer, cause: cause.clone() },
            );
            self.tend_peer(peer);
        }
        Ok(())
    }

    pub(super) fn send_decline(&mut self, peer: PeerId, decline: Message) {
        match self.peers.get(&peer).and_then(Peer::connection) {
            Some(connection) => self.say(connection, decline),
            None => self.decline_later(peer, decline, None),
        }
    }

    pub(super) fn address_of(&self, peer: PeerId) -> String {
        self.peers.get(&peer).map(|peer| peer.address.to_string()).unwrap_or_default()
    }

    /// Keeps a decline while the peer is dialled. If it never gets out, the sender's own clock ends
    /// the send.
    pub(super) fn decline_later(&mut self, id: PeerId, message: Message, incarnation: Option<u64>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        if peer.declines.len() == limits::PENDING_DECLINES {
            peer.declines.pop_front();
        }
        peer.declines.push_back(PendingDecline {
            message,
            expires: self.now + self.settings.peer_timeout,
            incarnation,
        });
    }

    pub(crate) fn has_pending_declines(&self) -> bool {
        self.peers.values().any(|peer| !peer.declines.is_empty())
    }

    /// An error is a breach of the protocol that ends the connection.
    pub(super) fn hear_sender(&mut self, id: PeerId, message: Message) -> Result<()> {
        let Some(peer) = self.peers.get_mut(&id) else { return Ok(()) };
        match message {
            Message::Ping => {}
            Message::Cache { pool, affinity, layout } => {
                if peer.caches.len() >= 2 * limits::CACHES {
                    return Err(Error::protocol(
                        "it announced more caches than an engine can have",
                    ));
                }
                let cache = Geometry::decode(&layout).map(|geometry| PeerCache {
                    pool,
                    affinity,
                    geometry: geometry.into(),
                });
                peer.caches.insert(pool, cache);
            }
            Message::Forget { pool } => drop(peer.caches.remove(&pool)),
            Message::Attach { session, pool, stall_timeout } => {
                let cache = peer
                    .caches
                    .get(&pool)
                    .ok_or_else(|| Error::protocol("it named an unknown cache"))?
                    .clone();
                self.update_source(session, id, |source, _| source.attach(cache?, stall_timeout));
            }
            Message::Offer { session, piece } => {
                self.update_source(session, id, |source, _| source.offer(piece))
            }
            Message::Seal { session, side_data } => {
                self.update_source(session, id, |source, now| source.seal(side_data, now));
            }
            Message::Commit { session } => {
                // A commit is final, so nothing that befalls this peer concerns the session now.
                peer.sessions.remove(&session);
                self.update_source(session, id, |source, _| source.commit())
            }
            Message::Fail { sessions, cause } => {
                for session in sessions {
                    self.update_source(session, id, |source, _| source.fail(&cause));
                }
            }
            _ => return Err(Error::protocol("it sent a message that only a receiver may send")),
        }
        Ok(())
    }
}
