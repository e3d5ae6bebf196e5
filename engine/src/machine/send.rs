//! The life of a send: hand-overs, offers, commits and clocks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use kvferry_transport::Lease;

use super::readers::{Reader, same_seat, seat_taken};
use super::records::Role;
use super::timers::{Earliest, Timer};
use super::{ConnectionId, Machine, already_ended, deadline_exceeded};
use crate::cache::CacheCard;
use crate::error::{Error, ErrorKind, Result};
use crate::gate::Latch;
use crate::layout::Piece;
use crate::limits;
use crate::plan::Coverage;
use crate::session::cell::Cell;
use crate::status::{Outcome, Phase, Receipt};
use crate::wire::message::{Message, Seat, SessionNo, Want};

pub(crate) struct SendStart {
    pub(crate) cell: Arc<Cell>,
    pub(crate) cache: Arc<CacheCard>,
    pub(crate) consumers: u32,
    pub(crate) deadline: Option<Instant>,
    /// All its blocks and its side data, unless it streams.
    pub(crate) whole: Option<(HandOver, Bytes)>,
}

/// Blocks that the caller has promised not to change.
pub(crate) struct HandOver {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) lease: Lease,
    pub(crate) gate: Option<Arc<Latch>>,
}

pub(super) struct Send {
    pub(super) cell: Arc<Cell>,
    pub(super) cache: Arc<CacheCard>,
    pub(super) started: Instant,
    pub(super) deadline: Option<Instant>,

    leases: Vec<Lease>,
    coverage: Coverage,
    /// All that was handed over, in order. Readers have been offered the first `offered`.
    pieces: Vec<Piece>,
    offered: usize,
    handed_blocks: usize,
    /// Each gate holds back the pieces from this index on.
    gates: VecDeque<(usize, Arc<Latch>)>,
    /// Set once the caller has finished.
    side_data: Option<Bytes>,
    sealed: bool,

    consumers: Vec<Consumer>,
    /// Those that are attached and not yet confirmed.
    pub(super) readers: Vec<Reader>,
    /// Since when there has been no such reader.
    alone_since: Option<Instant>,
    bytes: u64,
}

/// One decode group.
#[derive(Default)]
struct Consumer {
    size: Option<u32>,
    committed_ranks: Vec<u32>,
    failure: Option<Error>,
}

enum Clock {
    Deadline,
    Rendezvous,
    Stall(Seat),
}

impl Consumer {
    fn missing(&self) -> usize {
        self.size.unwrap_or(1) as usize - self.committed_ranks.len()
    }

    fn is_settled(&self) -> bool {
        self.failure.is_some() || self.missing() == 0
    }
}

impl Send {
    /// Takes all of a hand-over, or nothing.
    fn take_over(&mut self, HandOver { pieces, lease, gate }: HandOver) -> Result<()> {
        self.check_unfinished()?;
        let blocks =
            self.handed_blocks + pieces.iter().map(|piece| piece.extent.ids.len()).sum::<usize>();
        if blocks > limits::SESSION_OFFERED_BLOCKS
            || self.leases.len().max(self.pieces.len() + pieces.len()) >= limits::SESSION_OFFERS
        {
            let (pushes, blocks) = (limits::SESSION_OFFERS, limits::SESSION_OFFERED_BLOCKS);
            let message = format!(
                "a send has at most {pushes} pushes of {blocks} blocks in all; push more layers at a time"
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let mut coverage = self.coverage.clone();
        pieces.iter().try_for_each(|piece| coverage.add(&self.cache.geometry, piece))?;
        (self.coverage, self.handed_blocks) = (coverage, blocks);
        self.cell.note_blocks(pieces.iter().map(|piece| piece.extent.clone()));
        self.gates.extend(gate.map(|gate| (self.pieces.len(), gate)));
        self.pieces.extend(pieces);
        self.leases.push(lease);
        Ok(())
    }

    fn check_unfinished(&self) -> Result<()> {
        match self.side_data {
            None => Ok(()),
            Some(_) => Err(Error::invalid(
                "the send is finished; only one from `send_later` takes pushes and one `finish`",
            )),
        }
    }

    /// Why a reader can't be served, and whether that dooms its decode group.
    fn objection(&self, reader: &Reader) -> Option<(Error, bool)> {
        let Seat { consumer, rank, group_size } = reader.seat;
        let Some(group) = self.consumers.get(consumer as usize) else {
            let message = format!(
                "the receiver is consumer {consumer}, but the send serves only {}",
                self.consumers.len()
            );
            return Some((Error::mismatch(message), false));
        };
        if let Some(cause) = &group.failure {
            return Some((cause.clone(), false));
        }
        if group.committed_ranks.contains(&rank)
            || self.readers.iter().any(|other| same_seat(other, reader))
        {
            return Some((seat_taken(&self.cell.id, reader.seat), false));
        }
        let size = group.size.filter(|&size| size != group_size)?;
        Some((
            Error::mismatch(format!(
                "the receivers disagree on the size of their group: {size} or {group_size}"
            )),
            true,
        ))
    }

    pub(super) fn waits_for(&self) -> String {
        match self.readers.len() {
            0 => "a receiver to ask for it".into(),
            _ if !self.gates.is_empty() => "its gate to open".into(),
            _ if !self.sealed => "`push` or `finish`".into(),
            readers => format!("{readers} receiver(s) to finish reading"),
        }
    }
}

impl Machine {
    pub(crate) fn start_send(
        &mut self,
        SendStart { cell, cache, consumers, deadline, whole }: SendStart,
    ) -> Result<()> {
        let mut send = Box::new(Send {
            cell,
            cache,
            started: self.now,
            deadline,
            leases: Vec::new(),
            coverage: Coverage::default(),
            pieces: Vec::new(),
            offered: 0,
            handed_blocks: 0,
            gates: VecDeque::new(),
            side_data: None,
            sealed: false,
            consumers: (0..consumers).map(|_| Consumer::default()).collect(),
            readers: Vec::new(),
            alone_since: Some(self.now),
            bytes: 0,
        });
        if let Some((blocks, side_data)) = whole {
            send.take_over(blocks)?;
            send.side_data = Some(side_data);
        }
        self.admit(&send.cell, Role::Send, &send.cache)?;
        let (session, id) = (send.cell.number, send.cell.id.clone());
        self.sends.insert(session, send);
        self.update_send(session, |machine, send| {
            for (consumer, cause) in machine.records.early_declines(machine.now, &id) {
                machine.fail_consumer(send, consumer, &cause);
            }
            machine.take_waiting(&id).into_iter().for_each(|reader| machine.seat(send, reader));
            machine.records.early_abort(machine.now, &id).map_or(Ok(()), Err)
        });
        Ok(())
    }

    pub(crate) fn push(&mut self, cell: &Cell, blocks: HandOver) -> Result<()> {
        self.sends.get_mut(&cell.number).ok_or_else(|| already_ended(cell))?.take_over(blocks)?;
        self.reconsider(cell.number);
        Ok(())
    }

    pub(crate) fn finish(&mut self, cell: &Cell, side_data: Bytes) -> Result<()> {
        let send = self.sends.get_mut(&cell.number).ok_or_else(|| already_ended(cell))?;
        send.check_unfinished()?;
        send.side_data = Some(side_data);
        self.reconsider(cell.number);
        Ok(())
    }

    pub(crate) fn demand(&self, session: SessionNo) -> Option<Vec<Want>> {
        let send = self.sends.get(&session)?;
        let expected: usize =
            send.consumers.iter().filter(|group| !group.is_settled()).map(Consumer::missing).sum();
        let wants: Option<Vec<_>> =
            send.readers.iter().map(|reader| reader.wants.as_deref()).collect();
        wants.filter(|wants| wants.len() == expected).map(|wants| wants.concat())
    }

    /// Applies `change` to a live send and takes it as far as it can go. An error ends it.
    pub(super) fn update_send(
        &mut self,
        session: SessionNo,
        change: impl FnOnce(&mut Self, &mut Send) -> Result<()>,
    ) {
        let Some(mut send) = self.sends.remove(&session) else { return };
        match change(self, &mut send).and_then(|()| self.advance_send(&mut send)).transpose() {
            None => drop(self.sends.insert(session, send)),
            Some(outcome) => self.end_send(*send, outcome),
        }
    }

    fn advance_send(&mut self, send: &mut Send) -> Result<Option<Receipt>> {
        self.check_send_clocks(send)?;
        if send.consumers.iter().all(Consumer::is_settled) {
            let receipt = Receipt { bytes: send.bytes, side_data: Arc::default(), link: None };
            return send
                .consumers
                .iter()
                .find_map(|group| group.failure.clone())
                .map_or(Ok(Some(receipt)), Err);
        }
        while send.gates.front().map_or(Ok(false), |(_, gate)| gate.is_open())? {
            send.gates.pop_front();
        }
        let ready = send.gates.front().map_or(send.pieces.len(), |(held_from, _)| *held_from);
        let seal = send.side_data.as_ref().filter(|_| !send.sealed && send.gates.is_empty());
        for reader in &mut send.readers {
            self.offer(reader, &send.pieces[send.offered..ready], seal);
        }
        (send.offered, send.sealed) = (ready, send.sealed || seal.is_some());
        if !send.readers.is_empty() {
            send.cell.set_phase(if send.sealed || ready > 0 {
                Phase::Transferring
            } else {
                Phase::Preparing
            });
        }
        self.timers
            .arm(Timer::Session(send.cell.number), self.next_send_clock(send).map(|(at, _)| at));
        Ok(None)
    }

    fn offer(&mut self, reader: &mut Reader, pieces: &[Piece], seal: Option<&Bytes>) {
        let Reader { connection, session, .. } = *reader;
        if reader.wants.as_ref().is_none_or(|wants| !wants.is_empty()) {
            pieces.iter().for_each(|piece| {
                self.say(connection, Message::Offer { session, piece: piece.clone() })
            });
        }
        if let Some(side_data) = seal {
            reader.active_at = self.now;
            self.say(connection, Message::Seal { session, side_data: side_data.clone() });
        }
    }

    /// Attaches a reader and brings it up to date, or turns it away.
    pub(super) fn seat(&mut self, send: &mut Send, mut reader: Reader) {
        let Reader { connection, session, seat, .. } = reader;
        if let Some((cause, dooms_group)) = send.objection(&reader) {
            if dooms_group {
                self.fail_consumer(send, seat.consumer, &cause);
            }
            return self.dismiss([reader], &cause);
        }
        let CacheCard { pool, affinity, .. } = *send.cache;
        if self.inbound(connection).is_some_and(|inbound| inbound.caches.insert(pool)) {
            self.say(
                connection,
                Message::Cache { pool, affinity, layout: send.cache.encoded_geometry.clone() },
            );
        }
        self.say(
            connection,
            Message::Attach { session, pool, stall_timeout: self.settings.stall_timeout },
        );
        self.offer(
            &mut reader,
            &send.pieces[..send.offered],
            send.side_data.as_ref().filter(|_| send.sealed),
        );
        send.consumers[seat.consumer as usize].size = Some(seat.group_size);
        send.readers.push(reader);
    }

    /// Answers a `Done`. The leases are still held here, so the reader has seen unchanged blocks.
    pub(super) fn commit(
        &mut self,
        send: &mut Send,
        connection: ConnectionId,
        session: SessionNo,
        bytes: u64,
    ) -> Result<()> {
        let Some(index) = send.readers.iter().position(|reader| reader.is(connection, session))
        else {
            return Ok(());
        };
        let seat = send.readers[index].seat;
        if !send.sealed {
            self.fail_consumer(
                send,
                seat.consumer,
                &Error::protocol("a receiver was done before the send was finished"),
            );
            return Ok(());
        }
        self.check_deadline(send.deadline)?;
        let is_last = send.consumers.iter().all(|group| group.failure.is_none())
            && send.consumers.iter().map(Consumer::missing).sum::<usize>() == 1;
        // If an abort got to the cell first, it is on its way here, and will tell the reader.
        if if is_last { send.cell.verdict.succeed() } else { send.cell.verdict.commit() } {
            send.readers.swap_remove(index);
            send.consumers[seat.consumer as usize].committed_ranks.push(seat.rank);
            send.bytes = send.bytes.saturating_add(bytes);
            self.inbound(connection).map(|inbound| inbound.readers.remove(&session));
            self.say(connection, Message::Commit { session });
        }
        Ok(())
    }

    pub(super) fn fail_consumer(&mut self, send: &mut Send, consumer: u32, cause: &Error) {
        if let Some(group) =
            send.consumers.get_mut(consumer as usize).filter(|group| !group.is_settled())
        {
            group.failure = Some(cause.clone());
            self.dismiss(
                send.readers.extract_if(.., |reader| reader.seat.consumer == consumer),
                cause,
            );
        }
    }

    fn next_send_clock(&self, send: &Send) -> Option<(Instant, Clock)> {
        let mut next = Earliest(None);
        next.add(send.deadline, Clock::Deadline);
        next.add(
            send.alone_since.map(|since| since + self.settings.rendezvous_timeout),
            Clock::Rendezvous,
        );
        for reader in send.readers.iter().filter(|_| send.sealed) {
            next.add(reader.active_at + self.settings.stall_timeout, Clock::Stall(reader.seat));
        }
        next.0
    }

    fn check_send_clocks(&mut self, send: &mut Send) -> Result<()> {
        while !send.consumers.iter().all(Consumer::is_settled) {
            send.alone_since =
                send.readers.is_empty().then(|| send.alone_since.unwrap_or(self.now));
            match self.next_send_clock(send).filter(|(at, _)| *at <= self.now) {
                None => break,
                Some((_, Clock::Deadline)) => return Err(deadline_exceeded()),
                Some((_, Clock::Rendezvous)) => {
                    let message = format!(
                        "a receiver did not ask for the transfer within {:?}; check that decode got its id and this \
                         address, and that it declines what it will not fetch",
                        self.settings.rendezvous_timeout
                    );
                    return Err(Error::new(ErrorKind::RendezvousTimeout, message));
                }
                Some((_, Clock::Stall(Seat { consumer, rank, .. }))) => {
                    let timeout = self.settings.stall_timeout;
                    let message = format!(
                        "receiver {rank} neither worked nor finished for {timeout:?} (`stall_timeout`)"
                    );
                    self.fail_consumer(send, consumer, &Error::new(ErrorKind::Stalled, message));
                }
            }
        }
        Ok(())
    }

    fn end_send(&mut self, send: Send, outcome: Outcome) {
        let Send { cell, started, readers, leases, .. } = send;
        if let Err(cause) = &outcome {
            self.dismiss(readers, cause);
        }
        // The session is out of the table, so nothing read from here on can be committed.
        drop(leases);
        self.conclude(&cell, Role::Send, started, outcome);
    }
}
