//! The protocol, as a state machine that does no I/O and reads no clock.
//!
//! Calls, messages, completions and the time go in; [`Action`]s come out. The real driver and the
//! simulator run this same code.

mod action;
mod connections;
mod inspect;
mod lanes;
#[cfg(any(test, feature = "__internals"))]
mod leftovers;
mod peers;
mod pull;
mod readers;
mod records;
mod recv;
mod send;
mod source;
mod timers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kvferry_transport::{ChunkId, LaneId, PoolId};

pub(crate) use self::action::{
    Action, Command, ConnectionId, LaneRequest, Order, RouteId, RouteRequest,
};
use self::connections::Connection;
use self::lanes::{LaneUse, Route};
use self::peers::{Peer, PeerId};
pub(crate) use self::pull::ChunkEnd;
use self::pull::{Flight, Quarantine};
use self::readers::Reader;
use self::records::{Key, Records, Role};
use self::recv::Recv;
pub(crate) use self::recv::{Destination, RecvStart};
use self::send::Send;
pub(crate) use self::send::{HandOver, SendStart};
use self::timers::{Timer, Timers};
use crate::address::Address;
use crate::cache::CacheCard;
use crate::error::{Error, ErrorKind, Result};
use crate::id::TransferId;
use crate::session::cell::{Cell, State};
use crate::settings::Settings;
use crate::status::Outcome;
use crate::telemetry::Report;
use crate::wire::message::{Message, SessionNo};

/// Timers handled in one tick, so that a mass expiry does not hold the lock for long.
const TIMERS_PER_TICK: usize = 256;

/// Tables are ordered maps: they never pause to rehash, and a simulation replays exactly.
pub(crate) struct Machine {
    settings: Settings,
    now: Instant,
    serial: u64,
    actions: Vec<Action>,
    timers: Timers,
    shut_down: Option<Error>,

    live: BTreeMap<Key, SessionNo>,
    sends: BTreeMap<SessionNo, Box<Send>>,
    recvs: BTreeMap<SessionNo, Box<Recv>>,
    records: Records,
    /// Requests for sends that have not started.
    waiting: BTreeMap<TransferId, Vec<Reader>>,
    waiting_count: usize,

    connections: BTreeMap<ConnectionId, Connection>,
    inbound_count: usize,
    peers: BTreeMap<PeerId, Peer>,
    peer_ids: BTreeMap<Address, PeerId>,

    routes: BTreeMap<RouteId, Route>,
    /// Routes that may have both work and room for it.
    routes_to_pump: BTreeSet<RouteId>,
    lanes: BTreeMap<LaneId, LaneUse>,
    flights: BTreeMap<ChunkId, Flight>,
    quarantine: BTreeMap<SessionNo, Quarantine>,
    leaked_blocks: BTreeMap<PoolId, usize>,
    last_refusal: Option<Error>,
}

impl Machine {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            settings,
            now,
            serial: 0,
            actions: Vec::new(),
            timers: Timers::default(),
            shut_down: None,
            live: BTreeMap::new(),
            sends: BTreeMap::new(),
            recvs: BTreeMap::new(),
            records: Records::default(),
            waiting: BTreeMap::new(),
            waiting_count: 0,
            connections: BTreeMap::new(),
            inbound_count: 0,
            peers: BTreeMap::new(),
            peer_ids: BTreeMap::new(),
            routes: BTreeMap::new(),
            routes_to_pump: BTreeSet::new(),
            lanes: BTreeMap::new(),
            flights: BTreeMap::new(),
            quarantine: BTreeMap::new(),
            leaked_blocks: BTreeMap::new(),
            last_refusal: None,
        }
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    /// What follows from the input since the last call.
    pub(crate) fn actions(&mut self) -> impl Iterator<Item = Action> {
        while let Some(route) = self.routes_to_pump.pop_first() {
            self.pump(route);
        }
        self.actions.drain(..)
    }

    pub(crate) fn next_tick(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(crate) fn tick(&mut self) {
        for _ in 0..TIMERS_PER_TICK {
            match self.timers.pop(self.now) {
                Some(Timer::Session(session)) => self.reconsider(session),
                Some(Timer::Quarantine(session)) => self.fence_quarantine(session),
                Some(Timer::Connection(connection)) => self.tend_connection(connection),
                Some(Timer::Peer(peer)) => self.tend_peer(peer),
                Some(Timer::Route(route)) => self.tend_route(route),
                None => break,
            }
        }
    }

    /// Looks at a session's gates and clocks.
    pub(crate) fn reconsider(&mut self, session: SessionNo) {
        self.update_send(session, |_, _| Ok(()));
        self.update_recv(session, |_, _| Ok(()));
    }

    pub(crate) fn set_deadline(&mut self, session: SessionNo, deadline: Option<Instant>) {
        if let Some(send) = self.sends.get_mut(&session) {
            send.deadline = deadline;
        } else if let Some(recv) = self.recvs.get_mut(&session) {
            recv.deadline = deadline;
        }
        self.reconsider(session);
    }

    /// Ends a session, whatever its state. Does nothing if it has ended.
    pub(crate) fn abort(&mut self, session: SessionNo, cause: Error) {
        self.update_send(session, |_, _| Err(cause.clone()));
        self.update_recv(session, |_, _| Err(cause));
    }

    /// Aborts every session with this id, present and future. Returns the cells of the present ones.
    pub(crate) fn abort_id(&mut self, id: &TransferId) -> Vec<Arc<Cell>> {
        let roles = (id.clone(), Role::Send)
            ..=(id.clone(), Role::Recv { consumer: u32::MAX, rank: u32::MAX });
        let cells: Vec<_> = self
            .live
            .range(roles)
            .filter_map(|(_, &session)| self.cell(session).cloned())
            .collect();
        for cell in &cells {
            cell.verdict.abort();
            self.abort(cell.number, Error::aborted());
        }
        self.records.note_abort(self.now, id.clone());
        self.refuse_waiting(id, None, &Error::aborted());
        cells
    }

    /// Fails the sessions of a cache that is closing.
    pub(crate) fn close_cache(&mut self, pool: PoolId) {
        let sends = self.sends.iter().map(|(&session, send)| (session, send.cache.pool));
        let recvs = self.recvs.iter().map(|(&session, recv)| (session, recv.cache.pool));
        let sessions: Vec<_> = sends.chain(recvs).filter(|&(_, used)| used == pool).collect();
        for (session, _) in sessions {
            self.abort(session, Error::cache_closed());
        }
        self.retract_cache(pool);
    }

    /// Fails every session and waiting request, and refuses new ones.
    pub(crate) fn shut_down(&mut self, cause: &Error) {
        self.shut_down.get_or_insert_with(|| cause.clone());
        for session in self.live.values().copied().collect::<Vec<_>>() {
            self.abort(session, cause.clone());
        }
        for id in self.waiting.keys().cloned().collect::<Vec<_>>() {
            self.refuse_waiting(&id, None, cause);
        }
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        self.shut_down.clone().map_or(Ok(()), Err)
    }

    fn cell(&self, session: SessionNo) -> Option<&Arc<Cell>> {
        self.sends
            .get(&session)
            .map(|send| &send.cell)
            .or_else(|| self.recvs.get(&session).map(|recv| &recv.cell))
    }

    /// Enters a new session into the table of live ids.
    fn admit(&mut self, cell: &Cell, role: Role, cache: &CacheCard) -> Result<()> {
        self.check_running()?;
        if cache.is_closed() {
            return Err(Error::cache_closed());
        }
        let key = (cell.id.clone(), role);
        let is_live = self.live.contains_key(&key);
        if is_live || self.records.ending(self.now, &key).is_some() {
            let state = if is_live { "is still running" } else { "has already ended" };
            let message =
                format!("transfer {} {state}; use a new id, or raise its attempt number", cell.id);
            return Err(Error::new(ErrorKind::DuplicateId, message));
        }
        if self.live.len() >= self.settings.max_sessions {
            let message =
                format!("{} sessions are live; end some, or raise `max_sessions`", self.live.len());
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        self.live.insert(key, cell.number);
        self.report(Report::Started(cell.direction, cell.span.clone()));
        Ok(())
    }

    /// Publishes an outcome. The notices to the session's peers must be queued by now.
    fn conclude(&mut self, cell: &Arc<Cell>, role: Role, started: Instant, outcome: Outcome) {
        let key = (cell.id.clone(), role);
        self.live.remove(&key);
        self.timers.cancel(Timer::Session(cell.number));
        self.records.note_end(self.now, key, outcome.as_ref().err());
        self.actions.push(Action::Wake(cell.decide(outcome.clone())));
        let (direction, span, age) = (cell.direction, cell.span.clone(), self.now - started);
        self.report(Report::Ended { direction, span, age, outcome });
    }

    fn check_deadline(&self, deadline: Option<Instant>) -> Result<()> {
        if deadline.is_some_and(|deadline| deadline <= self.now) {
            Err(deadline_exceeded())
        } else {
            Ok(())
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn command(&mut self, command: Command) {
        self.actions.push(Action::Command(command));
    }

    fn say(&mut self, connection: ConnectionId, message: Message) {
        self.command(Command::Send(connection, message));
    }

    fn order(&mut self, worker: usize, order: Order) {
        self.command(Command::Link { worker, order });
    }

    fn report(&mut self, report: Report) {
        self.actions.push(Action::Report(report));
    }
}

/// The error for feeding a session that has ended.
fn already_ended(cell: &Cell) -> Error {
    let failure = cell.read(State::outcome).and_then(Outcome::err);
    failure.unwrap_or_else(|| Error::invalid(format!("transfer {} has already succeeded", cell.id)))
}

fn deadline_exceeded() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "the transfer's deadline passed")
}
