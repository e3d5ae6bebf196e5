//! Settings of a transport.

use std::net::IpAddr;

use crate::link::LinkKind;

/// Settings of a [`Transport`](crate::Transport). Start from [`Options::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The one link to use, which never falls back. `None` picks the best that both ends have.
    pub link: Option<LinkKind>,
    /// Local addresses for `tcp` to stripe over, one per NIC. Empty uses the peer's address alone.
    pub tcp_rails: Vec<IpAddr>,
    /// Ports for `rdma` to stripe over. Empty picks among the active ones.
    pub rdma_rails: Vec<RdmaRail>,
    /// Refuse to register GPU memory that would have to be staged.
    pub require_gpu_direct: bool,
    /// Bytes of staging buffers for each port: half for receiving, half for sending.
    pub staging_bytes: usize,
    /// Whether `tcp` tries io_uring before epoll.
    pub io_uring: bool,
    /// Whether `tcp` sends without a copy. `None` does so where it pays, which is not on loopback.
    pub zero_copy: Option<bool>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            link: None,
            tcp_rails: Vec::new(),
            rdma_rails: Vec::new(),
            require_gpu_direct: false,
            staging_bytes: 16 << 20,
            io_uring: true,
            zero_copy: None,
        }
    }
}

/// One port of an RDMA device. What is left out is chosen automatically.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaRail {
    pub(crate) device: String,
    pub(crate) port: Option<u8>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) mtu: Option<u32>,
}

impl RdmaRail {
    /// The first active port of the device with this name, such as `mlx5_0`.
    pub fn new(device: impl Into<String>) -> Self {
        Self { device: device.into(), port: None, gid_index: None, mtu: None }
    }

    /// Sets the port, counted from 1.
    #[must_use]
    pub fn port(self, port: u8) -> Self {
        Self { port: Some(port), ..self }
    }

    /// Sets the index in the port's GID table.
    #[must_use]
    pub fn gid_index(self, index: u8) -> Self {
        Self { gid_index: Some(index), ..self }
    }

    /// Caps the path MTU: 256, 512, 1024, 2048 or 4096 bytes.
    #[must_use]
    pub fn mtu(self, bytes: u32) -> Self {
        Self { mtu: Some(bytes), ..self }
    }
}
