//! The devices and pools that a process's ports share.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::link::LinkKind;
use crate::memory::Memory;
use crate::options::Options;
use crate::pool::{Directory, Pool};
use crate::port::Port;
use crate::registration::Registration;
use crate::staging::Pinning;
use crate::{local, rdma};

/// The links that this host has, and the memory registered with them. Clones share it.
///
/// It starts no thread. Its methods may block, so keep them off threads that poll a [`Port`].
#[derive(Clone)]
pub struct Transport(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) options: Options,
    pub(crate) directory: Arc<Directory>,
    pub(crate) reaper: Reaper,
    pub(crate) pinning: Pinning,
    /// Each is the reason instead, if the link is not in use.
    pub(crate) local: Result<local::Host>,
    pub(crate) rdma: Result<rdma::Fabric>,
}

/// Drops things whose destructors may block.
#[derive(Clone)]
pub(crate) struct Reaper(Arc<dyn Fn(Box<dyn Send>) + Send + Sync>);

impl Reaper {
    pub(crate) fn dispose(&self, remains: impl Send + 'static) {
        (self.0)(Box::new(remains));
    }

    pub(crate) fn guard<T: Send>(&self, value: T) -> Reaped<T> {
        Reaped { value: ManuallyDrop::new(value), reaper: self.clone() }
    }
}

/// A value that goes to the reaper when it is dropped.
pub(crate) struct Reaped<T: Send + 'static> {
    value: ManuallyDrop<T>,
    reaper: Reaper,
}

impl<T: Send> Deref for Reaped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send> DerefMut for Reaped<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Send> Drop for Reaped<T> {
    fn drop(&mut self) {
        // SAFETY: the value is not used again.
        self.reaper.dispose(unsafe { ManuallyDrop::take(&mut self.value) });
    }
}

impl Shared {
    /// Whether this end can use `link`, and why not.
    pub(crate) fn offers(&self, link: LinkKind) -> Result<()> {
        match link {
            LinkKind::Tcp => self.options.allows(link),
            LinkKind::Local => self.local().map(drop),
            LinkKind::Rdma => self.rdma().map(drop),
        }
    }

    pub(crate) fn local(&self) -> Result<&local::Host> {
        self.local.as_ref().map_err(Error::clone)
    }

    pub(crate) fn rdma(&self) -> Result<&rdma::Fabric> {
        self.rdma.as_ref().map_err(Error::clone)
    }
}

impl Transport {
    /// Opens the links that `options` allow.
    ///
    /// # Errors
    /// If an option is invalid, or a link that was asked for by name is unavailable.
    pub fn new(options: Options) -> Result<Self> {
        Self::with_reaper(options, drop)
    }

    /// Like [`new`](Self::new), but whatever may block when dropped (a registration, a queue pair,
    /// the owner of foreign memory) is passed to `reaper`, to be dropped on another thread.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_reaper(
        options: Options,
        reaper: impl Fn(Box<dyn Send>) + Send + Sync + 'static,
    ) -> Result<Self> {
        options.check()?;
        let reaper = Reaper(Arc::new(reaper));
        let transport = Self(Arc::new(Shared {
            local: options.allows(LinkKind::Local).and_then(|()| local::Host::new(reaper.clone())),
            rdma: (options.allows(LinkKind::Rdma))
                .and_then(|()| rdma::Fabric::open(&options, reaper.clone())),
            options,
            directory: Arc::default(),
            reaper,
            pinning: Pinning::default(),
        }));
        if let Some(link) = transport.0.options.link {
            transport.0.offers(link)?;
        }
        Ok(transport)
    }

    /// Says in one line how `link` would run here.
    ///
    /// # Errors
    /// If it cannot, with the reason and the remedy.
    pub fn describe(&self, link: LinkKind) -> Result<String> {
        self.0.options.allows(link)?;
        Ok(match link {
            LinkKind::Tcp => crate::tcp::describe(&self.0.options),
            LinkKind::Local => self.0.local()?.describe(),
            LinkKind::Rdma => self.0.rdma()?.describe(),
        })
    }

    /// Registers `regions`, with a table of `slots` to lease. GPU memory can take seconds.
    ///
    /// # Errors
    /// If a limit is exceeded, two regions overlap, or a device refuses the memory.
    pub fn register(&self, regions: Vec<Memory>, slots: u32) -> Result<Pool> {
        check_pool(&regions, slots)?;
        let shared = &self.0;
        if let Some(device) = regions.iter().find_map(Memory::device) {
            shared.pinning.enable(device)?;
        }
        let registration = Registration::new(shared, &regions)?;
        Pool::new(regions, registration, slots, &shared.directory, shared.reaper.clone())
    }

    /// Stops serving `pool`. To let go of what is being sent from it at the moment, follow up with
    /// [`Port::revoke`] on each port.
    pub fn withdraw(&self, pool: &Pool) {
        self.0.directory.remove(pool.id());
    }

    /// Makes a port for the calling thread.
    ///
    /// # Errors
    /// If memory or descriptors have run out.
    pub fn port(&self) -> Result<Port> {
        Port::new(self)
    }
}

fn check_pool(regions: &[Memory], slots: u32) -> Result<()> {
    if !(1..=Pool::MAX_REGIONS).contains(&regions.len()) {
        return Err(Error::invalid(format!(
            "a pool has 1 to {} regions, not {}",
            Pool::MAX_REGIONS,
            regions.len()
        )));
    }
    if slots > Pool::MAX_SLOTS {
        return Err(Error::invalid(format!(
            "a pool has at most {} blocks, not {slots}",
            Pool::MAX_SLOTS
        )));
    }
    let mut by_address: Vec<_> = regions.iter().enumerate().collect();
    by_address.sort_by_key(|(_, region)| region.address());
    for pair in by_address.windows(2) {
        let ((first, low), (second, high)) = (pair[0], pair[1]);
        if low.address() + low.len() as u64 > high.address() {
            return Err(Error::invalid(format!(
                "regions {first} and {second} overlap; register each byte once"
            )));
        }
    }
    Ok(())
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").field("options", &self.0.options).finish_non_exhaustive()
    }
}
