//! The engine: one per worker process or rank.

use std::borrow::Borrow;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use kvferry_transport::{Memory, Transport};

use crate::address::Address;
use crate::builder::EngineBuilder;
use crate::cache::{self, Cache};
use crate::error::{Error, ErrorKind, Result};
use crate::hub::Hub;
use crate::id::TransferId;
use crate::layout::Layout;
use crate::limits;
use crate::session::check_consumer;
use crate::snapshot::Snapshot;
use crate::status::Ending;
use crate::sync::{Mutex, lock};

/// How long dropping the last handle waits for the threads, which go on by themselves after that.
const DROP_TIMEOUT: Duration = Duration::from_secs(3);

/// Owns the threads and connections behind some caches. Clones share it.
///
/// Its threads are fixed in number, whatever the peers and sessions, and do all the work: nothing
/// has to be polled for transfers to move or memory to come back. It runs until
/// [`shutdown`](Self::shutdown), or until it and all its caches and sessions are dropped. That last
/// drop waits for the threads, normally for a millisecond or so.
///
/// A forked child must not use an engine, cache or session that it inherits. It may keep or drop them.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    hub: Arc<Hub>,
    transport: Transport,
    local_addr: Option<SocketAddr>,
    caches: Mutex<Vec<Weak<cache::Shared>>>,
}

impl Engine {
    /// Starts on the settings of an engine, all of which have defaults.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::new()
    }

    pub(crate) fn new(hub: Arc<Hub>, transport: Transport, local_addr: Option<SocketAddr>) -> Self {
        Self(Arc::new(Shared { hub, transport, local_addr, caches: Mutex::new(Vec::new()) }))
    }

    /// The address that the engine listens on, with the real port if 0 was asked for. If it is a
    /// wildcard such as `0.0.0.0`, give peers one of the host's own addresses with that port.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.local_addr
    }

    /// Makes a cache of `regions`, in the order in which `layout` numbers them. With GPU memory or
    /// RDMA this can take seconds.
    ///
    /// # Errors
    /// If the layout overflows a region or overlaps itself, a region is longer than its dense tensor,
    /// a device refuses the memory, or the engine has shut down.
    pub fn register(
        &self,
        layout: impl Borrow<Layout>,
        regions: impl IntoIterator<Item = Memory>,
    ) -> Result<Cache> {
        let cache = Cache::register(self, layout.borrow(), regions.into_iter().collect())?;
        let mut caches = lock(&self.0.caches);
        caches.retain(|cache| cache.strong_count() > 0);
        let is_full = caches.len() >= limits::CACHES;
        caches.push(cache.downgrade());
        drop(caches);
        if is_full {
            let message =
                format!("an engine has at most {} caches; drop one first", limits::CACHES);
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        // After it is listed, so that a concurrent shutdown either closes it or is seen here.
        self.hub().run(|machine| machine.check_running()).map(|()| cache)
    }

    /// Makes a cache in fresh, zeroed host memory.
    ///
    /// # Errors
    /// As for [`register`](Self::register), and if memory has run out.
    pub fn allocate(&self, layout: impl Borrow<Layout>) -> Result<Cache> {
        let regions =
            layout.borrow().region_bytes()?.into_iter().map(|bytes| Memory::host(bytes.max(1)));
        self.register(layout, regions.collect::<Result<Vec<_>, _>>()?)
    }

    /// Aborts every session with this id, as [`Session::abort`](crate::Session::abort) does, and
    /// returns how each live one ended. A session that starts with the id later ends at once, and so
    /// does a receiver that asks for it. Other attempts of the same name are other ids.
    ///
    /// Decode has no prefill address before its session starts. For a request that will never get
    /// one, call [`decline`](Self::decline).
    pub fn abort(&self, id: impl Into<TransferId>) -> Vec<Ending> {
        let id = id.into();
        if id.check().is_err() {
            return Vec::new();
        }
        let cells = self.hub().run(|machine| machine.abort_id(&id));
        cells.iter().map(|cell| cell.ending()).collect()
    }

    /// Tells the prefill ranks at `peers` that decode will never fetch `id`, so that they free its
    /// blocks, or never hold them. It waits for nothing.
    ///
    /// # Errors
    /// If the id or an address is invalid, or the engine has shut down.
    pub fn decline(
        &self,
        id: impl Into<TransferId>,
        peers: impl IntoIterator<Item = impl fmt::Display>,
    ) -> Result<()> {
        self.decline_as(0, id, peers)
    }

    /// Like [`decline`](Self::decline), for one of several [consumers](crate::SendBuilder::consumers).
    ///
    /// # Errors
    /// As for [`decline`](Self::decline).
    pub fn decline_as(
        &self,
        consumer: u32,
        id: impl Into<TransferId>,
        peers: impl IntoIterator<Item = impl fmt::Display>,
    ) -> Result<()> {
        let (id, peers) = (id.into(), Address::parse_peers(peers)?);
        id.check()?;
        check_consumer(consumer)?;
        self.hub().run(|machine| machine.decline(&id, consumer, peers))
    }

    /// Lists each session with its phase, its age and what it waits for, and each peer with its
    /// link. It takes time in proportion to the sessions, so it is for diagnosis, not for polling.
    pub fn snapshot(&self) -> Snapshot {
        self.hub().run(|machine| machine.snapshot())
    }

    /// Fails every session and tells its peers, [closes](Cache::close) every cache, and stops the
    /// threads.
    ///
    /// # Errors
    /// [`StillInUse`](ErrorKind::StillInUse), naming whatever is still unsafe after `timeout`.
    /// Clean-up goes on, and the call may be repeated.
    pub fn shutdown(&self, timeout: Duration) -> Result<()> {
        let began = Instant::now();
        self.0.fail_sessions();
        let caches: Vec<_> = lock(&self.0.caches).iter().filter_map(Weak::upgrade).collect();
        caches.iter().for_each(|cache| cache.begin_close());
        let stopped = self.hub().driver().stop(timeout);
        let freed = caches
            .iter()
            .map(|cache| cache.wait_until_freed(timeout.saturating_sub(began.elapsed())));
        let mut problems: Vec<_> =
            freed.filter_map(|freed| Some(freed.err()?.to_string())).collect();
        if !stopped {
            problems.push(format!("the engine's threads did not stop within {timeout:?}"));
        }
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::StillInUse, problems.join("; ")))
        }
    }

    pub(crate) fn check_listening(&self) -> Result<()> {
        let message = "an engine that sends must be reachable; build it with `listen`";
        self.0.local_addr.map(drop).ok_or_else(|| Error::invalid(message))
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    pub(crate) fn transport(&self) -> &Transport {
        &self.0.transport
    }
}

impl Shared {
    fn fail_sessions(&self) {
        self.hub.run(|machine| {
            machine.shut_down(&Error::new(ErrorKind::Closed, "the engine was shut down"))
        });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.hub.is_inherited() {
            self.fail_sessions();
            self.hub.driver().stop(DROP_TIMEOUT);
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("local_addr", &self.0.local_addr).finish_non_exhaustive()
    }
}
