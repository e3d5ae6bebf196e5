//! The `rdma` link: READs on reliable connections. No region or queue pair grants remote write.

mod address;
mod connection;
mod device;
mod memlock;
mod pace;
mod queue;
mod regions;
mod report;
mod requester;
pub(crate) mod requests;
mod selection;
#[cfg_attr(not(feature = "rdma"), path = "no_verbs.rs")]
mod verbs;

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

pub(crate) use self::address::{Address, Endpoint, Keys, Network, is_mtu};
use self::connection::Nic;
pub(crate) use self::connection::{Alarm, Connection};
use self::device::{Gid, PortInfo};
pub(crate) use self::regions::Registered;
pub(crate) use self::report::report;
pub(crate) use self::requester::Requester;
use self::selection::Obstacle;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::options::{MAX_RAILS, Options, RdmaRail};
use crate::setup::Role;
use crate::transport::Reaper;

/// A port that is in use.
struct OurRail {
    nic: Arc<Nic>,
    port: u8,
    settings: RdmaRail,
    /// As they were at the start. Each new lane looks again.
    info: PortInfo,
    gid: Gid,
}

impl OurRail {
    fn address(&self) -> Address {
        self.gid.address(self.info.lid)
    }

    fn mtu(&self, info: &PortInfo) -> u16 {
        self.settings.mtu.map_or(info.mtu, |cap| info.mtu.min(cap as u16))
    }
}

/// The devices and ports that the link uses.
pub(crate) struct Fabric {
    nics: Vec<Arc<Nic>>,
    rails: Vec<OurRail>,
    reaper: Reaper,
}

impl Fabric {
    pub(crate) fn open(options: &Options, reaper: Reaper) -> Result<Self> {
        let unavailable = |why| Error::new(ErrorKind::Unavailable, why);
        let rails = find_rails(&options.rdma_rails)?;
        if let Some(limit) = memlock::limit().filter(|&limit| limit < memlock::USEFUL_BYTES)
            && options.link.is_none()
        {
            let why =
                format!("only {} KiB of memory may be locked; {}", limit >> 10, memlock::REMEDY);
            return Err(unavailable(why));
        }
        let mut nics: Vec<Arc<Nic>> = Vec::new();
        for rail in &rails {
            if !nics.iter().any(|nic| Arc::ptr_eq(nic, &rail.nic)) {
                nics.push(rail.nic.clone());
            }
        }
        Ok(Self { nics, rails, reaper })
    }

    pub(crate) fn describe(&self) -> String {
        let describe = |rail: &OurRail| {
            let OurRail { nic, port, gid, .. } = rail;
            let (address, mtu) = (rail.address(), rail.mtu(&rail.info));
            format!("{} port {port} (GID {}, {address}, MTU {mtu})", nic.name, gid.index)
        };
        format!("RC READ on {}", self.rails.iter().map(describe).collect::<Vec<_>>().join(", "))
    }

    /// One for each rail; never empty.
    pub(crate) fn addresses(&self) -> Vec<Address> {
        self.rails.iter().map(OurRail::address).collect()
    }

    /// The rails nearest to the GPU at this PCI address.
    pub(crate) fn nearest(&self, gpu: &str) -> Vec<usize> {
        let names: Vec<_> = self.rails.iter().map(|rail| rail.nic.name.as_str()).collect();
        crate::topology::nearest(Path::new("/sys"), gpu, &names)
    }

    pub(crate) fn rail_name(&self, rail: usize) -> String {
        format!("{} port {}", self.rails[rail].nic.name, self.rails[rail].port)
    }

    /// Registers the host memory among `regions` with every device.
    pub(crate) fn register_host(&self, regions: &[Memory]) -> Result<Registered> {
        Registered::host(&self.nics, regions)
    }

    pub(crate) fn new_connection(&self, rail: usize, role: Role) -> Result<Connection> {
        let rail = self.rails.get(rail).ok_or_else(|| {
            Error::invalid(format!("there is no rdma rail {rail} here; route with a fresh card"))
        })?;
        Connection::new(rail, role, &self.reaper)
    }

    /// Readable when [`handle_events`](Self::handle_events) has work.
    pub(crate) fn event_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.nics.iter().map(|nic| nic.device.event_fd())
    }

    /// Closes the lanes, of any port, that the devices' asynchronous events concern.
    pub(crate) fn handle_events(&self) {
        self.nics.iter().for_each(|nic| nic.handle_events());
    }
}

/// The `named` rails that work, or else the best of all ports; at least one.
fn find_rails(named: &[RdmaRail]) -> Result<Vec<OurRail>> {
    let open = |(name, device): (String, Result<_>)| (name.clone(), Nic::new(name, device));
    let nics: Vec<_> = verbs::devices()?.into_iter().map(open).collect();
    let mut wanted = named.to_vec();
    if named.is_empty() {
        for (name, nic) in &nics {
            let ports = nic.as_ref().map_or(1, |nic| nic.device.limits().ports);
            wanted.extend((1..=ports).map(|port| RdmaRail::new(name).port(port)));
        }
    }
    let (mut rails, mut obstacles) = (Vec::new(), Vec::new());
    for settings in wanted {
        let name = settings.device.clone();
        let Some((_, nic)) = nics.iter().find(|(known, _)| *known == name) else {
            let known: Vec<_> = nics.iter().map(|(name, _)| name).collect();
            let why = format!("there is no RDMA device {name:?}; name one of {known:?}");
            return Err(Error::new(ErrorKind::Unavailable, why));
        };
        match nic.clone().and_then(|nic| open_rail(nic, settings)) {
            Ok(rail) => rails.push(rail),
            Err(obstacle) => obstacles.push(format!("{name}: {obstacle}")),
        }
    }
    if rails.is_empty() {
        let why = format!("no RDMA port is usable: {}", obstacles.join(". "));
        return Err(Error::new(ErrorKind::Unavailable, why));
    }
    if named.is_empty() {
        selection::keep_best(&mut rails, |rail| (rail.address(), rail.info.megabits));
        rails.truncate(MAX_RAILS);
    } else {
        obstacles.iter().for_each(|obstacle| tracing::warn!(obstacle, "an rdma rail is left out"));
    }
    Ok(rails)
}

fn open_rail(nic: Arc<Nic>, settings: RdmaRail) -> Result<OurRail, Obstacle> {
    let ports = settings.port.map_or(1..=nic.device.limits().ports, |port| port..=port);
    let mut obstacle = Obstacle::new("it has no port", "name another device");
    for port in ports {
        match nic.survey(port, settings.gid_index) {
            Ok((info, gid)) => return Ok(OurRail { nic, port, settings, info, gid }),
            Err(found) => obstacle = found,
        }
    }
    Err(obstacle)
}
