//! What registering a pool with the devices yields.

use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::options::MAX_RAILS;
use crate::rdma::Registered;
use crate::transport::Shared;

/// How GPU memory reaches the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GpuPath {
    /// GPUDirect RDMA, through a dma-buf.
    DmaBuf,
    /// GPUDirect RDMA, through the nvidia-peermem module.
    PeerMemory,
    /// Copies through pinned host buffers.
    Staged,
}

/// Where a pool sits: on the host or a GPU, and near which NICs. Send it to peers as a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affinity(pub u64);

impl Affinity {
    const ON_DEVICE: u64 = 1 << 63;

    pub(crate) fn on_device(self) -> bool {
        self.0 & Self::ON_DEVICE != 0
    }

    /// The nearest among the first `rails` RDMA rails, which have a bit each; all if none is marked.
    pub(crate) fn nearest(self, rails: usize) -> Vec<usize> {
        let all = 0..rails.min(MAX_RAILS);
        let marked: Vec<_> = all.clone().filter(|rail| self.0 >> rail & 1 != 0).collect();
        if marked.is_empty() { all.collect() } else { marked }
    }
}

/// A pool's standing with the devices. Dropping it deregisters.
#[derive(Default)]
pub(crate) struct Registration {
    affinity: Affinity,
    gpu_path: Option<(GpuPath, String)>,
    /// One region on each GPU that a NIC writes to.
    gpu_regions: Vec<usize>,
    rdma: Registered,
}

impl Registration {
    pub(crate) fn new(transport: &Shared, regions: &[Memory]) -> Result<Self> {
        let mut registration = Self::default();
        if let Ok(fabric) = &transport.rdma {
            registration.rdma = fabric.register_host(regions)?;
        }
        let mut gpus: Vec<_> = regions
            .iter()
            .enumerate()
            .filter_map(|(at, region)| Some((at, region.device()?)))
            .collect();
        gpus.sort_by_key(|(_, memory)| memory.ordinal());
        gpus.dedup_by_key(|(_, memory)| memory.ordinal());
        if gpus.is_empty() {
            return Ok(registration);
        }
        registration.affinity = Affinity(Affinity::ON_DEVICE);
        let direct = transport.rdma().and_then(|fabric| {
            for rail in gpus.iter().flat_map(|(_, gpu)| fabric.nearest(gpu.pci_address())) {
                registration.affinity.0 |= 1 << rail;
            }
            registration.rdma.add_gpu_regions(regions)
        });
        registration.gpu_path = Some(match direct {
            Ok(path) => {
                registration.gpu_regions = gpus.iter().map(|&(region, _)| region).collect();
                path
            }
            Err(reason) if transport.options.require_gpu_direct => {
                let why = format!("GPUDirect was required, but {reason}");
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
            Err(reason) => (GpuPath::Staged, reason.to_string()),
        });
        Ok(registration)
    }

    pub(crate) fn affinity(&self) -> Affinity {
        self.affinity
    }

    pub(crate) fn gpu_path(&self) -> Option<(GpuPath, &str)> {
        self.gpu_path.as_ref().map(|(path, reason)| (*path, reason.as_str()))
    }

    pub(crate) fn rdma(&self) -> &Registered {
        &self.rdma
    }

    /// Makes what NICs have written to the pool's `regions` visible to kernels.
    pub(crate) fn flush_rdma_writes(&self, regions: &[Memory]) -> Result<()> {
        let mut gpus = self.gpu_regions.iter().filter_map(|&region| regions[region].device());
        gpus.try_for_each(|gpu| gpu.flush_rdma_writes())
    }
}
