//! The io_uring driver.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue, types};
use rustix::event::EventfdFlags;

use super::driver::{Action, Driver, Outcome, Outcomes, Token};

// Small, as newer kernels charge rings to the locked-memory limit. Neither queue drops an entry:
// submissions wait in the backlog, and completions in the kernel.
const SUBMISSION_ENTRIES: u32 = 128;
const COMPLETION_ENTRIES: u32 = 512;

// An entry's user data is the lane, then the pin, then these flags and the action.
const IS_CANCEL: u64 = 1 << 3;
const IS_PINNING: u64 = 1 << 2;

pub(super) struct Uring {
    ring: IoUring,
    /// Deferred work does not wake a poll of the ring's own descriptor, but it does signal this.
    doorbell: OwnedFd,
    doorbell_armed: bool,
    backlog: VecDeque<squeue::Entry>,
}

impl Uring {
    pub(super) fn new() -> io::Result<Self> {
        let mut ring = IoUring::builder()
            .dontfork()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETION_ENTRIES)
            .build(SUBMISSION_ENTRIES)?;
        let doorbell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        ring.submitter().register_eventfd(doorbell.as_raw_fd())?;
        ring.completion().disable_eventfd();
        let mut uring = Self { ring, doorbell, doorbell_armed: false, backlog: VecDeque::new() };
        // A seccomp profile may allow making a ring, and deny using it.
        uring.enter()?;
        Ok(uring)
    }

    fn needs_enter(&mut self) -> bool {
        let queue = self.ring.submission();
        !self.backlog.is_empty() || !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
    }

    /// Submits what fits, and runs the work that the kernel has deferred. It does not wait.
    fn enter(&mut self) -> io::Result<()> {
        let mut queue = self.ring.submission();
        // SAFETY: the callers of `start` keep valid whatever an entry points to.
        while self.backlog.front().is_some_and(|entry| unsafe { queue.push(entry) }.is_ok()) {
            self.backlog.pop_front();
        }
        let count = queue.len() as u32;
        drop(queue);
        let flags = EnterFlags::GETEVENTS.bits();
        // SAFETY: these flags take no argument.
        let result = unsafe { self.ring.submitter().enter::<()>(count, 0, flags, None) };
        match result.as_ref().map_err(io::Error::raw_os_error) {
            // What the kernel did not take stays queued for the next turn.
            Err(Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)) => Ok(()),
            _ => result.map(drop),
        }
    }
}

impl Driver for Uring {
    fn add(&mut self, _lane: u32, _socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(())
    }

    fn remove(&mut self, _lane: u32, _socket: BorrowedFd<'_>) {}

    fn can_zero_copy(&self) -> bool {
        true
    }

    unsafe fn start(&mut self, token: Token, socket: RawFd, message: *mut libc::msghdr) {
        const QUIET: u32 = libc::MSG_NOSIGNAL as u32;
        let socket = types::Fd(socket);
        let entry = match (token.action, token.pin) {
            (Action::Receive, _) => opcode::RecvMsg::new(socket, message).build(),
            (Action::Send, None) => opcode::SendMsg::new(socket, message).flags(QUIET).build(),
            (Action::Send, Some(_)) => opcode::SendMsgZc::new(socket, message).flags(QUIET).build(),
            (Action::Watch, _) => opcode::PollAdd::new(socket, libc::POLLRDHUP as u32).build(),
        };
        self.backlog.push_back(entry.user_data(pack(token)));
    }

    fn cancel(&mut self, token: Token) {
        let target = pack(token);
        self.backlog
            .push_back(opcode::AsyncCancel::new(target).build().user_data(target | IS_CANCEL));
    }

    fn turn(&mut self, outcomes: &mut Outcomes) -> io::Result<bool> {
        if std::mem::take(&mut self.doorbell_armed) {
            self.ring.completion().disable_eventfd();
        }
        let mut busy = self.needs_enter();
        if busy {
            self.enter()?;
        }
        for entry in self.ring.completion() {
            busy = true;
            report(&entry, outcomes);
        }
        Ok(busy)
    }

    fn prepare_to_sleep(&mut self) -> bool {
        // It fails only if the doorbell has not rung.
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        self.ring.completion().enable_eventfd();
        self.doorbell_armed = true;
        // Only the first piece of deferred work rings, so run what came while the bell was off.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.enter().is_ok() && !self.needs_enter() && self.ring.completion().is_empty()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

fn report(entry: &cqueue::Entry, outcomes: &mut Outcomes) {
    let (token, result) = (unpack(entry.user_data()), entry.result());
    if entry.user_data() & IS_CANCEL != 0 {
        if result < 0 {
            outcomes.push((token, Outcome::Missed));
        }
        return;
    }
    if !cqueue::notif(entry.flags()) {
        let moved = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        outcomes.push((token, Outcome::Ended(moved)));
    }
    if token.pin.is_some() && !cqueue::more(entry.flags()) {
        outcomes.push((token, Outcome::Unpinned));
    }
}

fn pack(token: Token) -> u64 {
    let pin = token.pin.map_or(0, |pin| u64::from(pin) << 16 | IS_PINNING);
    u64::from(token.lane) << 32 | pin | token.action as u64
}

fn unpack(data: u64) -> Token {
    Token {
        lane: (data >> 32) as u32,
        action: Action::ALL[(data & 3) as usize],
        pin: (data & IS_PINNING != 0).then_some((data >> 16) as u16),
    }
}
