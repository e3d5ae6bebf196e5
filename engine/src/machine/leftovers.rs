//! What a machine with nothing to do still holds, for the simulator.

use super::Machine;
use super::connections::Side;

impl Machine {
    /// The names of the tables that are not empty. Those of peers count once all have hung up.
    pub(crate) fn leftovers(&self, with_peers: bool) -> Vec<&'static str> {
        let has_readers = self.connections.values().any(
            |connection| matches!(&connection.side, Side::Inbound(it) if !it.readers.is_empty()),
        );
        let mut slots = self.routes.values().flat_map(|route| &route.slots);
        let of_sessions = [
            ("live ids", !self.live.is_empty()),
            ("sends", !self.sends.is_empty()),
            ("receives", !self.recvs.is_empty()),
            ("waiting requests", !self.waiting.is_empty() || self.waiting_count > 0),
            ("readers", has_readers),
            ("sessions of peers", self.peers.values().any(|peer| !peer.sessions.is_empty())),
            ("queued sources", self.routes.values().any(|route| !route.queue.is_empty())),
            ("bytes in flight", slots.any(|slot| slot.bytes_in_flight > 0)),
            ("flights", !self.flights.is_empty()),
            ("quarantines", !self.quarantine.is_empty()),
        ];
        let of_peers = [
            ("connections", !self.connections.is_empty() || self.inbound_count > 0),
            ("peers", !self.peers.is_empty() || !self.peer_ids.is_empty()),
            ("routes", !self.routes.is_empty()),
            ("lanes", !self.lanes.is_empty()),
            ("timers", self.timers.next().is_some()),
        ];
        let tables = of_sessions.into_iter().chain(of_peers.into_iter().filter(|_| with_peers));
        tables.filter(|(_, is_used)| *is_used).map(|(name, _)| name).collect()
    }
}
