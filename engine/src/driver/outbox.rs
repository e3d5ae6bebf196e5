//! The sending half of a control connection, which any thread can write to without blocking.

use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError, TryLockError};

use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::error::{Error, ErrorKind};
use crate::hub::Nudge;
use crate::limits;

/// Larger buffers are given back once they are empty.
const KEPT_BYTES: usize = 64 << 10;

/// Two buffers, so that queueing a message never waits for somebody's system call.
pub(super) struct Outbox {
    pub(super) socket: TcpStream,
    queued: Mutex<Vec<u8>>,
    /// The bytes being written, and how many of them are out.
    writing: Mutex<(Vec<u8>, usize)>,
    /// Tells whoever holds `writing` to try once more.
    flush_wanted: AtomicBool,
    unsent_bytes: AtomicUsize,
    pub(super) failure: OnceLock<Error>,
}

impl Outbox {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            queued: Mutex::default(),
            writing: Mutex::default(),
            flush_wanted: AtomicBool::new(false),
            unsent_bytes: AtomicUsize::new(0),
            failure: OnceLock::new(),
        }
    }

    pub(super) fn push(&self, encode: impl FnOnce(&mut Vec<u8>)) {
        let mut queued = self.queued.lock().unwrap_or_else(PoisonError::into_inner);
        if self.unsent_bytes.load(Ordering::Relaxed) > limits::OUTBOX_BYTES {
            self.failure.get_or_init(|| {
                Error::new(
                    ErrorKind::PeerLost,
                    format!("it left {} bytes of messages unread", limits::OUTBOX_BYTES),
                )
            });
        }
        // After one message is dropped, none may follow.
        if self.failure.get().is_none() {
            let before = queued.len();
            encode(&mut queued);
            self.unsent_bytes.fetch_add(queued.len() - before, Ordering::Relaxed);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent_bytes.load(Ordering::Relaxed) == 0
    }

    /// Writes until there is nothing left or the socket is full.
    fn write(&self, (buffer, written): &mut (Vec<u8>, usize)) -> Result<(), Errno> {
        loop {
            if *written == buffer.len() {
                *written = 0;
                buffer.clear();
                buffer.shrink_to(KEPT_BYTES);
                std::mem::swap(
                    buffer,
                    &mut self.queued.lock().unwrap_or_else(PoisonError::into_inner),
                );
                if buffer.is_empty() {
                    return Ok(());
                }
            }
            match rustix::net::send(&self.socket, &buffer[*written..], SendFlags::NOSIGNAL) {
                Ok(sent) => {
                    *written += sent;
                    self.unsent_bytes.fetch_sub(sent, Ordering::Relaxed);
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(cause) => return Err(cause),
            }
        }
    }
}

impl Nudge for Outbox {
    fn nudge(&self) {
        self.flush_wanted.swap(true, Ordering::AcqRel);
        loop {
            let mut writing = match self.writing.try_lock() {
                Ok(writing) => writing,
                Err(TryLockError::Poisoned(writing)) => writing.into_inner(),
                Err(TryLockError::WouldBlock) => return,
            };
            self.flush_wanted.swap(false, Ordering::AcqRel);
            if let Err(cause) = self.write(&mut writing) {
                self.failure.get_or_init(|| Error::os(ErrorKind::PeerLost, "write to it", cause));
            }
            drop(writing);
            if self.failure.get().is_some() {
                // The control thread reads what has arrived, then sees the end and reports the cause.
                let _ = self.socket.shutdown(Shutdown::Both);
                return;
            }
            if !self.flush_wanted.fetch_or(false, Ordering::AcqRel) {
                return;
            }
        }
    }
}
