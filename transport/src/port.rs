//! One thread's lanes, of any link.

use std::collections::HashMap;
use std::fmt;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use rustix::event::EventfdFlags;

use crate::backend::{Backend, Context, sleep_on};
use crate::chunk::{Chunk, ChunkId};
use crate::error::{Error, ErrorKind, Result};
use crate::inbound::Inbound;
use crate::link::{Completion, LaneId, Link, LinkEvent, LinkKind};
use crate::pool::PoolId;
use crate::setup::Lane;
use crate::spin::Spinner;
use crate::staging::Staging;
use crate::transport::Transport;

/// How often to ask after copies on the GPU, which no descriptor signals.
const COPY_POLL_INTERVAL: Duration = Duration::from_micros(20);
/// How long a dropped port waits for the proof that its lanes are quiet, before it leaks.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

const STREAM: usize = 0;
const DIRECT: usize = 1;

/// The lanes, ring and completion queues of one thread.
///
/// It reads through [`Link`], and serves its peers' reads while it is polled. Dropping it fences
/// every lane, and leaks what cannot be proved quiet within about two seconds. It stays on the
/// thread that made it.
pub struct Port {
    context: Context,
    backends: [Option<Box<dyn Backend>>; 2],
    lanes: HashMap<LaneId, usize>,
    inbound: Inbound,
    events: Vec<LinkEvent>,
    in_flight: usize,
    waker: PortWaker,
    spinner: Spinner,
}

impl Port {
    pub(crate) fn new(transport: &Transport) -> Result<Self> {
        let staging = Staging::new(transport)?;
        Ok(Self {
            inbound: Inbound::new(staging.clone()),
            context: Context { transport: transport.0.clone(), staging },
            backends: [None, None],
            lanes: HashMap::new(),
            events: Vec::new(),
            in_flight: 0,
            waker: PortWaker::new()?,
            spinner: Spinner::new(Spinner::DEFAULT_LIMIT),
        })
    }

    /// Sets how long [`poll`](Link::poll) spins after the last work before it sleeps: 250 µs at first.
    /// It does not spin while other threads need the core.
    pub fn set_spin(&mut self, spin: Duration) {
        self.spinner = Spinner::new(spin);
    }

    /// A handle with which any thread can make [`poll`](Link::poll) return.
    pub fn waker(&self) -> PortWaker {
        self.waker.clone()
    }

    /// Takes over `lane`, with a socket connected to its other end and with nothing unread on it.
    ///
    /// # Errors
    /// If `id` is in use, or the kernel refuses. The lane is then closed, and no event follows.
    pub fn attach(&mut self, id: LaneId, lane: Lane, socket: TcpStream) -> Result<()> {
        if self.lanes.contains_key(&id) {
            return Err(Error::invalid(format!("lane id {} is in use", id.0)));
        }
        socket
            .set_nonblocking(true)
            .and_then(|()| socket.set_nodelay(true))
            .map_err(|cause| Error::os(ErrorKind::Connection, "set up a lane's socket", cause))?;
        let index = if lane.link == LinkKind::Tcp { STREAM } else { DIRECT };
        let backend = match &mut self.backends[index] {
            Some(backend) => backend,
            empty if index == STREAM => empty.insert(crate::tcp::open(self.context.clone())?),
            empty => empty.insert(crate::direct::open(self.context.clone())?),
        };
        backend.attach(id, lane, socket)?;
        self.lanes.insert(id, index);
        Ok(())
    }

    /// Lets go of a [withdrawn](Transport::withdraw) pool over the next polls, whatever the peers
    /// do. Reads of it that are under way fail, or their lanes are closed.
    pub fn revoke(&mut self, pool: PoolId) {
        for backend in self.backends.iter_mut().flatten() {
            backend.revoke(pool, &mut self.events);
        }
    }

    fn backend(&mut self, lane: LaneId) -> Option<(&mut dyn Backend, &mut Vec<LinkEvent>)> {
        let backend = self.backends[*self.lanes.get(&lane)?].as_deref_mut()?;
        Some((backend, &mut self.events))
    }

    fn forward(&mut self, lane: LaneId, chunk: Chunk) {
        match self.backend(lane) {
            Some((backend, events)) => backend.submit(lane, chunk, events),
            None => self.events.push(LinkEvent::Completed(chunk.id, Completion::Interrupted)),
        }
    }

    fn cancel_on_lane(&mut self, lane: LaneId, chunk: ChunkId) {
        if let Some((backend, events)) = self.backend(lane) {
            backend.cancel(lane, chunk, events);
        }
    }

    /// Hands out the free staging buffers, and takes back those of stalled lanes if need be.
    fn stage(&mut self) {
        while let Some((lane, chunk)) = self.inbound.next_staged() {
            self.forward(lane, chunk);
        }
        if self.inbound.recall_due().is_some() {
            for (lane, chunk) in self.inbound.recall(Instant::now()) {
                self.cancel_on_lane(lane, chunk);
            }
        }
    }

    /// One round of work. Returns whether there was any.
    fn turn(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        let mut busy = false;
        self.stage();
        for backend in self.backends.iter_mut().flatten() {
            busy |= backend.turn(&mut self.events);
        }
        let first = events.len();
        for event in self.events.drain(..) {
            busy = true;
            if let LinkEvent::Closed(lane, _) = &event {
                self.lanes.remove(lane);
            }
            self.inbound.filter(event, events);
        }
        self.inbound.turn(events);
        self.in_flight -= events[first..]
            .iter()
            .filter(|event| matches!(event, LinkEvent::Completed(..)))
            .count();
        busy | self.context.staging.turn() | (events.len() > first)
    }

    fn sleep(&mut self, mut until: Instant) {
        let due = self
            .backends
            .iter_mut()
            .flatten()
            .filter_map(|backend| backend.prepare_to_sleep())
            .chain(self.inbound.recall_due())
            .min();
        let now = Instant::now();
        until = due.map_or(until, |due| due.min(until));
        if self.context.staging.is_copying() {
            until = until.min(now + COPY_POLL_INTERVAL);
        }
        if until <= now || !self.waker.begin_sleep() {
            return;
        }
        let (waker, timeout) = (self.waker.fd(), until - now);
        let signalled = match &mut self.backends {
            [Some(stream), Some(direct)] => stream.sleep(&[waker, direct.fd()], timeout),
            [Some(only), None] | [None, Some(only)] => only.sleep(&[waker], timeout),
            [None, None] => sleep_on([waker], timeout),
        };
        self.waker.end_sleep(signalled);
    }
}

impl crate::sealed::Sealed for Port {}

impl Link for Port {
    fn submit(&mut self, lane: LaneId, chunk: Chunk) {
        self.in_flight += 1;
        if self.backend(lane).is_some_and(|(backend, _)| !backend.writes_in_place(lane, &chunk)) {
            self.inbound.push(lane, chunk);
        } else {
            self.forward(lane, chunk);
        }
    }

    fn cancel(&mut self, lane: LaneId, chunk: ChunkId) {
        self.inbound.cancel(chunk, &mut self.events);
        self.cancel_on_lane(lane, chunk);
    }

    fn fence(&mut self, lane: LaneId) {
        if let Some((backend, events)) = self.backend(lane) {
            backend.fence(lane, events);
        }
    }

    fn poll(&mut self, events: &mut Vec<LinkEvent>, deadline: Instant) {
        let known = events.len();
        loop {
            let busy = self.turn(events);
            let now = Instant::now();
            if busy {
                self.spinner.worked(now);
            }
            if self.waker.take() || events.len() > known || now >= deadline {
                return;
            }
            if !busy && !self.spinner.spin(now) {
                self.sleep(deadline);
            }
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        for lane in self.lanes.keys().copied().collect::<Vec<_>>() {
            self.fence(lane);
        }
        let deadline = Instant::now() + DRAIN_LIMIT;
        while (self.in_flight > 0 || self.context.staging.is_copying()) && Instant::now() < deadline
        {
            self.poll(&mut Vec::new(), deadline.min(Instant::now() + Duration::from_millis(1)));
        }
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port")
            .field("lanes", &self.lanes.len())
            .field("in_flight", &self.in_flight)
            .finish()
    }
}

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

/// Makes a [`Port`]'s current or next poll return. It costs a system call only if the port sleeps.
#[derive(Clone, Debug)]
pub struct PortWaker(Arc<(AtomicU8, OwnedFd)>);

impl PortWaker {
    fn new() -> Result<Self> {
        let fd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::os(ErrorKind::Unavailable, "create an eventfd", cause))?;
        Ok(Self(Arc::new((AtomicU8::new(AWAKE), fd))))
    }

    /// Wakes the port.
    pub fn wake(&self) {
        if self.0.0.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            // It can only fail with the counter full, and then the port wakes anyway.
            let _ = rustix::io::write(self.fd(), &1u64.to_ne_bytes());
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }

    fn shift(&self, from: u8, to: u8) -> bool {
        self.0.0.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    fn take(&self) -> bool {
        self.shift(WOKEN, AWAKE)
    }

    fn begin_sleep(&self) -> bool {
        self.shift(AWAKE, ASLEEP)
    }

    fn end_sleep(&self, signalled: bool) {
        self.shift(ASLEEP, AWAKE);
        if signalled {
            let _ = rustix::io::read(self.fd(), &mut [0; 8]);
        }
    }
}
