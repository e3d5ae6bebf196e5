//! A registered KV cache, from which sessions start.

mod access;
mod block_pool;
mod handed;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, PoisonError, Weak};
use std::time::Duration;

use bytes::Bytes;
use kvferry_transport::{Access, Affinity, GpuPath, Lease, Memory, Pool, PoolId, Release};

pub use self::access::Page;
pub use self::block_pool::{Allocation, BlockPool};
use self::handed::Handed;
use crate::address::Address;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::hub::Hub;
use crate::id::TransferId;
use crate::layout::{Blocks, Extent, Geometry, Layout};
use crate::session::{RecvBuilder, SendBuilder};
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{Milestone, RwLock};

/// One worker's KV cache: a [`Layout`] over registered memory. Clones share it.
///
/// The caller keeps its own allocator and names blocks by id; a session leases them until its
/// release. Any number of sends may share a block. A receive has its blocks to itself.
///
/// The memory is freed, or its owner dropped, once the cache is [closed](Self::close) or its last
/// handle and session are gone, and never while a device can touch it.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

pub(crate) struct Shared {
    card: Arc<CacheCard>,
    gpu_path: Option<(GpuPath, String)>,
    /// Accessors hold it shared, and whoever takes a lease exclusively, so the two never overlap.
    open: RwLock<Option<Open>>,
    freed: Milestone,
    engine: Engine,
}

struct Open {
    pool: Pool,
    handed: Handed,
}

/// What the state machine knows of a cache. It keeps no memory alive.
pub(crate) struct CacheCard {
    pub(crate) pool: PoolId,
    pub(crate) affinity: Affinity,
    pub(crate) geometry: Arc<Geometry>,
    pub(crate) encoded_geometry: Bytes,
    closed: AtomicBool,
}

impl CacheCard {
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }
}

impl Cache {
    pub(crate) fn register(engine: &Engine, layout: &Layout, regions: Vec<Memory>) -> Result<Self> {
        let geometry =
            Arc::new(layout.validate(&regions.iter().map(Memory::len).collect::<Vec<_>>())?);
        let pool = engine.transport().register(regions, geometry.slots())?;
        let (witness, freed) = Milestone::new();
        pool.keep_until_freed(witness);
        let mut encoded = Vec::new();
        geometry.encode(&mut encoded);
        let card = CacheCard {
            pool: pool.id(),
            affinity: pool.affinity(),
            geometry,
            encoded_geometry: encoded.into(),
            closed: AtomicBool::new(false),
        };
        Ok(Self(Arc::new(Shared {
            card: Arc::new(card),
            gpu_path: pool.gpu_path().map(|(path, reason)| (path, reason.into())),
            open: RwLock::new(Some(Open { pool, handed: Handed::default() })),
            freed,
            engine: engine.clone(),
        })))
    }

    /// Prepares to offer `blocks`, all layers of them, to whoever asks for `id`. They must not change
    /// until the session is released.
    pub fn send(&self, id: impl Into<TransferId>, blocks: impl Into<Blocks>) -> SendBuilder {
        SendBuilder::new(self.clone(), id.into(), Some(blocks.into()))
    }

    /// Prepares a send whose blocks come later, by [`push`](crate::SendSession::push), so that they
    /// can leave while prefill is still computing.
    pub fn send_later(&self, id: impl Into<TransferId>) -> SendBuilder {
        SendBuilder::new(self.clone(), id.into(), None)
    }

    /// Prepares to fetch `id` into `blocks`. `peers` is the `host:port` of every prefill rank, in
    /// the same order on each decode rank.
    pub fn recv(
        &self,
        id: impl Into<TransferId>,
        peers: impl IntoIterator<Item = impl fmt::Display>,
        blocks: impl Into<Blocks>,
    ) -> RecvBuilder {
        RecvBuilder::new(self.clone(), id.into(), Address::parse_peers(peers), Some(blocks.into()))
    }

    /// Prepares a receive whose blocks come later, by [`supply`](crate::RecvSession::supply).
    /// Meanwhile it holds no memory, and hears of any failure at prefill.
    pub fn recv_later(
        &self,
        id: impl Into<TransferId>,
        peers: impl IntoIterator<Item = impl fmt::Display>,
    ) -> RecvBuilder {
        RecvBuilder::new(self.clone(), id.into(), Address::parse_peers(peers), None)
    }

    /// How the cache's GPU memory reaches the network, and why. `None` for host memory.
    pub fn gpu_path(&self) -> Option<(GpuPath, &str)> {
        self.0.gpu_path.as_ref().map(|(path, reason)| (*path, reason.as_str()))
    }

    /// Fails the cache's sessions, stops all access to its memory, deregisters it and frees it.
    ///
    /// # Errors
    /// [`StillInUse`](ErrorKind::StillInUse), naming what holds the memory, if it is not free within
    /// `timeout`. Clean-up goes on, and the call may be repeated.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        self.0.begin_close();
        self.0.wait_until_freed(timeout)
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        self.0.engine.hub()
    }

    pub(crate) fn card(&self) -> &Arc<CacheCard> {
        &self.0.card
    }

    #[cfg(any(test, feature = "__internals"))]
    pub(crate) fn pool(&self) -> Result<Pool> {
        self.with_open(|open| Ok(open.pool.clone()))
    }

    pub(crate) fn downgrade(&self) -> Weak<Shared> {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn lease_source(&self, extents: &[Extent], layers: &Range<u32>) -> Result<Lease> {
        let slots = self.card().geometry.slots_of(extents);
        let mut open = self.0.open.write().unwrap_or_else(PoisonError::into_inner);
        let open = open.as_mut().ok_or_else(Error::cache_closed)?;
        let alive = Arc::new(());
        let witness = Arc::downgrade(&alive);
        let lease = open.pool.lease(slots, Access::Shared, move |_| drop(alive))?;
        open.handed.note(&witness, extents, layers);
        Ok(lease)
    }

    pub(crate) fn lease_destination(
        &self,
        extents: &[Extent],
        on_release: impl FnOnce(Release) + Send + Sync + 'static,
    ) -> Result<Lease> {
        let slots = self.card().geometry.slots_of(extents);
        let open = self.0.open.write().unwrap_or_else(PoisonError::into_inner);
        Ok(open.as_ref().ok_or_else(Error::cache_closed)?.pool.lease(
            slots,
            Access::Exclusive,
            on_release,
        )?)
    }

    fn with_open<T>(&self, action: impl FnOnce(&Open) -> Result<T>) -> Result<T> {
        let open = self.0.open.read().unwrap_or_else(PoisonError::into_inner);
        action(open.as_ref().ok_or_else(Error::cache_closed)?)
    }
}

impl Shared {
    pub(crate) fn begin_close(&self) {
        self.card.closed.store(true, Ordering::Release);
        let hub = self.engine.hub();
        // Sessions first, so that receivers hear the cause before their reads are refused.
        hub.run(|machine| machine.close_cache(self.card.pool));
        let open = self.open.write().unwrap_or_else(PoisonError::into_inner).take();
        open.inspect(|open| hub.driver().withdraw(&open.pool));
    }

    pub(crate) fn wait_until_freed(&self, timeout: Duration) -> Result<()> {
        if self.freed.is_reached_within(timeout) {
            return Ok(());
        }
        let holders = self.engine.hub().run(|machine| machine.holders_of(self.card.pool));
        let message = format!("the cache's memory is not safe to free yet: {holders}");
        Err(Error::new(ErrorKind::StillInUse, message))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.engine.hub().is_inherited() {
            std::mem::forget(std::mem::replace(&mut self.open, RwLock::new(None)));
        } else {
            self.begin_close();
        }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("blocks", &self.card().geometry.slots())
            .field("layers", &self.card().geometry.layers())
            .field("closed", &self.card().is_closed())
            .finish_non_exhaustive()
    }
}
