//! What registering a pool with the devices yields.

use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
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
}

/// A pool's standing with the devices. Dropping it deregisters.
#[derive(Default)]
pub(crate) struct Registration {
    affinity: Affinity,
    gpu_path: Option<(GpuPath, String)>,
}

impl Registration {
    pub(crate) fn new(transport: &Shared, regions: &[Memory]) -> Result<Self> {
        if regions.iter().all(|region| region.device().is_none()) {
            return Ok(Self::default());
        }
        let reason = "the rdma link is not in use";
        if transport.options.require_gpu_direct {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("GPUDirect was required, but {reason}"),
            ));
        }
        Ok(Self {
            affinity: Affinity(Affinity::ON_DEVICE),
            gpu_path: Some((GpuPath::Staged, reason.into())),
        })
    }

    pub(crate) fn affinity(&self) -> Affinity {
        self.affinity
    }

    pub(crate) fn gpu_path(&self) -> Option<(GpuPath, &str)> {
        self.gpu_path.as_ref().map(|(path, reason)| (*path, reason.as_str()))
    }
}
