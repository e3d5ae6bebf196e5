//! Registered memory, leases and cancellable reads over RDMA verbs, io_uring and shared memory.
#![allow(dead_code)]

mod backend;
mod chunk;
mod cuda;
mod direct;
mod error;
mod inbound;
mod lease;
mod link;
mod memory;
mod options;
mod pool;
mod port;
mod registration;
mod route;
mod setup;
mod staging;
mod sync;
mod tcp;
mod topology;
mod transport;
mod wire;

#[cfg(not(feature = "internals"))]
mod sealed {
    pub trait Sealed {}
}
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod sealed {
    pub trait Sealed {}
}

pub use chunk::{Chunk, ChunkId, Place, Run};
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use cuda::internals as cuda_internals;
pub use cuda::{CudaEvent, Gpu};
pub use error::{Error, ErrorKind};
pub use lease::{Access, Lease, Release, SlotState};
pub use link::{Completion, LaneId, Link, LinkEvent, LinkKind};
pub use memory::Memory;
pub use options::{Options, RdmaRail};
pub use pool::{Pool, PoolId};
pub use port::{Port, PortWaker};
pub use registration::{Affinity, GpuPath};
pub use route::{Rail, Route};
pub use setup::{Lane, Proposal};
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use tcp::decode_lane_requests;
pub use transport::Transport;
