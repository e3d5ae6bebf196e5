//! The life of a receive: requests, planning, `Done`, and clocks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use kvferry_transport::{ChunkId, Lease, LinkKind};

use super::peers::{Contact, Peer};
use super::records::Role;
use super::source::{Source, Stage};
use super::timers::{Earliest, Timer};
use super::{Machine, PeerId, already_ended};
use crate::address::Address;
use crate::cache::CacheCard;
use crate::error::{Error, ErrorKind, Result};
use crate::gate::Latch;
use crate::layout::Extent;
use crate::plan;
use crate::session::cell::Cell;
use crate::status::{Outcome, Phase, Receipt};
use crate::wire::message::{Message, Seat, SessionNo, Want};

pub(crate) struct RecvStart {
    pub(crate) cell: Arc<Cell>,
    pub(crate) cache: Arc<CacheCard>,
    pub(crate) peers: Vec<Address>,
    pub(crate) seat: Seat,
    pub(crate) deadline: Option<Instant>,
    pub(crate) destination: Option<Destination>,
}

/// The blocks to fill.
pub(crate) struct Destination {
    pub(crate) extents: Vec<Extent>,
    pub(crate) lease: Lease,
    /// By which the session's cell knows this lease.
    pub(crate) serial: u64,
    /// `None` once it is open.
    pub(crate) gate: Option<Arc<Latch>>,
}

pub(super) struct Recv {
    pub(super) cell: Arc<Cell>,
    pub(super) cache: Arc<CacheCard>,
    pub(super) started: Instant,
    pub(super) deadline: Option<Instant>,
    seat: Seat,
    pub(super) destination: Option<Destination>,
    /// Whether the senders have heard what we need.
    ready: bool,
    pub(super) sources: Vec<Source>,
    pub(super) flights: BTreeSet<ChunkId>,
    link: Option<LinkKind>,
}

#[derive(Clone, Copy)]
enum Clock {
    Connect,
    Rendezvous,
    Read,
    Commit,
}

impl Recv {
    fn accept_blocks(&mut self, destination: Destination) {
        self.cell.lease_accepted(destination.serial);
        self.cell.note_blocks(destination.extents.iter().cloned());
        self.destination = Some(destination);
    }

    fn wants(&self) -> Vec<Want> {
        let extents = self.destination.iter().flat_map(|destination| &destination.extents);
        let wanted = extents.filter(|extent| !extent.tokens.is_empty());
        wanted.map(|extent| Want { group: extent.group, tokens: extent.tokens.clone() }).collect()
    }

    fn role(&self) -> Role {
        Role::Recv { consumer: self.seat.consumer, rank: self.seat.rank }
    }

    fn phase(&self) -> Phase {
        match self.sources.iter().map(|source| source.stage).min() {
            None | Some(Stage::Unasked | Stage::Asked) => Phase::Rendezvous,
            Some(Stage::Attached | Stage::Planned) if self.link.is_none() => Phase::Preparing,
            Some(Stage::Attached | Stage::Planned) => Phase::Transferring,
            Some(_) => Phase::Committing,
        }
    }
}

impl Machine {
    pub(crate) fn start_recv(&mut self, start: RecvStart) -> Result<()> {
        let RecvStart { cell, cache, peers, seat, deadline, destination } = start;
        let peers = self.peers_at(peers)?;
        let mut recv = Box::new(Recv {
            cell,
            cache,
            started: self.now,
            deadline,
            seat,
            destination: None,
            ready: false,
            sources: peers.iter().map(|&peer| Source::new(peer, self.now)).collect(),
            flights: BTreeSet::new(),
            link: None,
        });
        let admitted = self.admit(&recv.cell, recv.role(), &recv.cache);
        if admitted.is_ok() {
            let session = recv.cell.number;
            destination.into_iter().for_each(|destination| recv.accept_blocks(destination));
            for peer in &peers {
                self.peers.get_mut(peer).map(|peer| peer.sessions.insert(session));
            }
            self.recvs.insert(session, recv);
            self.update_recv(session, |machine, recv| {
                machine.records.early_abort(machine.now, &recv.cell.id).map_or(Ok(()), Err)
            });
        }
        peers.into_iter().for_each(|peer| self.tend_peer(peer));
        admitted
    }

    pub(crate) fn supply(&mut self, cell: &Cell, destination: Destination) -> Result<()> {
        let recv = self.recvs.get_mut(&cell.number).ok_or_else(|| already_ended(cell))?;
        if recv.destination.is_some() {
            return Err(Error::invalid("the receive already has its blocks"));
        }
        recv.accept_blocks(destination);
        self.reconsider(cell.number);
        Ok(())
    }

    /// Applies `change` to a live receive and takes it as far as it can go. An error ends it.
    pub(super) fn update_recv(
        &mut self,
        session: SessionNo,
        change: impl FnOnce(&mut Self, &mut Recv) -> Result<()>,
    ) {
        let Some(mut recv) = self.recvs.remove(&session) else { return };
        match change(self, &mut recv).and_then(|()| self.advance_recv(&mut recv)).transpose() {
            None => drop(self.recvs.insert(session, recv)),
            Some(outcome) => self.end_recv(*recv, outcome),
        }
    }

    /// Applies a sender's message. One for a session that never asked this peer changes nothing.
    pub(super) fn update_source(
        &mut self,
        session: SessionNo,
        peer: PeerId,
        change: impl FnOnce(&mut Source, Instant) -> Result<()>,
    ) {
        self.update_recv(session, |machine, recv| {
            let source = recv
                .sources
                .iter_mut()
                .find(|source| source.peer == peer && source.stage != Stage::Unasked);
            source.map_or(Ok(()), |source| change(source, machine.now))
        });
    }

    pub(super) fn source_lost(
        &mut self,
        recv: &mut Recv,
        peer: PeerId,
        cause: &Error,
    ) -> Result<()> {
        let Some(source) = recv.sources.iter_mut().find(|source| source.peer == peer) else {
            return Ok(());
        };
        // Our request may have died with the connection, and then the sender knows nothing of us.
        if let (Stage::Asked, Some(Contact::Up(_, welcome))) =
            (source.stage, self.peers.get(&peer).map(|peer| &peer.contact))
        {
            let decline = Message::Decline {
                id: recv.cell.id.clone(),
                consumer: recv.seat.consumer,
                cause: cause.clone(),
            };
            self.decline_later(peer, decline, Some(welcome.owner.incarnation));
        }
        source.fail(cause)
    }

    fn advance_recv(&mut self, recv: &mut Recv) -> Result<Option<Receipt>> {
        self.check_deadline(recv.deadline)?;
        self.ask(recv)?;
        if recv.sources.iter().all(|source| source.stage >= Stage::Attached) {
            self.assign(recv)?;
            (0..recv.sources.len()).try_for_each(|index| self.plan(recv, index))?;
            if recv
                .sources
                .iter()
                .all(|source| source.stage >= Stage::Planned && !source.is_reading())
            {
                for source in
                    recv.sources.iter_mut().filter(|source| source.stage == Stage::Planned)
                {
                    self.say_done(recv.cell.number, source);
                }
            }
        }
        if recv.sources.iter().all(|source| source.stage == Stage::Committed) {
            // If an abort got to the cell first, it is on its way here.
            return Ok(recv.cell.verdict.succeed().then(|| Receipt {
                bytes: recv.sources.iter().map(|source| source.bytes).sum(),
                side_data: recv
                    .sources
                    .iter_mut()
                    .map(|source| source.side_data.take().unwrap_or_default())
                    .collect(),
                link: recv.link,
            }));
        }
        recv.cell.set_phase(recv.phase());
        self.run_recv_clocks(recv).map(|()| None)
    }

    /// Sends the request to each sender that is connected, and what we need once that is known.
    fn ask(&mut self, recv: &mut Recv) -> Result<()> {
        let session = recv.cell.number;
        if let Some(Destination { gate, .. }) = &mut recv.destination
            && gate.as_ref().map_or(Ok(false), |gate| gate.is_open())?
        {
            *gate = None;
        }
        let was_ready = std::mem::replace(
            &mut recv.ready,
            recv.destination.as_ref().is_some_and(|to| to.gate.is_none()),
        );
        for index in 0..recv.sources.len() {
            let Source { peer, stage, .. } = recv.sources[index];
            let (unasked, has_news) = (stage == Stage::Unasked, recv.ready && !was_ready);
            if !unasked && !has_news {
                continue;
            }
            let Some(connection) = self.peers.get(&peer).and_then(Peer::connection) else {
                continue;
            };
            if unasked {
                self.say(
                    connection,
                    Message::Request { session, id: recv.cell.id.clone(), seat: recv.seat },
                );
                recv.sources[index].stage = Stage::Asked;
            }
            if recv.ready && recv.sources[index].intake.as_ref().is_none_or(plan::Intake::is_needed)
            {
                self.say(connection, Message::Ready { session, wants: recv.wants() });
            }
        }
        Ok(())
    }

    /// Compares the layouts, and settles who provides what, before any byte moves.
    fn assign(&mut self, recv: &mut Recv) -> Result<()> {
        if recv.sources.iter().any(|source| source.intake.is_some()) {
            return Ok(());
        }
        let caches = recv.sources.iter().filter_map(|source| source.cache.as_ref());
        let geometries: Vec<_> = caches.map(|cache| cache.geometry.clone()).collect();
        for (source, intake) in
            recv.sources.iter_mut().zip(plan::assign(&recv.cache.geometry, &geometries)?)
        {
            if !intake.is_needed() {
                self.tell(source, Message::Ready { session: recv.cell.number, wants: Vec::new() });
            }
            source.intake = Some(intake);
        }
        Ok(())
    }

    /// Turns one sender's offers into work for its route.
    fn plan(&mut self, recv: &mut Recv, index: usize) -> Result<()> {
        let (session, source) = (recv.cell.number, &mut recv.sources[index]);
        let (Stage::Attached, Some(intake), Some(cache)) =
            (source.stage, &source.intake, &source.cache)
        else {
            return Ok(());
        };
        let wanted = recv
            .destination
            .as_ref()
            .filter(|_| recv.ready)
            .map(|destination| &destination.extents);
        if !intake.is_needed()
            || wanted.is_some_and(|wanted| wanted.iter().all(|extent| extent.tokens.is_empty()))
        {
            source.offers.clear();
            if source.side_data.is_some() {
                self.say_done(session, source);
            }
            return Ok(());
        }
        let Some(wanted) = wanted else { return Ok(()) };
        if source.route.is_none() {
            // Before the first offer, so that the lanes open while prefill is still computing.
            source.route = self.route_for(source.peer, cache.affinity, recv.cache.affinity);
            source.note_progress(self.now);
        }
        let Some((link, chunk_bytes)) =
            source.route.map_or(Ok(None), |route| self.route_choice(route))?
        else {
            return Ok(());
        };
        if !source.is_reading() {
            source.note_progress(self.now);
        }
        let Some(intake) = &mut source.intake else { return Ok(()) };
        for piece in source.offers.drain(..) {
            if let Some(plan) = intake.accept(&piece, wanted, chunk_bytes)? {
                source.bytes += plan.bytes();
                let chunks = 0..plan.chunks();
                source.work.push_back((Arc::new(plan), chunks));
                recv.link.get_or_insert(link);
            }
        }
        if source.side_data.is_some() {
            intake.check_complete(wanted)?;
            source.stage = Stage::Planned;
        }
        self.enqueue(session, index, source);
        Ok(())
    }

    fn say_done(&mut self, session: SessionNo, source: &mut Source) {
        (source.stage, source.progress_at, source.working_due) = (Stage::Done, self.now, None);
        self.tell(source, Message::Done { session, bytes: source.bytes });
    }

    fn tell(&mut self, source: &Source, message: Message) {
        if let Some(connection) = self.peers.get(&source.peer).and_then(Peer::connection) {
            self.say(connection, message);
        }
    }

    fn run_recv_clocks(&mut self, recv: &mut Recv) -> Result<()> {
        let (session, mut next) = (recv.cell.number, Earliest(None));
        next.add(recv.deadline, ());
        for source in &mut recv.sources {
            let clock = self.source_clock(recv.started, source);
            if let Some((_, clock)) = clock.filter(|(at, _)| *at <= self.now) {
                return Err(self.timeout(source, clock));
            }
            if source.working_due.is_some_and(|due| due <= self.now) {
                source.working_due = Some(self.now + source.working_interval);
                self.tell(source, Message::Working { session });
            }
            next.add(clock.map(|(at, _)| at), ());
            next.add(source.working_due, ());
        }
        self.timers.arm(Timer::Session(session), next.0.map(|(at, ())| at));
        Ok(())
    }

    fn source_clock(&self, started: Instant, source: &Source) -> Option<(Instant, Clock)> {
        let route = source.route.and_then(|route| self.routes.get(&route));
        match source.stage {
            Stage::Unasked => Some((started + self.settings.peer_timeout, Clock::Connect)),
            Stage::Asked => Some((started + self.settings.rendezvous_timeout, Clock::Rendezvous)),
            Stage::Attached | Stage::Planned
                if source.is_reading() || route.is_some_and(|route| route.choice.is_none()) =>
            {
                let others = route.filter(|_| !source.had_turn).map(|route| route.progress_at);
                Some((
                    others.unwrap_or(source.progress_at).max(source.progress_at)
                        + self.settings.stall_timeout,
                    Clock::Read,
                ))
            }
            Stage::Done => Some((source.progress_at + self.settings.stall_timeout, Clock::Commit)),
            _ => None,
        }
    }

    fn timeout(&self, source: &Source, clock: Clock) -> Error {
        let peer = self.peers.get(&source.peer);
        let address = self.address_of(source.peer);
        let because =
            |cause: Option<&Error>| cause.map_or(String::new(), |cause| format!(" ({cause})"));
        let stall = self.settings.stall_timeout;
        let (kind, message) = match clock {
            Clock::Connect => {
                let (timeout, why) = (
                    self.settings.peer_timeout,
                    because(peer.and_then(|peer| peer.last_error.as_ref())),
                );
                (
                    ErrorKind::Unreachable,
                    format!(
                        "cannot reach {address} within {timeout:?}{why}; check that it listens there"
                    ),
                )
            }
            Clock::Rendezvous => {
                let timeout = self.settings.rendezvous_timeout;
                (
                    ErrorKind::RendezvousTimeout,
                    format!(
                        "{address} did not offer the transfer within {timeout:?}; check that both sides use one id"
                    ),
                )
            }
            Clock::Read => {
                let why = because(
                    source.route.and_then(|route| self.routes.get(&route)?.last_error.as_ref()),
                );
                (
                    ErrorKind::Stalled,
                    format!(
                        "no data came from {address} for {stall:?}{why}; check the data network, or choose another link"
                    ),
                )
            }
            Clock::Commit => (
                ErrorKind::Stalled,
                format!("{address} did not confirm the transfer within {stall:?}"),
            ),
        };
        Error::new(kind, message)
    }

    fn end_recv(&mut self, recv: Recv, outcome: Outcome) {
        let role = recv.role();
        let Recv { cell, cache, started, seat, destination, sources, flights, .. } = recv;
        for source in &sources {
            match (&outcome, source.stage) {
                (Ok(_), _) | (_, Stage::Committed | Stage::Gone) => {}
                // The id belongs to another receiver, which a decline would harm.
                (Err(cause), Stage::Unasked) if cause.kind() == ErrorKind::DuplicateId => {}
                (Err(cause), Stage::Unasked) => {
                    let decline = Message::Decline {
                        id: cell.id.clone(),
                        consumer: seat.consumer,
                        cause: cause.clone(),
                    };
                    self.send_decline(source.peer, decline);
                }
                (Err(cause), _) => self.tell(
                    source,
                    Message::Fail { sessions: vec![cell.number], cause: cause.clone() },
                ),
            }
            self.dequeue(cell.number, source);
            self.peers.get_mut(&source.peer).map(|peer| peer.sessions.remove(&cell.number));
        }
        let blocks =
            destination.iter().flat_map(|to| &to.extents).map(|extent| extent.ids.len()).sum();
        self.quarantine(&cell, cache.pool, blocks, flights);
        // Each chunk still in flight has its own token, and the release waits for the last.
        drop(destination);
        self.conclude(&cell, role, started, outcome);
    }
}
