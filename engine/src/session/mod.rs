//! The handles of sessions.

pub(crate) mod cell;
mod feeder;
mod future;
mod recv;
mod send;
mod verdict;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use kvferry_transport::Release;

use self::cell::{Cell, State};
use self::feeder::Feeder;
use self::future::Waiter;
pub use self::future::{OutcomeFuture, ReleaseFuture};
pub(crate) use self::recv::check_consumer;
pub use self::recv::{RecvBuilder, RecvSession};
pub use self::send::{Demand, SendBuilder, SendSession};
use crate::cache::Cache;
use crate::error::{Error, ErrorKind, Result, escaped};
use crate::hub::Hub;
use crate::id::TransferId;
use crate::queue::Queue;
use crate::status::{Direction, Ending, Outcome, Status};

/// One side of one transfer: what [`SendSession`] and [`RecvSession`] have in common.
///
/// A session has two events, each exactly once. The *outcome* says how it ended. The *release* says
/// that its blocks may be reused. A success, and any outcome of a sender, comes already released; a
/// failed receive is released when its last read has provably stopped.
///
/// | | blocking | until a deadline | at once | as a future |
/// | --- | --- | --- | --- | --- |
/// | outcome | [`wait`](Self::wait) | [`wait_until`](Self::wait_until) | [`try_outcome`](Self::try_outcome) | [`outcome`](Self::outcome) |
/// | release | [`wait_released`](Self::wait_released) | [`wait_released_until`](Self::wait_released_until) | [`try_released`](Self::try_released) | [`released`](Self::released) |
///
/// None of them consumes anything. Clones are handles of the same session, and keep its cache and
/// engine alive. Dropping the last handle aborts the session, unless a [`Queue`] keeps it and it
/// needs no more calls: no `push`, `finish` or `supply`.
#[derive(Clone)]
pub struct Session {
    feeder: Option<Arc<Feeder>>,
    handle: Arc<Handle>,
}

struct Handle {
    cell: Arc<Cell>,
    cache: Cache,
}

impl Session {
    /// Makes a session and has `begin` enter it into the state machine.
    fn start(
        cache: Cache,
        id: TransferId,
        direction: Direction,
        queue: Option<(&Queue, u64)>,
        begin: impl FnOnce(&Session) -> Result<()>,
    ) -> Result<Self> {
        id.check()?;
        let membership = queue.map(|(queue, tag)| queue.enrol(tag)).transpose()?;
        let ticket = membership.as_ref().map(|membership| membership.ticket);
        let cell = Arc::new(Cell::new(cache.hub().next_serial(), id, direction, membership));
        let session = Self { feeder: None, handle: Arc::new(Handle { cell, cache }) };
        let Some(((queue, _), ticket)) = queue.zip(ticket) else {
            return begin(&session).map(|()| session);
        };
        // Kept first, because another thread may poll its release the moment it has begun.
        queue.keep(ticket, session.clone());
        begin(&session).inspect_err(|_| queue.withdraw(ticket))?;
        Ok(session)
    }

    /// Makes the session end with the caller's last handle, until [`note_fed`](Self::note_fed).
    fn awaiting_calls(self) -> Self {
        Self { feeder: Some(Arc::new(Feeder::new(self.handle.clone()))), ..self }
    }

    fn note_fed(&self) {
        self.feeder.iter().for_each(|feeder| feeder.retire());
    }

    /// The transfer's id.
    pub fn id(&self) -> &TransferId {
        &self.cell().id
    }

    /// Which side this is.
    pub fn direction(&self) -> Direction {
        self.cell().direction
    }

    /// Where the session stands.
    pub fn status(&self) -> Status {
        self.cell().read(State::status)
    }

    /// Blocks until the session has an outcome.
    ///
    /// # Errors
    /// The cause, if the session did not succeed.
    pub fn wait(&self) -> Outcome {
        self.wait_for(State::outcome)
    }

    /// Blocks until the session has an outcome, or `deadline`. `None` fails nothing.
    #[must_use]
    pub fn wait_until(&self, deadline: Instant) -> Option<Outcome> {
        self.cell().wait(Some(deadline), State::outcome)
    }

    /// The outcome, if there is one yet.
    #[must_use]
    pub fn try_outcome(&self) -> Option<Outcome> {
        self.cell().read(State::outcome)
    }

    /// The outcome, as an owned and [cancel-safe](OutcomeFuture#cancel-safety) future.
    pub fn outcome(&self) -> OutcomeFuture {
        OutcomeFuture(Waiter::new(self))
    }

    /// Blocks until the session is released.
    pub fn wait_released(&self) -> Release {
        self.wait_for(State::release)
    }

    /// Blocks until the session is released, or `deadline`.
    #[must_use]
    pub fn wait_released_until(&self, deadline: Instant) -> Option<Release> {
        self.cell().wait(Some(deadline), State::release)
    }

    /// The release, if it has happened.
    #[must_use]
    pub fn try_released(&self) -> Option<Release> {
        self.cell().read(State::release)
    }

    /// The release, as an owned and [cancel-safe](ReleaseFuture#cancel-safety) future.
    pub fn released(&self) -> ReleaseFuture {
        ReleaseFuture(Waiter::new(self))
    }

    /// Ends the session now, unless it has ended, and tells its peers. It waits for neither peer nor
    /// network, and is legal in every state, from any thread, any number of times.
    pub fn abort(&self) -> Ending {
        self.end(Error::aborted())
    }

    /// Like [`abort`](Self::abort), but with [`ErrorKind::Failed`] and a reason, of which the peers
    /// see the first 1,024 bytes.
    pub fn fail(&self, reason: impl fmt::Display) -> Ending {
        self.end(Error::new(ErrorKind::Failed, escaped(&reason.to_string())))
    }

    /// Sets, moves or clears the time at which the session fails if it has no outcome yet.
    pub fn set_deadline(&self, deadline: impl Into<Option<Instant>>) {
        let deadline = deadline.into();
        self.hub().run(|machine| machine.set_deadline(self.cell().number, deadline));
    }

    fn end(&self, cause: Error) -> Ending {
        self.handle.abort(cause);
        self.cell().ending()
    }

    fn wait_for<T>(&self, view: fn(&State) -> Option<T>) -> T {
        loop {
            if let Some(seen) = self.cell().wait(None, view) {
                return seen;
            }
        }
    }

    pub(crate) fn cell(&self) -> &Arc<Cell> {
        &self.handle.cell
    }

    fn cache(&self) -> &Cache {
        &self.handle.cache
    }

    fn hub(&self) -> &Arc<Hub> {
        self.cache().hub()
    }
}

impl Handle {
    fn abort(&self, cause: Error) {
        self.cell.verdict.abort();
        if !self.cell.read(State::is_decided) {
            self.cache.hub().run(|machine| machine.abort(self.cell.number, cause));
        }
    }

    /// An abort from a destructor.
    fn abandon(&self, why: &str) {
        if !self.cache.hub().is_inherited() && !self.cell.read(State::is_decided) {
            self.abort(Error::new(
                ErrorKind::Aborted,
                format!("the transfer was aborted, as {why}"),
            ));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.abandon("its last handle was dropped");
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("id", self.id())
            .field("direction", &self.direction())
            .field("status", &self.status())
            .finish()
    }
}
