//! Transfers that started together, and the reuse of their blocks the moment each is released.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::task::{self, Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use kvferry::{Cache, Direction, Release, ReleaseFuture, Session};

use super::party::is_busy;
use crate::content::Content;

/// Both are even and every byte of content is odd, so any mix-up shows in every byte.
pub(super) const CANARY: u8 = 0xca;
const REFILL: u8 = 0x5e;

pub(super) struct Transfer {
    pub session: Session,
    pub blocks: Vec<u32>,
    /// The sender's blocks, whose ids are the keys of their content.
    pub sources: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Failed,
    Succeeded,
    WrongBytes,
}

#[derive(Default)]
pub(super) struct Settlement {
    pub verdicts: Vec<Verdict>,
    pub first_failure: Option<String>,
    /// From each abort to its release, for the transfers that did not succeed.
    pub release_times: Vec<Duration>,
    pub reused: Vec<u32>,
    pub unreleased_blocks: usize,
}

struct Released {
    index: usize,
    aborted_at: Instant,
    at: Instant,
}

enum Note {
    Released(Released),
    GiveUpAt(Instant),
}

/// Takes the time on the releasing thread, so that a backlog of canaries adds nothing to it.
struct Stopwatch {
    index: usize,
    aborted_at: Instant,
    notes: mpsc::Sender<Note>,
}

impl Wake for Stopwatch {
    fn wake(self: Arc<Self>) {
        let released =
            Released { index: self.index, aborted_at: self.aborted_at, at: Instant::now() };
        let _ = self.notes.send(Note::Released(released));
    }
}

pub(super) struct Round {
    sessions: Vec<Session>,
    reuser: Arc<Mutex<Reuser>>,
    notes: mpsc::Sender<Note>,
    watched: Vec<ReleaseFuture>,
    thread: JoinHandle<()>,
}

impl Round {
    pub fn new(cache: &Cache, block_bytes: usize, transfers: Vec<Transfer>) -> Result<Self> {
        let sessions: Vec<_> = transfers.iter().map(|transfer| transfer.session.clone()).collect();
        let sends = sessions.iter().any(|session| session.direction() == Direction::Send);
        let verdicts = vec![Verdict::Failed; transfers.len()];
        let reuser = Arc::new(Mutex::new(Reuser {
            cache: cache.clone(),
            content: Content::new(block_bytes),
            filler: vec![if sends { REFILL } else { CANARY }; block_bytes],
            remaining: transfers.len(),
            pending: transfers.into_iter().map(Some).collect(),
            settlement: Settlement { verdicts, ..Settlement::default() },
            error: None,
        }));
        let (notes, inbox) = mpsc::channel();
        let shared = reuser.clone();
        let thread = thread::Builder::new().spawn(move || reuse_as_released(&shared, &inbox))?;
        Ok(Self { sessions, reuser, notes, watched: Vec::new(), thread })
    }

    pub fn sessions(&self) -> &[Session] {
        &self.sessions
    }

    /// For a sender, whose blocks must be back when its abort returns.
    pub fn reuse_now(&mut self, index: usize, aborted_at: Instant) {
        let released = Released { index, aborted_at, at: Instant::now() };
        lock(&self.reuser).reuse(&released);
    }

    pub fn reuse_on_release(&mut self, index: usize, aborted_at: Instant) {
        let stopwatch = Stopwatch { index, aborted_at, notes: self.notes.clone() };
        let (waker, mut release) =
            (Waker::from(Arc::new(stopwatch)), self.sessions[index].released());
        if Pin::new(&mut release).poll(&mut task::Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
        self.watched.push(release);
    }

    pub fn reuse_all_on_release(&mut self) {
        (0..self.sessions.len()).for_each(|index| self.reuse_on_release(index, Instant::now()));
    }

    pub fn settle(self, timeout: Duration) -> Result<Settlement> {
        let _ = self.notes.send(Note::GiveUpAt(Instant::now() + timeout));
        self.thread.join().map_err(|_| anyhow!("the thread that reuses blocks panicked"))?;
        let mut reuser = lock(&self.reuser);
        reuser.error.take().map_or(Ok(()), Err)?;
        let mut settlement = std::mem::take(&mut reuser.settlement);
        for Transfer { session, blocks, .. } in reuser.pending.iter().flatten() {
            settlement.unreleased_blocks += blocks.len();
            settlement.first_failure.get_or_insert(format!("{session:?} was never released"));
        }
        Ok(settlement)
    }
}

fn reuse_as_released(reuser: &Mutex<Reuser>, inbox: &mpsc::Receiver<Note>) {
    const RELEASE_AFTER_OUTCOME: Duration = Duration::from_secs(10);
    let mut deadline: Option<Instant> = None;
    while lock(reuser).remaining > 0 {
        let left =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match inbox.recv_timeout(left) {
            Ok(Note::GiveUpAt(time)) => deadline = Some(time),
            Ok(Note::Released(mut released)) => {
                // Where nobody aborts, the outcome may have woken the future before the release.
                let session = lock(reuser).session(released.index);
                if let Some(session) = session.filter(|session| session.try_released().is_none()) {
                    let _ = session.wait_released_until(released.at + RELEASE_AFTER_OUTCOME);
                    released.at = Instant::now();
                }
                lock(reuser).reuse(&released);
            }
            Err(_) => return,
        }
    }
}

struct Reuser {
    cache: Cache,
    content: Content,
    filler: Vec<u8>,
    pending: Vec<Option<Transfer>>,
    remaining: usize,
    settlement: Settlement,
    error: Option<anyhow::Error>,
}

impl Reuser {
    fn session(&self, index: usize) -> Option<Session> {
        Some(self.pending[index].as_ref()?.session.clone())
    }

    fn reuse(&mut self, released: &Released) {
        let Some(transfer) = self.pending[released.index].take() else { return };
        self.remaining -= 1;
        if let Err(error) = self.judge(&transfer, released).and_then(|()| self.overwrite(transfer))
        {
            self.error.get_or_insert(error);
        }
    }

    fn judge(&mut self, transfer: &Transfer, released: &Released) -> Result<()> {
        let Settlement { verdicts, first_failure, release_times, .. } = &mut self.settlement;
        match transfer.session.try_outcome() {
            None => {}
            Some(Err(error)) => {
                first_failure.get_or_insert_with(|| error.to_string());
                release_times.push(released.at - released.aborted_at);
            }
            Some(Ok(_)) => {
                verdicts[released.index] = Verdict::Succeeded;
                if transfer.session.direction() == Direction::Recv {
                    for (&block, &source) in transfer.blocks.iter().zip(&transfer.sources) {
                        if self.content.wrong_bytes(&self.cache, block, source.into())? > 0 {
                            verdicts[released.index] = Verdict::WrongBytes;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn overwrite(&mut self, Transfer { session, blocks, .. }: Transfer) -> Result<()> {
        let is_safe = session.try_released() == Some(Release::Safe);
        // Backwards, to be ahead of a transfer that still reads or writes them in order.
        for block in blocks.into_iter().rev() {
            if is_safe && !is_busy(self.cache.write(block, &self.filler))? {
                self.settlement.reused.push(block);
            } else {
                self.settlement.unreleased_blocks += 1;
            }
        }
        Ok(())
    }
}

fn lock(reuser: &Mutex<Reuser>) -> std::sync::MutexGuard<'_, Reuser> {
    reuser.lock().unwrap_or_else(PoisonError::into_inner)
}
