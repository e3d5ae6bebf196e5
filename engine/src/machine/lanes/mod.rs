//! Routes and their lanes: opening, probing, watching for silence, and reopening with back-off.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvferry_transport::{Affinity, ChunkId, LaneId, LinkKind};

use super::peers::{Contact, back_off};
use super::timers::{Earliest, Timer};
use super::{Command, ConnectionId, LaneRequest, Machine, Order, PeerId, RouteId, RouteRequest};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::telemetry::Report;
use crate::wire::message::SessionNo;

pub(super) struct Route {
    pub(super) peer: PeerId,
    /// `None` until the transport has chosen.
    pub(super) choice: Option<Result<kvferry_transport::Route>>,
    pub(super) slots: Vec<Slot>,
    pub(super) window_bytes: usize,
    /// The sources with chunks to read, each with its index in its session, served in turn.
    pub(super) queue: BTreeMap<SessionNo, usize>,
    pub(super) last_served: SessionNo,
    pub(super) progress_at: Instant,
    pub(super) last_error: Option<Error>,
    /// The longest recent wait of a busy lane for a completion.
    pub(super) longest_gap: Duration,
}

/// A place for one lane, which a fresh lane takes when it closes.
pub(super) struct Slot {
    rail: usize,
    pub(super) worker: usize,
    pub(super) state: SlotState,
    pub(super) bytes_in_flight: usize,
    /// When it opened, went from idle to busy, or last completed a chunk.
    pub(super) active_at: Instant,
    /// Lanes lost in a row, without a chunk completing in between.
    pub(super) failures: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotState {
    Down { retry_at: Instant },
    Opening(LaneId),
    Probing(LaneId),
    Up(LaneId),
}

#[derive(Clone, Copy)]
pub(super) struct LaneUse {
    worker: usize,
    purpose: Purpose,
}

#[derive(Clone, Copy)]
enum Purpose {
    Read { route: RouteId, slot: usize },
    Serve(ConnectionId),
}

impl Route {
    fn is_busy(&self) -> bool {
        !self.queue.is_empty() || self.slots.iter().any(|slot| slot.bytes_in_flight > 0)
    }

    /// A rail opens one lane first, and more as those come up. Set-up is costly, so starting all
    /// lanes of many peers at once would make each of them late.
    fn may_open(&self, rail: usize) -> bool {
        let credit = |slot: &Slot| match slot.state {
            SlotState::Up(_) => 1,
            SlotState::Opening(_) | SlotState::Probing(_) => -1,
            SlotState::Down { .. } => 0,
        };
        self.slots.iter().filter(|slot| slot.rail == rail).map(credit).sum::<i32>() >= 0
    }

    /// How long a lane may be silent. It grows with each loss and with the gaps that were seen, so
    /// that a link that is merely slow gets through.
    fn patience(&self, slot: &Slot, timeout: Duration) -> Duration {
        (timeout * (1 << slot.failures.min(3))).max(self.longest_gap * 4).min(timeout * 8)
    }
}

impl Machine {
    /// The route between two pools, which is made on first use.
    pub(super) fn route_for(
        &mut self,
        peer_id: PeerId,
        source: Affinity,
        destination: Affinity,
    ) -> Option<RouteId> {
        let id = RouteId(self.next_serial());
        let peer = self.peers.get_mut(&peer_id)?;
        let Contact::Up(_, welcome) = &peer.contact else { return None };
        if let Some(&known) = peer.routes.get(&(source, destination)) {
            return Some(known);
        }
        if peer.routes.len() >= limits::ROUTES_PER_PEER {
            // Any route reaches any pool; an affinity only makes it better.
            return peer.routes.values().next().copied();
        }
        peer.routes.insert((source, destination), id);
        let request = RouteRequest { route: id, card: welcome.card.clone(), source, destination };
        self.command(Command::ChooseRoute(request));
        let route = Route {
            peer: peer_id,
            choice: None,
            slots: Vec::new(),
            window_bytes: 0,
            queue: BTreeMap::new(),
            last_served: 0,
            progress_at: self.now,
            last_error: None,
            longest_gap: Duration::ZERO,
        };
        self.routes.insert(id, route);
        Some(id)
    }

    /// The route's link and chunk size, once they are known.
    pub(super) fn route_choice(&self, id: RouteId) -> Result<Option<(LinkKind, usize)>> {
        match self.routes.get(&id).and_then(|route| Some((route.peer, route.choice.as_ref()?))) {
            None => Ok(None),
            Some((_, Ok(choice))) => Ok(Some((choice.link, choice.chunk_bytes))),
            Some((peer, Err(cause))) => Err(Error::new(
                cause.kind(),
                format!("cannot read from {}: {cause}", self.address_of(peer)),
            )),
        }
    }

    pub(crate) fn route_chosen(&mut self, id: RouteId, choice: Result<kvferry_transport::Route>) {
        let Some(route) = self.routes.get_mut(&id) else { return };
        let (peer, workers, failed) = (route.peer, self.settings.workers, choice.is_err());
        if let Ok(choice) = &choice {
            let rails = choice.rails.len();
            let per_rail = choice.lanes_per_rail.max(1).next_multiple_of(workers);
            let lanes = rails * self.settings.lanes.unwrap_or(per_rail);
            // Each rail gets every worker, and each peer starts at another, to spread small transfers.
            let slot = |index: usize| Slot {
                rail: index % rails,
                worker: (index / rails + index % rails + self.peers.range(..peer).count())
                    % workers,
                state: SlotState::Down { retry_at: self.now },
                bytes_in_flight: 0,
                active_at: self.now,
                failures: 0,
            };
            route.slots = (0..lanes.min(limits::LANES_PER_ROUTE)).map(slot).collect();
            route.window_bytes = self.settings.window_bytes.unwrap_or(choice.window_bytes);
            self.actions.push(super::Action::Report(Report::RouteChosen {
                peer: self
                    .peers
                    .get(&peer)
                    .map(|peer| peer.address.to_string())
                    .unwrap_or_default(),
                link: choice.link,
                reason: choice.reason.clone(),
            }));
        }
        route.choice = Some(choice);
        self.tend_route(id);
        self.sessions_of(peer).into_iter().for_each(|session| self.reconsider(session));
        if failed {
            // Its sessions have ended. The cause may pass, so the next one asks again.
            self.close_route(id);
        }
    }

    fn sessions_of(&self, peer: PeerId) -> Vec<SessionNo> {
        self.peers
            .get(&peer)
            .map(|peer| peer.sessions.iter().copied().collect())
            .unwrap_or_default()
    }

    pub(super) fn close_route(&mut self, id: RouteId) {
        let Some(route) = self.routes.remove(&id) else { return };
        self.timers.cancel(Timer::Route(id));
        self.peers.entry(route.peer).and_modify(|peer| peer.routes.retain(|_, known| *known != id));
        for slot in route.slots {
            if let SlotState::Opening(lane) | SlotState::Probing(lane) | SlotState::Up(lane) =
                slot.state
            {
                self.retire_lane(lane);
            }
        }
    }

    fn open_lane(&mut self, id: RouteId, index: usize) {
        let lane = LaneId(self.next_serial());
        let Some(Route { peer, choice: Some(Ok(choice)), slots, .. }) = self.routes.get_mut(&id)
        else {
            return;
        };
        let Some(Contact::Up(connection, welcome)) = self.peers.get(peer).map(|peer| &peer.contact)
        else {
            return;
        };
        let slot = &mut slots[index];
        (slot.state, slot.active_at) = (SlotState::Opening(lane), self.now);
        let (worker, rail) = (slot.worker, choice.rails[slot.rail].clone());
        let request =
            LaneRequest { lane, worker, connection: *connection, owner: welcome.owner, rail };
        self.lanes
            .insert(lane, LaneUse { worker, purpose: Purpose::Read { route: id, slot: index } });
        self.timers.arm(Timer::Route(id), self.now + self.settings.peer_timeout);
        self.command(Command::OpenLane(request));
    }

    /// Whether the receiver on this connection may open another lane.
    pub(crate) fn check_lane(&mut self, connection: ConnectionId) -> Result<()> {
        match self.inbound(connection).map(|inbound| inbound.lanes.len()) {
            None => {
                Err(Error::new(ErrorKind::Unreachable, "the lane's control connection is gone"))
            }
            Some(limits::LANES_PER_PEER..) => {
                let message =
                    format!("a peer has at most {} lanes; lower `lanes`", limits::LANES_PER_PEER);
                Err(Error::new(ErrorKind::Exhausted, message))
            }
            Some(_) => Ok(()),
        }
    }

    /// Takes a lane that a receiver has opened. Returns its id and its worker.
    pub(crate) fn accept_lane(&mut self, connection: ConnectionId) -> Result<(LaneId, usize)> {
        self.check_lane(connection)?;
        let (lane, workers) = (LaneId(self.next_serial()), self.settings.workers);
        let siblings =
            self.inbound(connection).map(|inbound| inbound.lanes.clone()).unwrap_or_default();
        let load = |worker: &usize| {
            siblings
                .iter()
                .filter(|lane| self.lanes.get(lane).is_some_and(|used| used.worker == *worker))
                .count()
        };
        let first = self.connections.range(..connection).count();
        let worker =
            (first..first + workers).map(|worker| worker % workers).min_by_key(load).unwrap_or(0);
        self.inbound(connection).map(|inbound| inbound.lanes.insert(lane));
        self.lanes.insert(lane, LaneUse { worker, purpose: Purpose::Serve(connection) });
        Ok((lane, worker))
    }

    /// A worker has the lane now, so orders for it take effect.
    pub(crate) fn lane_attached(&mut self, lane: LaneId, worker: usize) {
        match self.lanes.get(&lane).map(|used| used.purpose) {
            None => self.order(worker, Order::Fence(lane)),
            Some(Purpose::Serve(_)) => {}
            Some(Purpose::Read { route: id, slot }) => {
                let Some(route) = self.routes.get_mut(&id) else { return };
                let slot = &mut route.slots[slot];
                (slot.state, slot.active_at) = (SlotState::Probing(lane), self.now);
                self.routes_to_pump.insert(id);
                if let Some(Contact::Up(_, welcome)) =
                    self.peers.get(&route.peer).map(|peer| &peer.contact)
                {
                    // Lanes and chunks draw their ids from one counter, so a probe can share its lane's.
                    self.order(
                        worker,
                        Order::Probe { lane, chunk: ChunkId(lane.0), source: welcome.probe_pool },
                    );
                }
            }
        }
    }

    pub(super) fn probe_ended(&mut self, chunk: ChunkId, result: Result<()>) {
        let lane = LaneId(chunk.0);
        let Some(Purpose::Read { route, slot }) = self.lanes.get(&lane).map(|used| used.purpose)
        else {
            return;
        };
        if let Err(cause) = result {
            return self.fence_lane(lane, &cause);
        }
        if let Some(opened) = self.routes.get_mut(&route) {
            opened.slots[slot].state = SlotState::Up(lane);
            self.routes_to_pump.insert(route);
        }
    }

    /// Closes a lane that nothing is to replace.
    pub(super) fn retire_lane(&mut self, lane: LaneId) {
        if let Some(used) = self.lanes.remove(&lane) {
            self.order(used.worker, Order::Fence(lane));
        }
    }

    /// Closes a lane to make its chunks complete. Those of live sessions are then read again.
    pub(super) fn fence_lane(&mut self, lane: LaneId, cause: &Error) {
        if let Some(used) = self.lanes.get(&lane) {
            self.order(used.worker, Order::Fence(lane));
            self.report(Report::Fenced(cause.clone()));
            self.lane_closed(lane, cause);
        }
    }

    /// The lane has broken, or could not be opened.
    pub(crate) fn lane_closed(&mut self, lane: LaneId, cause: &Error) {
        let (id, index) = match self.lanes.remove(&lane).map(|used| used.purpose) {
            None => return,
            Some(Purpose::Serve(connection)) => {
                self.inbound(connection).map(|inbound| inbound.lanes.remove(&lane));
                return;
            }
            Some(Purpose::Read { route, slot }) => (route, slot),
        };
        let Some(route) = self.routes.get_mut(&id) else { return };
        let slot = &mut route.slots[index];
        let never_opened = slot.state != SlotState::Up(lane);
        let pause = if slot.failures == 0 {
            Duration::ZERO
        } else {
            back_off(slot.failures, Duration::from_secs(1))
        };
        (slot.state, slot.bytes_in_flight) = (SlotState::Down { retry_at: self.now + pause }, 0);
        slot.failures = slot.failures.saturating_add(1);
        route.last_error = Some(cause.clone());
        self.routes_to_pump.insert(id);
        // A network fault may heal before the stall clock runs out. A refusal won't, so say it now.
        let is_refusal = !matches!(
            cause.kind(),
            ErrorKind::Unreachable | ErrorKind::Stalled | ErrorKind::Device | ErrorKind::Aborted
        );
        if never_opened
            && is_refusal
            && route.slots.iter().all(|slot| matches!(slot.state, SlotState::Down { .. }))
        {
            let (peer, waiting) = (route.peer, route.queue.keys().copied().collect::<Vec<_>>());
            let cause = Error::new(
                cause.kind(),
                format!("cannot open a lane to {}: {cause}", self.address_of(peer)),
            );
            waiting.into_iter().for_each(|session| self.abort(session, cause.clone()));
        }
    }

    /// Reopens lanes while there is work, and fences those that have gone silent.
    pub(super) fn tend_route(&mut self, id: RouteId) {
        let mut next = Earliest(None);
        for index in 0..self.routes.get(&id).map_or(0, |route| route.slots.len()) {
            let Some(route) = self.routes.get(&id) else { return };
            let slot = &route.slots[index];
            let patience = route.patience(slot, self.settings.lane_timeout);
            let (due, lane) = match slot.state {
                SlotState::Down { retry_at }
                    if (slot.failures == 0 || route.is_busy()) && route.may_open(slot.rail) =>
                {
                    (retry_at, None)
                }
                // Much of this time may pass in our own queue for set-up, so it is not the lane's fault.
                SlotState::Opening(lane) => {
                    (slot.active_at + self.settings.peer_timeout, Some(lane))
                }
                SlotState::Probing(lane) => (slot.active_at + patience, Some(lane)),
                SlotState::Up(lane) if slot.bytes_in_flight > 0 => {
                    (slot.active_at + patience, Some(lane))
                }
                _ => continue,
            };
            match lane {
                _ if due > self.now => next.add(due, ()),
                None => self.open_lane(id, index),
                Some(lane) => {
                    let fault = match slot.state {
                        SlotState::Opening(_) => "was not set up within",
                        _ => "was silent for",
                    };
                    let message = format!(
                        "a lane to {} {fault} {:?}",
                        self.address_of(route.peer),
                        due - slot.active_at
                    );
                    self.fence_lane(lane, &Error::new(ErrorKind::Stalled, message));
                }
            }
        }
        self.timers.arm(Timer::Route(id), next.0.map(|(at, ())| at));
    }
}

#[cfg(test)]
mod tests;
