//! Ending a session that waits for a call which can no longer come.

use std::sync::Arc;

use super::Handle;
use crate::status::Direction;
use crate::sync::atomic::{AtomicBool, Ordering};

/// Shared by the caller's handles, and not by a queue's or a future's. No clock runs while a session
/// waits for its caller, so without this an early return would hold both sides' blocks for good.
pub(super) struct Feeder {
    handle: Arc<Handle>,
    is_needed: AtomicBool,
}

impl Feeder {
    pub(super) fn new(handle: Arc<Handle>) -> Self {
        Self { handle, is_needed: AtomicBool::new(true) }
    }

    pub(super) fn retire(&self) {
        self.is_needed.store(false, Ordering::Release);
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        if self.is_needed.load(Ordering::Acquire) {
            self.handle.abandon(match self.handle.cell.direction {
                Direction::Send => "its last handle was dropped before `finish`",
                Direction::Recv => "its last handle was dropped before `supply`",
            });
        }
    }
}
