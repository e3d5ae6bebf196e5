//! The machine's state, for people.

use kvferry_transport::PoolId;

use super::Machine;
use super::connections::Side;
use super::lanes::SlotState;
use super::recv::Recv;
use super::source::Stage;
use crate::session::cell::{Cell, State};
use crate::snapshot::{PeerSnapshot, SessionSnapshot, Snapshot};
use crate::status::Direction;

impl Machine {
    pub(crate) fn snapshot(&self) -> Snapshot {
        let entry = |cell: &Cell, since, waiting_for| SessionSnapshot {
            id: cell.id.clone(),
            direction: cell.direction,
            phase: cell.read(State::status).phase,
            age: self.now - since,
            waiting_for,
        };
        let sends =
            self.sends.values().map(|send| entry(&send.cell, send.started, send.waits_for()));
        let recvs = self
            .recvs
            .values()
            .map(|recv| entry(&recv.cell, recv.started, self.recv_waits_for(recv)));
        let quarantined = self.quarantine.values().map(|held| {
            entry(
                &held.cell,
                held.since,
                format!("{} read(s) to stop, in quarantine", held.flights.len()),
            )
        });
        Snapshot {
            sessions: sends.chain(recvs).chain(quarantined).collect(),
            peers: self.peer_snapshots(),
            waiting_requests: self.waiting_count,
            requested_ids: self.waiting.keys().cloned().collect(),
            quarantined_blocks: self.quarantine.values().map(|held| held.blocks).sum(),
            leaked_blocks: self.leaked_blocks.values().sum(),
            last_refusal: self.last_refusal.clone(),
        }
    }

    fn recv_waits_for(&self, recv: &Recv) -> String {
        let Some(source) =
            recv.sources.iter().min_by_key(|source| (source.stage, !source.is_reading()))
        else {
            return String::new();
        };
        let peer = self.address_of(source.peer);
        match (source.stage, &recv.destination) {
            (Stage::Unasked, _) => format!("a connection to {peer}"),
            (Stage::Asked, _) => format!("{peer} to start the send"),
            (Stage::Attached, None) => "`supply`".into(),
            (Stage::Attached, Some(destination)) if destination.gate.is_some() => {
                "its gate to open".into()
            }
            _ if source.in_flight > 0 => format!("data from {peer}"),
            _ if source.is_reading() || !source.offers.is_empty() => {
                format!("a free lane to {peer}")
            }
            (Stage::Attached, _) => format!("{peer} to hand over more"),
            _ => format!("{peer} to commit"),
        }
    }

    fn peer_snapshots(&self) -> Vec<PeerSnapshot> {
        let senders = self.peers.values().map(|peer| {
            let routes = || peer.routes.values().filter_map(|route| self.routes.get(route));
            let choice = routes().find_map(|route| route.choice.as_ref()?.as_ref().ok());
            PeerSnapshot {
                address: peer.address.to_string(),
                direction: Direction::Recv,
                connected: peer.connection().is_some(),
                link: choice.map(|choice| choice.link),
                link_reason: choice.map(|choice| choice.reason.clone()),
                lanes: routes()
                    .flat_map(|route| &route.slots)
                    .filter(|slot| matches!(slot.state, SlotState::Up(_)))
                    .count(),
                last_error: peer
                    .last_error
                    .clone()
                    .or_else(|| routes().find_map(|route| route.last_error.clone())),
            }
        });
        let receivers = self.connections.values().filter_map(|connection| match &connection.side {
            Side::Outbound(_) => None,
            Side::Inbound(inbound) => Some(PeerSnapshot {
                address: connection.name.clone(),
                direction: Direction::Send,
                connected: true,
                link: None,
                link_reason: None,
                lanes: inbound.lanes.len(),
                last_error: None,
            }),
        });
        senders.chain(receivers).collect()
    }

    /// Says what keeps a closed cache's memory from being freed.
    pub(crate) fn holders_of(&self, pool: PoolId) -> String {
        let held = self.quarantine.values().filter(|held| held.pool == pool);
        let ids: Vec<_> = held.map(|held| held.cell.id.to_string()).collect();
        match (self.leaked_blocks.get(&pool), ids.len()) {
            (Some(blocks), _) => format!("{blocks} blocks were leaked, so it never will be"),
            (None, 0) => "it is still being sent from or deregistered".into(),
            (None, count) => format!(
                "{count} transfer(s) are in quarantine: {}",
                ids[..count.min(16)].join(", ")
            ),
        }
    }

    pub(crate) fn has_quarantine(&self) -> bool {
        !self.quarantine.is_empty()
    }
}
