//! Links on which the receiver reads the sender's memory itself: `rdma` and `local`.

mod channel;
pub(crate) mod message;
pub(crate) mod pieces;
pub(crate) mod reader;
mod reading;
mod serving;

use std::collections::{HashMap, VecDeque};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;

use self::channel::Channel;
use self::reading::Reading;
use self::serving::Serving;
use crate::backend::{Backend, Context};
use crate::chunk::{Chunk, ChunkId};
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Completion, LaneId, LinkEvent};
use crate::pool::PoolId;
use crate::setup::{Lane, Means, Role};
use crate::{local, rdma};

/// How soon an idle port tells readers of a pool that was dropped without being revoked.
const RETRACT_INTERVAL: Duration = Duration::from_secs(1);
/// The epoll token of all devices' asynchronous events. A lane's is its key, with [`DEVICE`] or not.
const FABRIC: u64 = u64::MAX;
const DEVICE: u64 = 1 << 62;

/// One end of a lane.
trait End {
    fn channel(&mut self) -> &mut Channel;

    fn device_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn wake_device(&mut self) {}

    fn writes_in_place(&self, _chunk: &Chunk) -> bool {
        true
    }

    /// Not called once the lane is closed.
    fn submit(&mut self, chunk: Chunk, events: &mut Vec<LinkEvent>);

    fn cancel(&mut self, chunk: ChunkId, events: &mut Vec<LinkEvent>);

    /// Takes back the descriptions of pools that are gone. Returns whether there were any.
    fn retract(&mut self, _is_gone: &dyn Fn(PoolId) -> bool) -> bool {
        false
    }

    /// Returns whether there was work. An error closes the lane.
    fn turn(&mut self, events: &mut Vec<LinkEvent>) -> Result<bool>;

    /// Called once. Turns go on until the end is idle.
    fn close(&mut self, events: &mut Vec<LinkEvent>);

    /// Whether it needs no turn until its socket is ready or a chunk is submitted.
    fn is_idle(&self) -> bool;

    fn prepare_to_sleep(&mut self) -> Option<Instant>;
}

struct Entry {
    id: LaneId,
    end: Box<dyn End>,
    alarm: Option<Arc<rdma::Alarm>>,
    open: bool,
    scheduled: bool,
}

struct Direct {
    context: Context,
    epoll: OwnedFd,
    lanes: Slab<Entry>,
    open_lanes: HashMap<LaneId, usize>,
    /// The lanes that get turns, so that idle ones cost nothing.
    scheduled: VecDeque<usize>,
    removals_seen: u64,
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Backend>> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|cause| Error::os(ErrorKind::Unavailable, "create an epoll instance", cause))?;
    for fd in context.transport.rdma.iter().flat_map(rdma::Fabric::event_fds) {
        watch(&epoll, fd, FABRIC, EventFlags::IN)?;
    }
    Ok(Box::new(Direct {
        context,
        epoll,
        lanes: Slab::new(),
        open_lanes: HashMap::new(),
        scheduled: VecDeque::new(),
        removals_seen: 0,
    }))
}

fn watch(epoll: &OwnedFd, fd: BorrowedFd<'_>, token: u64, interest: EventFlags) -> Result<()> {
    epoll::add(epoll, fd, EventData::new_u64(token), interest | EventFlags::ET)
        .map_err(|cause| Error::os(ErrorKind::Exhausted, "watch a descriptor", cause))
}

fn unknown_pool(pool: PoolId) -> Error {
    let why = format!("pool {:#x} is unknown to the sender, or was withdrawn", pool.0);
    Error::new(ErrorKind::Protocol, why)
}

impl Direct {
    fn schedule(&mut self, key: usize) {
        if !std::mem::replace(&mut self.lanes[key].scheduled, true) {
            self.scheduled.push_back(key);
        }
    }

    fn collect_readiness(&mut self) {
        let mut buffer = [const { MaybeUninit::uninit() }; 64];
        let no_wait = Timespec::default();
        // It fails only on a signal, and then the next turn finds the same events.
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut buffer, Some(&no_wait)) else { return };
        for token in ready.iter().map(|event| event.data.u64()) {
            let key = (token & !DEVICE) as usize;
            if token == FABRIC {
                self.context.transport.rdma.iter().for_each(rdma::Fabric::handle_events);
            } else if let Some(entry) = self.lanes.get_mut(key) {
                if token & DEVICE == 0 {
                    entry.end.channel().mark_ready();
                } else {
                    entry.end.wake_device();
                }
                self.schedule(key);
            }
        }
    }

    fn retract(&mut self, is_gone: &dyn Fn(PoolId) -> bool, events: &mut Vec<LinkEvent>) {
        let told: Vec<_> = (self.lanes.iter_mut())
            .filter_map(|(key, entry)| entry.end.retract(is_gone).then_some(key))
            .collect();
        for key in told {
            self.schedule(key);
            if let Err(error) = self.lanes[key].end.channel().flush() {
                self.close(key, error, events);
            }
        }
    }

    fn close(&mut self, key: usize, reason: Error, events: &mut Vec<LinkEvent>) {
        let entry = &mut self.lanes[key];
        if !std::mem::replace(&mut entry.open, false) {
            return;
        }
        let reason = entry.alarm.take().and_then(|alarm| alarm.reason()).unwrap_or(reason);
        tracing::debug!(lane = entry.id.0, %reason, "lane closed");
        self.open_lanes.remove(&entry.id);
        events.push(LinkEvent::Closed(entry.id, reason));
        // It can only fail if the socket is not being watched.
        let _ = epoll::delete(&self.epoll, entry.end.channel().fd());
        entry.end.channel().close();
        entry.end.close(events);
        self.schedule(key);
    }

    fn remove(&mut self, key: usize) {
        if let Some(fd) = self.lanes.remove(key).end.device_fd() {
            // The reaper closes it, and may be late.
            let _ = epoll::delete(&self.epoll, fd);
        }
    }
}

impl Backend for Direct {
    fn attach(&mut self, id: LaneId, lane: Lane, socket: TcpStream) -> Result<()> {
        let (context, socket) = (self.context.clone(), Arc::new(socket));
        let alarm = match &lane.means {
            Means::Rdma(connection) if !connection.belongs_to(&context.transport) => {
                return Err(Error::invalid("the lane was made by another transport"));
            }
            Means::Rdma(connection) => Some(connection.alarm_through(&socket)?),
            _ => None,
        };
        let channel = Channel::new(socket);
        let mut end: Box<dyn End> = match (lane.means, lane.role) {
            (Means::Rdma(connection), Role::Reader) => {
                Box::new(Reading::new(channel, rdma::Requester::new(connection)))
            }
            (Means::Rdma(connection), Role::Server) => {
                Box::new(Serving::new(channel, context, Some(connection)))
            }
            (Means::Local(peer), _) => Box::new(Reading::new(channel, local::Copier::new(peer))),
            (Means::Socket, _) => Box::new(Serving::new(channel, context, None)),
        };
        let key = self.lanes.vacant_key();
        watch(&self.epoll, end.channel().fd(), key as u64, EventFlags::IN | EventFlags::OUT)?;
        if let Some(fd) = end.device_fd() {
            watch(&self.epoll, fd, key as u64 | DEVICE, EventFlags::IN)?;
        }
        self.lanes.insert(Entry { id, end, alarm, open: true, scheduled: false });
        self.open_lanes.insert(id, key);
        self.schedule(key);
        Ok(())
    }

    fn writes_in_place(&self, lane: LaneId, chunk: &Chunk) -> bool {
        self.open_lanes.get(&lane).is_none_or(|&key| self.lanes[key].end.writes_in_place(chunk))
    }

    fn submit(&mut self, lane: LaneId, chunk: Chunk, events: &mut Vec<LinkEvent>) {
        let Some(&key) = self.open_lanes.get(&lane) else {
            return events.push(LinkEvent::Completed(chunk.id, Completion::Interrupted));
        };
        self.lanes[key].end.submit(chunk, events);
        self.schedule(key);
    }

    fn cancel(&mut self, lane: LaneId, chunk: ChunkId, events: &mut Vec<LinkEvent>) {
        if let Some(&key) = self.open_lanes.get(&lane) {
            self.lanes[key].end.cancel(chunk, events);
            self.schedule(key);
        }
    }

    fn fence(&mut self, lane: LaneId, events: &mut Vec<LinkEvent>) {
        if let Some(&key) = self.open_lanes.get(&lane) {
            self.close(key, Error::new(ErrorKind::Connection, "the lane was fenced"), events);
        }
    }

    fn revoke(&mut self, pool: PoolId, events: &mut Vec<LinkEvent>) {
        self.retract(&|described| described == pool, events);
    }

    fn turn(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        let removals = self.context.transport.directory.removals();
        if std::mem::replace(&mut self.removals_seen, removals) != removals {
            let directory = self.context.transport.directory.clone();
            self.retract(&|pool| directory.get(pool).is_none(), events);
        }
        self.collect_readiness();
        let mut busy = false;
        for _ in 0..self.scheduled.len() {
            // It stays listed during its turn, or a panic in a release would strand the lane.
            let Some(&key) = self.scheduled.front() else { break };
            let lane_busy = self.lanes[key].end.turn(events).unwrap_or_else(|error| {
                self.close(key, error, events);
                true
            });
            self.scheduled.pop_front();
            busy |= lane_busy;
            let entry = &mut self.lanes[key];
            if (lane_busy && entry.open) || !entry.end.is_idle() {
                self.scheduled.push_back(key);
            } else if entry.open {
                entry.scheduled = false;
            } else {
                self.remove(key);
            }
        }
        // Lanes take turns at being first, which is what decides who gets a scarce buffer.
        self.scheduled.rotate_left(self.scheduled.len().min(1));
        busy
    }

    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        let due = self.scheduled.iter().filter_map(|&key| self.lanes[key].end.prepare_to_sleep());
        let due = due.min();
        let retract = (!self.lanes.is_empty()).then(|| Instant::now() + RETRACT_INTERVAL);
        due.into_iter().chain(retract).min()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        let mut events = Vec::new();
        for lane in self.open_lanes.keys().copied().collect::<Vec<_>>() {
            self.fence(lane, &mut events);
        }
        // Each fence ends within its own limit, with proof or with a leak.
        while !self.lanes.is_empty() {
            if !self.turn(&mut events) && !self.lanes.is_empty() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
