//! Gates, which hold blocks back until earlier work on them is done.

use std::fmt;
use std::sync::{Arc, Weak};

use kvferry_transport::CudaEvent;

use crate::error::{Error, ErrorKind, Result};
use crate::hub::Hub;
use crate::session::cell::{Cell, State};
use crate::sync::{Mutex, lock};

/// Holds blocks back until it opens: a sender's until they are computed, a receiver's until earlier
/// kernels are through with them. An abort never waits for a gate.
///
/// Make one with [`Gate::new`] and open it by hand, or from a [`CudaEvent`], and it opens when the
/// stream gets there. Clones share the gate, and any number of sessions may wait for it.
#[derive(Clone)]
pub struct Gate(Arc<Opener>);

struct Opener(Arc<Latch>);

/// A gate as sessions see it. It keeps no opener alive.
pub(crate) struct Latch {
    event: Option<CudaEvent>,
    state: Mutex<LatchState>,
}

#[derive(Default)]
struct LatchState {
    result: Option<Result<()>>,
    watchers: Vec<(Weak<Hub>, Weak<Cell>)>,
}

impl Gate {
    /// Makes a closed gate. Dropping every clone of it unopened fails the sessions that wait for it.
    pub fn new() -> Self {
        Self::with_event(None)
    }

    fn with_event(event: Option<CudaEvent>) -> Self {
        Self(Arc::new(Opener(Arc::new(Latch { event, state: Mutex::new(LatchState::default()) }))))
    }

    /// Opens the gate, for good. It does nothing to a gate that waits for a [`CudaEvent`].
    pub fn open(&self) {
        if self.0.0.event.is_none() {
            self.0.0.resolve(Ok(()));
        }
    }

    pub(crate) fn at_most_one(mut gates: Vec<Self>) -> Result<Option<Self>> {
        match gates.len() {
            0 | 1 => Ok(gates.pop()),
            count => Err(Error::invalid(format!(
                "a session starts with one gate, not {count}; use one that opens after all the work"
            ))),
        }
    }

    pub(crate) fn latch(&self) -> Arc<Latch> {
        self.0.0.clone()
    }

    /// Has the state machine look at the session again when the gate opens.
    pub(crate) fn watch(&self, hub: &Arc<Hub>, cell: &Arc<Cell>) {
        let latch = &self.0.0;
        let mut state = lock(&latch.state);
        if state.result.is_some() {
            drop(state);
            return hub.run(|machine| machine.reconsider(cell.number));
        }
        if state.watchers.len() == state.watchers.capacity() {
            state.watchers.retain(|(_, cell)| cell.strong_count() > 0);
        }
        state.watchers.push((Arc::downgrade(hub), Arc::downgrade(cell)));
        drop(state);
        if latch.event.is_some() {
            hub.driver().poll_gate(latch.clone());
        }
    }
}

impl Default for Gate {
    fn default() -> Self {
        Self::new()
    }
}

impl From<CudaEvent> for Gate {
    fn from(event: CudaEvent) -> Self {
        Self::with_event(Some(event))
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").field("open", &self.0.0.is_open()).finish()
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        if self.0.event.is_none() {
            self.0.resolve(Err(Error::new(
                ErrorKind::Failed,
                "a gate was dropped without being opened",
            )));
        }
    }
}

impl Latch {
    /// An error means that it never will be.
    pub(crate) fn is_open(&self) -> Result<bool> {
        lock(&self.state).result.clone().transpose().map(|open| open.is_some())
    }

    /// Asks the GPU. Returns whether to ask again later.
    pub(crate) fn poll(&self) -> bool {
        match self.event.as_ref().map(CudaEvent::is_reached) {
            Some(Ok(false)) => {
                let cells: Vec<_> = lock(&self.state)
                    .watchers
                    .iter()
                    .filter_map(|(_, cell)| cell.upgrade())
                    .collect();
                return cells.iter().any(|cell| !cell.read(State::is_decided));
            }
            Some(result) => self.resolve(result.map(drop).map_err(Error::from)),
            None => {}
        }
        false
    }

    fn resolve(&self, result: Result<()>) {
        let mut state = lock(&self.state);
        state.result.get_or_insert(result);
        let watchers = std::mem::take(&mut state.watchers);
        drop(state);
        for (hub, cell) in
            watchers.iter().filter_map(|(hub, cell)| hub.upgrade().zip(cell.upgrade()))
        {
            if !hub.is_inherited() {
                hub.run(|machine| machine.reconsider(cell.number));
            }
        }
    }
}
