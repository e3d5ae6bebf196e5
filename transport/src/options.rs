//! Settings of a transport.

use std::net::IpAddr;

use crate::error::{Error, ErrorKind, Result};
use crate::link::LinkKind;

/// The most rails of one link.
pub(crate) const MAX_RAILS: usize = 32;

/// Settings of a [`Transport`](crate::Transport). Start from [`Options::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The one link to use, which never falls back. `None` picks the best that both ends have.
    pub link: Option<LinkKind>,
    /// Local addresses for `tcp` to stripe over, one per NIC. Empty uses the peer's address alone.
    pub tcp_rails: Vec<IpAddr>,
    /// Ports for `rdma` to stripe over. Empty picks the fastest of the active ones.
    pub rdma_rails: Vec<RdmaRail>,
    /// Refuse to register GPU memory that would have to be staged.
    pub require_gpu_direct: bool,
    /// Bytes of staging buffers for each port, at least 2 MiB: half to receive, half to send.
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

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        crate::staging::buffers_per_purpose(self.staging_bytes)?;
        let rails = self.tcp_rails.len().max(self.rdma_rails.len());
        if rails > MAX_RAILS {
            return Err(Error::invalid(format!(
                "a link has at most {MAX_RAILS} rails, not {rails}"
            )));
        }
        if let Some(ip) = self.tcp_rails.iter().find(|ip| ip.is_unspecified() || ip.is_multicast())
        {
            return Err(Error::invalid(format!("a tcp rail is the address of one NIC, not {ip}")));
        }
        self.rdma_rails.iter().try_for_each(RdmaRail::check)
    }

    pub(crate) fn allows(&self, link: LinkKind) -> Result<()> {
        match self.link {
            Some(only) if only != link => Err(Error::new(
                ErrorKind::Unavailable,
                format!("the {link} link is not in use, as {only} was asked for by name"),
            )),
            _ => Ok(()),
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
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
}

impl RdmaRail {
    /// The first active port of the device with this name, such as `mlx5_0`.
    pub fn new(device: impl Into<String>) -> Self {
        Self {
            device: device.into(),
            port: None,
            gid_index: None,
            mtu: None,
            traffic_class: 0,
            service_level: 0,
        }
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

    /// Sets the traffic class, which on RoCE v2 is the DSCP times 4, plus the ECN bits. Lossless
    /// Ethernet fabrics tell RDMA from other traffic by it. The default is 0.
    #[must_use]
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: class, ..self }
    }

    /// Sets the service level, from 0 (the default) to 15.
    #[must_use]
    pub fn service_level(self, level: u8) -> Self {
        Self { service_level: level, ..self }
    }

    fn check(&self) -> Result<()> {
        let problem = match *self {
            Self { port: Some(0), .. } => "ports are counted from 1".into(),
            Self { mtu: Some(mtu), .. } if !crate::rdma::is_mtu(mtu) => {
                format!("an MTU is 256, 512, 1024, 2048 or 4096 bytes, not {mtu}")
            }
            Self { service_level: level @ 16.., .. } => {
                format!("a service level is 0 to 15, not {level}")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("rdma rail {:?}: {problem}", self.device)))
    }
}
