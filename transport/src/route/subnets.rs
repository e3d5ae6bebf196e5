//! The subnets of this host's interfaces.

use std::net::IpAddr;

/// Addresses, with their masks.
#[derive(Default)]
pub(super) struct Subnets(pub(super) Vec<(IpAddr, IpAddr)>);

impl Subnets {
    /// Empty if the kernel won't say, and then rails pair by position.
    pub(super) fn of_this_host() -> Self {
        let (mut subnets, mut list) = (Self::default(), std::ptr::null_mut());
        // SAFETY: on success `list` is a valid chain, which is read before it is freed, once.
        unsafe {
            if libc::getifaddrs(&mut list) != 0 {
                return subnets;
            }
            let mut next = list;
            while let Some(interface) = next.as_ref() {
                subnets.0.extend(ip(interface.ifa_addr).zip(ip(interface.ifa_netmask)));
                next = interface.ifa_next;
            }
            libc::freeifaddrs(list);
        }
        subnets
    }

    /// Whether `theirs` is in the subnet of the interface that has `ours`.
    pub(super) fn joins(&self, ours: IpAddr, theirs: IpAddr) -> bool {
        let bits = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let covers = |&(ip, mask)| ip == ours && (bits(ours) ^ bits(theirs)) & bits(mask) == 0;
        ours.is_ipv4() == theirs.is_ipv4() && self.0.iter().any(covers)
    }
}

/// # Safety
/// `address` must be null, or point to a socket address of the size that its family implies.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller vouches for the family.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(address.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loopback_subnet_is_found() {
        let (subnets, ours) = (Subnets::of_this_host(), [127, 0, 0, 1].into());
        assert!(subnets.joins(ours, [127, 9, 9, 9].into()));
        assert!(!subnets.joins(ours, [128, 0, 0, 1].into()));
    }
}
