//! Established control connections: their liveness, and where their messages go.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kvferry_transport::{LaneId, PoolId};

use super::timers::Timer;
use super::{Command, ConnectionId, Machine, PeerId};
use crate::error::{Error, ErrorKind, Result};
use crate::id::TransferId;
use crate::limits;
use crate::telemetry::Report;
use crate::wire::message::{Message, SessionNo};

pub(super) struct Connection {
    /// The peer's address, for messages.
    pub(super) name: String,
    pub(super) side: Side,
    last_heard: Instant,
    ping_interval: Duration,
}

pub(super) enum Side {
    /// We called, in order to receive.
    Outbound(PeerId),
    /// A receiver called us.
    Inbound(Inbound),
}

#[derive(Default)]
pub(super) struct Inbound {
    /// The receiver's sessions that wait for a send or are attached to one.
    pub(super) readers: BTreeMap<SessionNo, TransferId>,
    /// The caches that it has been told about.
    pub(super) caches: BTreeSet<PoolId>,
    pub(super) lanes: BTreeSet<LaneId>,
}

impl Machine {
    /// Takes an authenticated receiver.
    pub(crate) fn accept(&mut self, name: String, peer_timeout: Duration) -> Result<ConnectionId> {
        self.check_running()?;
        if self.inbound_count >= limits::PEERS {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("the engine serves {} peers already", limits::PEERS),
            ));
        }
        self.inbound_count += 1;
        let id = ConnectionId(self.next_serial());
        self.establish(id, name, Side::Inbound(Inbound::default()), peer_timeout);
        Ok(id)
    }

    /// Notes that a caller was turned away, for the operator.
    pub(crate) fn refused(&mut self, name: &str, cause: &Error) {
        let cause = Error::new(cause.kind(), format!("refused {name}: {cause}"));
        self.last_refusal = Some(cause.clone());
        self.report(Report::Refused(cause));
    }

    pub(super) fn establish(
        &mut self,
        id: ConnectionId,
        name: String,
        side: Side,
        peer_timeout: Duration,
    ) {
        let ping_interval = peer_timeout.min(self.settings.peer_timeout) / 4;
        self.report(Report::PeerUp(name.clone()));
        self.connections.insert(id, Connection { name, side, last_heard: self.now, ping_interval });
        self.timers.arm(Timer::Connection(id), self.now + ping_interval);
    }

    /// Bytes have arrived, and with them these messages.
    pub(crate) fn receive(
        &mut self,
        id: ConnectionId,
        messages: impl IntoIterator<Item = Message>,
    ) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.last_heard = self.now;
        let peer = match connection.side {
            Side::Outbound(peer) => Some(peer),
            Side::Inbound(_) => None,
        };
        for message in messages {
            let handled = match peer {
                Some(peer) => self.hear_sender(peer, message),
                None => self.hear_receiver(id, message),
            };
            if let Err(cause) = handled {
                return self.hang_up(id, &cause);
            }
        }
    }

    pub(super) fn tend_connection(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get(&id) else { return };
        let timeout = self.settings.peer_timeout;
        let (given_up, next_ping) =
            (connection.last_heard + timeout, self.now + connection.ping_interval);
        if self.now >= given_up {
            let message = format!(
                "it was silent for {timeout:?}; it is frozen or cut off, or `peer_timeout` is too short"
            );
            return self.hang_up(id, &Error::new(ErrorKind::PeerLost, message));
        }
        self.say(id, Message::Ping);
        self.timers.arm(Timer::Connection(id), given_up.min(next_ping));
    }

    fn hang_up(&mut self, id: ConnectionId, cause: &Error) {
        self.command(Command::HangUp(id));
        self.disconnected(id, cause);
    }

    /// The connection has ended, or could not be made.
    pub(crate) fn disconnected(&mut self, id: ConnectionId, cause: &Error) {
        let Some(Connection { name, side, .. }) = self.connections.remove(&id) else {
            return self.dial_failed(id, cause);
        };
        self.timers.cancel(Timer::Connection(id));
        let kind = if cause.kind() == ErrorKind::Protocol {
            ErrorKind::Protocol
        } else {
            ErrorKind::PeerLost
        };
        let cause = Error::new(kind, format!("lost peer {name}: {cause}"));
        self.report(Report::PeerDown(cause.clone()));
        match side {
            Side::Outbound(peer) => self.lose_sender(peer, &cause),
            Side::Inbound(inbound) => {
                self.inbound_count -= 1;
                for (session, transfer) in inbound.readers {
                    self.reader_failed(id, session, &transfer, &cause);
                }
                inbound.lanes.into_iter().for_each(|lane| self.retire_lane(lane));
            }
        }
    }

    pub(super) fn inbound(&mut self, id: ConnectionId) -> Option<&mut Inbound> {
        match &mut self.connections.get_mut(&id)?.side {
            Side::Inbound(inbound) => Some(inbound),
            Side::Outbound(_) => None,
        }
    }

    /// Tells the receivers that know of a cache to forget it.
    pub(super) fn retract_cache(&mut self, pool: PoolId) {
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            if self.inbound(id).is_some_and(|inbound| inbound.caches.remove(&pool)) {
                self.say(id, Message::Forget { pool });
            }
        }
    }
}
