//! The receivers that call us, and their messages.

use std::collections::BTreeMap;
use std::time::Instant;

use super::records::Role;
use super::{ConnectionId, Machine};
use crate::error::{Error, ErrorKind, Result};
use crate::id::TransferId;
use crate::limits;
use crate::wire::message::{Message, Seat, SessionNo, Want};

/// One receiver's session, as its sender sees it.
pub(super) struct Reader {
    pub(super) connection: ConnectionId,
    pub(super) session: SessionNo,
    pub(super) seat: Seat,
    /// Known once it has its blocks. Empty if it needs nothing from us.
    pub(super) wants: Option<Vec<Want>>,
    /// When it last showed that it is at work.
    pub(super) active_at: Instant,
}

impl Reader {
    pub(super) fn is(&self, connection: ConnectionId, session: SessionNo) -> bool {
        self.connection == connection && self.session == session
    }
}

impl Machine {
    /// An error is a breach of the protocol that ends the connection.
    pub(super) fn hear_receiver(
        &mut self,
        connection: ConnectionId,
        message: Message,
    ) -> Result<()> {
        match message {
            Message::Ping => {}
            Message::Request { session, id, seat } => {
                self.request(
                    id,
                    Reader { connection, session, seat, wants: None, active_at: self.now },
                )?;
            }
            Message::Ready { session, wants } => {
                if let Some(reader) = self.reader(connection, session) {
                    reader.wants = Some(wants);
                }
            }
            Message::Working { session } => {
                let now = self.now;
                if let Some(reader) = self.reader(connection, session) {
                    reader.active_at = now;
                }
            }
            Message::Done { session, bytes } => {
                if let Some(send) =
                    self.requested_id(connection, session).and_then(|id| self.live_send(&id))
                {
                    self.update_send(send, |machine, send| {
                        machine.commit(send, connection, session, bytes)
                    });
                }
            }
            Message::Fail { sessions, cause } => {
                for session in sessions {
                    if let Some(id) = self
                        .inbound(connection)
                        .and_then(|inbound| inbound.readers.remove(&session))
                    {
                        self.reader_failed(connection, session, &id, &cause);
                    }
                }
            }
            Message::Decline { id, consumer, cause } => self.consumer_failed(&id, consumer, &cause),
            _ => return Err(Error::protocol("it sent a message that only a sender may send")),
        }
        Ok(())
    }

    fn request(&mut self, id: TransferId, reader: Reader) -> Result<()> {
        let max_sessions = self.settings.max_sessions;
        let Some(inbound) = self.inbound(reader.connection) else { return Ok(()) };
        if inbound.readers.contains_key(&reader.session) {
            return Err(Error::protocol("it used a session number twice"));
        }
        inbound.readers.insert(reader.session, id.clone());
        let from_this_peer = inbound.readers.len();
        if let Some(send) = self.live_send(&id) {
            self.update_send(send, |machine, send| {
                machine.seat(send, reader);
                Ok(())
            });
        } else if let Some(cause) = self.reason_not_to_wait(&id, reader.seat.consumer) {
            self.dismiss([reader], &cause);
        } else if from_this_peer > max_sessions
            || self.waiting_count >= max_sessions.saturating_mul(4)
        {
            let message = "too many requests wait for sends that have not started; raise the sender's `max_sessions`";
            self.dismiss([reader], &Error::new(ErrorKind::Exhausted, message));
        } else if let Some(cause) =
            self.waiting.get(&id).and_then(|others| no_room(&id, others, &reader))
        {
            self.dismiss([reader], &cause);
        } else {
            self.waiting.entry(id).or_insert_with(|| Vec::with_capacity(1)).push(reader);
            self.waiting_count += 1;
        }
        Ok(())
    }

    fn reason_not_to_wait(&mut self, id: &TransferId, consumer: u32) -> Option<Error> {
        let now = self.now;
        (self.shut_down.clone())
            .or_else(|| self.records.ending(now, &(id.clone(), Role::Send)))
            .or_else(|| self.records.early_abort(now, id))
            .or_else(|| {
                Some(
                    self.records
                        .early_declines(now, id)
                        .into_iter()
                        .find(|(of, _)| *of == consumer)?
                        .1,
                )
            })
    }

    fn requested_id(&mut self, connection: ConnectionId, session: SessionNo) -> Option<TransferId> {
        self.inbound(connection)?.readers.get(&session).cloned()
    }

    fn live_send(&self, id: &TransferId) -> Option<SessionNo> {
        self.live.get(&(id.clone(), Role::Send)).copied()
    }

    fn readers_of(&mut self, id: &TransferId) -> Option<&mut Vec<Reader>> {
        match self.live_send(id) {
            Some(send) => self.sends.get_mut(&send).map(|send| &mut send.readers),
            None => self.waiting.get_mut(id),
        }
    }

    fn reader(&mut self, connection: ConnectionId, session: SessionNo) -> Option<&mut Reader> {
        let id = self.requested_id(connection, session)?;
        self.readers_of(&id)?.iter_mut().find(|reader| reader.is(connection, session))
    }

    /// A receiver has given up or is lost, which fails its whole decode group. It must be off its
    /// connection's table already, so that it is not told in return.
    pub(super) fn reader_failed(
        &mut self,
        connection: ConnectionId,
        session: SessionNo,
        id: &TransferId,
        cause: &Error,
    ) {
        let reader = self
            .readers_of(id)
            .and_then(|all| all.iter().find(|reader| reader.is(connection, session)));
        if let Some(consumer) = reader.map(|reader| reader.seat.consumer) {
            self.consumer_failed(id, consumer, cause);
        }
    }

    fn consumer_failed(&mut self, id: &TransferId, consumer: u32, cause: &Error) {
        if let Some(send) = self.live_send(id) {
            self.update_send(send, |machine, send| {
                machine.fail_consumer(send, consumer, cause);
                Ok(())
            });
        } else if self.records.ending(self.now, &(id.clone(), Role::Send)).is_none() {
            self.records.note_decline(self.now, id.clone(), consumer, cause.clone());
            self.refuse_waiting(id, Some(consumer), cause);
        }
    }

    pub(super) fn take_waiting(&mut self, id: &TransferId) -> Vec<Reader> {
        let readers = self.waiting.remove(id).unwrap_or_default();
        self.waiting_count -= readers.len();
        readers
    }

    /// Fails the requests that wait for `id`: those of one decode group, or all.
    pub(super) fn refuse_waiting(&mut self, id: &TransferId, consumer: Option<u32>, cause: &Error) {
        let concerned =
            |reader: &Reader| consumer.is_none_or(|consumer| reader.seat.consumer == consumer);
        let (refused, rest): (Vec<_>, Vec<_>) =
            self.take_waiting(id).into_iter().partition(concerned);
        if !rest.is_empty() {
            self.waiting_count += rest.len();
            self.waiting.insert(id.clone(), rest);
        }
        self.dismiss(refused, cause);
    }

    /// Tells readers of a failure, with one notice for each endpoint, and forgets them.
    pub(super) fn dismiss(&mut self, readers: impl IntoIterator<Item = Reader>, cause: &Error) {
        let mut notices = BTreeMap::<_, Vec<_>>::new();
        for Reader { connection, session, .. } in readers {
            if self
                .inbound(connection)
                .is_some_and(|inbound| inbound.readers.remove(&session).is_some())
            {
                notices.entry(connection).or_default().push(session);
            }
        }
        for (connection, sessions) in notices {
            self.say(connection, Message::Fail { sessions, cause: cause.clone() });
        }
    }
}

/// The list of one id is searched for each message, so it must stay short.
fn no_room(id: &TransferId, waiting: &[Reader], reader: &Reader) -> Option<Error> {
    if waiting.len() >= limits::RANKS as usize {
        let message = format!("{} requests wait for transfer {id} already", waiting.len());
        return Some(Error::new(ErrorKind::Exhausted, message));
    }
    waiting.iter().any(|other| same_seat(other, reader)).then(|| seat_taken(id, reader.seat))
}

pub(super) fn same_seat(a: &Reader, b: &Reader) -> bool {
    (a.seat.consumer, a.seat.rank) == (b.seat.consumer, b.seat.rank)
}

pub(super) fn seat_taken(id: &TransferId, Seat { consumer, rank, .. }: Seat) -> Error {
    let message = format!(
        "rank {rank} of consumer {consumer} has already asked for transfer {id}; give each decode rank its own \
         rank in its layout, and each decode group its own consumer index"
    );
    Error::new(ErrorKind::DuplicateId, message)
}
