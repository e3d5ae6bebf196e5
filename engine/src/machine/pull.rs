//! Chunks in flight: dealing them out in turn, replaying the interrupted, quarantining the aborted.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use kvferry_transport::{ChunkId, Completion, LaneId, LinkEvent, PoolId};

use super::lanes::SlotState;
use super::source::Source;
use super::timers::Timer;
use super::{Machine, Order, RouteId};
use crate::error::{Error, ErrorKind};
use crate::plan::Plan;
use crate::session::cell::Cell;
use crate::telemetry::Report;
use crate::wire::message::SessionNo;

/// What a chunk counts for in a window at least, which bounds their number too.
const MIN_CHUNK_CHARGE: usize = 16 << 10;

pub(super) struct Flight {
    session: SessionNo,
    source: usize,
    plan: Arc<Plan>,
    index: u32,
    route: RouteId,
    slot: usize,
    lane: LaneId,
    worker: usize,
    charge: usize,
}

/// The blocks of a failed receive, while chunks may still write to them.
pub(super) struct Quarantine {
    pub(super) cell: Arc<Cell>,
    pub(super) pool: PoolId,
    pub(super) blocks: usize,
    pub(super) since: std::time::Instant,
    pub(super) flights: BTreeSet<ChunkId>,
    leaked: bool,
}

/// How a chunk ended, as far as its session cares.
pub(crate) enum ChunkEnd {
    Done,
    Interrupted,
    Failed(Error),
    Leaked(Error),
}

impl Machine {
    /// Lines a source up on its route, if it has chunks to read.
    pub(super) fn enqueue(&mut self, session: SessionNo, index: usize, source: &Source) {
        let Some(id) = source.route.filter(|_| !source.work.is_empty()) else { return };
        if let Some(route) = self.routes.get_mut(&id) {
            route.queue.insert(session, index);
            self.routes_to_pump.insert(id);
        }
    }

    pub(super) fn dequeue(&mut self, session: SessionNo, source: &Source) {
        if let Some(route) = source.route.and_then(|route| self.routes.get_mut(&route)) {
            route.queue.remove(&session);
        }
    }

    /// Fills the route's windows, one chunk from each session in turn.
    pub(super) fn pump(&mut self, id: RouteId) {
        while self.submit_next(id).is_some() {}
        self.tend_route(id);
    }

    fn submit_next(&mut self, id: RouteId) -> Option<()> {
        let route = self.routes.get_mut(&id)?;
        let later =
            route.queue.range((Bound::Excluded(route.last_served), Bound::Unbounded)).next();
        let (&session, &source_index) = later.or_else(|| route.queue.first_key_value())?;
        let open =
            route.slots.iter_mut().enumerate().filter_map(|(index, slot)| match slot.state {
                SlotState::Up(lane) if slot.bytes_in_flight < route.window_bytes => {
                    Some((index, lane, slot))
                }
                _ => None,
            });
        let (slot_index, lane, slot) = open.min_by_key(|(_, _, slot)| slot.bytes_in_flight)?;

        let recv = self.recvs.get_mut(&session)?;
        let source = &mut recv.sources[source_index];
        let (pool, destination) =
            (source.cache.as_ref()?.pool, recv.destination.as_ref()?.lease.clone());
        let (plan, chunks) = source.work.front_mut()?;
        let (plan, index) = (plan.clone(), chunks.next()?);
        if chunks.start == chunks.end {
            source.work.pop_front();
        }
        if source.work.is_empty() {
            route.queue.remove(&session);
        }
        route.last_served = session;
        if !source.had_turn {
            (source.had_turn, source.progress_at) = (true, self.now);
        }
        source.in_flight += 1;

        let (charge, worker) = (plan.chunk_bytes(index).max(MIN_CHUNK_CHARGE), slot.worker);
        if slot.bytes_in_flight == 0 {
            slot.active_at = self.now;
        }
        slot.bytes_in_flight += charge;
        self.serial += 1;
        let chunk = ChunkId(self.serial);
        recv.flights.insert(chunk);
        let flight = Flight {
            session,
            source: source_index,
            plan: plan.clone(),
            index,
            route: id,
            slot: slot_index,
            lane,
            worker,
            charge,
        };
        self.flights.insert(chunk, flight);
        self.order(worker, Order::Read { lane, chunk, source: pool, destination, plan, index });
        Some(())
    }

    pub(crate) fn link_event(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Completed(chunk, completion) => {
                let end = match completion {
                    Completion::Done => ChunkEnd::Done,
                    Completion::Failed(cause) => ChunkEnd::Failed(cause.into()),
                    Completion::Leaked(cause) => ChunkEnd::Leaked(cause.into()),
                    _ => ChunkEnd::Interrupted,
                };
                self.chunk_ended(chunk, end);
            }
            LinkEvent::Closed(lane, cause) => self.lane_closed(lane, &cause.into()),
            _ => {}
        }
    }

    pub(crate) fn chunk_ended(&mut self, chunk: ChunkId, end: ChunkEnd) {
        let Some(flight) = self.flights.remove(&chunk) else {
            let result = match end {
                ChunkEnd::Done => Ok(()),
                ChunkEnd::Interrupted => {
                    Err(Error::new(ErrorKind::Unreachable, "a new lane did not carry its probe"))
                }
                ChunkEnd::Failed(cause) | ChunkEnd::Leaked(cause) => Err(cause),
            };
            return self.probe_ended(chunk, result);
        };
        self.free_window(&flight, matches!(end, ChunkEnd::Done));
        if let ChunkEnd::Failed(cause) | ChunkEnd::Leaked(cause) = &end {
            self.abort(flight.session, cause.clone());
        }
        let Some(mut recv) = self.recvs.remove(&flight.session) else {
            return self.quarantined_chunk_ended(
                flight.session,
                chunk,
                matches!(end, ChunkEnd::Leaked(_)),
            );
        };
        recv.flights.remove(&chunk);
        let source = &mut recv.sources[flight.source];
        source.in_flight -= 1;
        if matches!(end, ChunkEnd::Done) {
            source.note_progress(self.now);
        } else {
            source.work.push_front((flight.plan, flight.index..flight.index + 1));
            self.enqueue(flight.session, flight.source, source);
        }
        let is_idle = !source.is_reading();
        self.recvs.insert(flight.session, recv);
        if is_idle {
            self.update_recv(flight.session, |_, _| Ok(()));
        }
    }

    fn free_window(&mut self, flight: &Flight, done: bool) {
        let Some(route) = self.routes.get_mut(&flight.route) else { return };
        let slot = &mut route.slots[flight.slot];
        if slot.state == SlotState::Up(flight.lane) {
            slot.bytes_in_flight -= flight.charge;
            if done {
                route.longest_gap = (route.longest_gap * 63 / 64).max(self.now - slot.active_at);
                (slot.active_at, slot.failures) = (self.now, 0);
            }
        }
        if done {
            route.progress_at = self.now;
        }
        self.routes_to_pump.insert(flight.route);
    }

    /// Cancels what an ended receive still has in flight.
    pub(super) fn quarantine(
        &mut self,
        cell: &Arc<Cell>,
        pool: PoolId,
        blocks: usize,
        flights: BTreeSet<ChunkId>,
    ) {
        if flights.is_empty() {
            return;
        }
        // Newest first, so that cancelling one does not make the link start on the next.
        for &chunk in flights.iter().rev() {
            if let Some(&Flight { worker, lane, .. }) = self.flights.get(&chunk) {
                self.order(worker, Order::Cancel(lane, chunk));
            }
        }
        self.timers.arm(Timer::Quarantine(cell.number), self.now + self.settings.grace);
        self.report(Report::Quarantined { blocks });
        let quarantine = Quarantine {
            cell: cell.clone(),
            pool,
            blocks,
            since: self.now,
            flights,
            leaked: false,
        };
        self.quarantine.insert(cell.number, quarantine);
    }

    /// The grace has passed. Time releases nothing; it only forces the completions that do.
    pub(super) fn fence_quarantine(&mut self, session: SessionNo) {
        let Some(quarantine) = self.quarantine.get(&session) else { return };
        let lanes: BTreeSet<_> = quarantine
            .flights
            .iter()
            .filter_map(|chunk| Some(self.flights.get(chunk)?.lane))
            .collect();
        let message =
            format!("reads of the ended transfer {} outlasted the grace", quarantine.cell.id);
        let cause = Error::new(ErrorKind::Aborted, message);
        lanes.into_iter().for_each(|lane| self.fence_lane(lane, &cause));
    }

    fn quarantined_chunk_ended(&mut self, session: SessionNo, chunk: ChunkId, leaked: bool) {
        let Some(quarantine) = self.quarantine.get_mut(&session) else { return };
        quarantine.flights.remove(&chunk);
        quarantine.leaked |= leaked;
        if !quarantine.flights.is_empty() {
            return;
        }
        if let Some(Quarantine { cell, pool, blocks, leaked, .. }) =
            self.quarantine.remove(&session)
        {
            self.timers.cancel(Timer::Quarantine(session));
            if leaked {
                *self.leaked_blocks.entry(pool).or_default() += blocks;
            }
            self.report(Report::QuarantineEnded { span: cell.span.clone(), blocks, leaked });
        }
    }
}
