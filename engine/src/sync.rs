//! Synchronization types: loom's when it checks the models, std's otherwise.

use std::sync::PoisonError;
use std::time::Instant;

#[cfg(loom)]
pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard, RwLock, atomic};
#[cfg(not(loom))]
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, RwLock, atomic};

/// Locks even if another thread panicked: clean-up must go on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits once. Returns `false`, without waiting, if `deadline` has passed.
pub(crate) fn wait<'a, T>(
    condition: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
) -> (MutexGuard<'a, T>, bool) {
    match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
        None => (condition.wait(guard).unwrap_or_else(PoisonError::into_inner), true),
        Some(left) if left.is_zero() => (guard, false),
        Some(left) => {
            (condition.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0, true)
        }
    }
}
