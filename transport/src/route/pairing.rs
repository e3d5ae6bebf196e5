//! Which of our rails talks to which of the peer's. No rail is used twice.

use std::net::IpAddr;

use super::subnets::Subnets;
use crate::rdma::{Address, Network};

type Pairs = Vec<(usize, usize)>;

/// Pairs the rails that fit: equal positions first, as rail-optimized fabrics are wired that way.
fn pair(ours: &[usize], theirs: &[usize], fits: impl Fn(usize, usize) -> bool) -> Pairs {
    let all = ours.iter().flat_map(|&our| theirs.iter().map(move |&their| (our, their)));
    let mut pairs = Pairs::new();
    for (our, their) in all.clone().filter(|(our, their)| our == their).chain(all) {
        if pairs.iter().all(|pair| pair.0 != our && pair.1 != their) && fits(our, their) {
            pairs.push((our, their));
        }
    }
    pairs.sort_unstable();
    pairs
}

fn indices<T>(rails: &[T]) -> Vec<usize> {
    (0..rails.len()).collect()
}

/// Rails that share a subnet; if none do, the network is routed, and they pair by position.
pub(super) fn tcp(ours: &[IpAddr], theirs: &[IpAddr], subnets: &Subnets) -> Pairs {
    let all = (indices(ours), indices(theirs));
    let joined = pair(&all.0, &all.1, |our, their| subnets.joins(ours[our], theirs[their]));
    if !joined.is_empty() {
        return joined;
    }
    pair(&all.0, &all.1, |our, their| ours[our].is_ipv4() == theirs[their].is_ipv4())
}

/// As for [`tcp`], among the `nearest` rails of each side if that gives any pair.
pub(super) fn rdma(
    ours: &[Address],
    theirs: &[Address],
    nearest: (Vec<usize>, Vec<usize>),
    subnets: &Subnets,
) -> Pairs {
    let all = (indices(ours), indices(theirs));
    let choices =
        [(&nearest.0, &nearest.1), (&nearest.0, &all.1), (&all.0, &nearest.1), (&all.0, &all.1)];
    let joins = |our: &Address, their: &Address| match our.network {
        Network::InfiniBand => our.shares_prefix_with(their),
        _ => subnets.joins(our.ip(), their.ip()),
    };
    let attempts = [false, true].into_iter().flat_map(|routed| {
        choices.map(|(our_choice, their_choice)| {
            pair(our_choice, their_choice, |our, their| {
                let (our, their) = (&ours[our], &theirs[their]);
                our.can_talk_to(their) && (routed || joins(our, their))
            })
        })
    });
    attempts.into_iter().find(|pairs| !pairs.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Host number `host` on each of these /24 networks.
    fn ips(networks: &[u8], host: u8) -> Vec<IpAddr> {
        networks.iter().map(|&network| [10, 0, network, host].into()).collect()
    }

    fn subnets(networks: &[u8]) -> Subnets {
        Subnets(ips(networks, 1).into_iter().map(|ip| (ip, [255, 255, 255, 0].into())).collect())
    }

    fn roce(networks: &[u8], host: u8) -> Vec<Address> {
        let gid = |network| Ipv4Addr::new(10, 0, network, host).to_ipv6_mapped().octets();
        networks
            .iter()
            .map(|&at| Address { network: Network::RoceV2, gid: gid(at), lid: 0 })
            .collect()
    }

    #[test]
    fn tcp_rails_pair_by_position_unless_the_subnets_say_otherwise() {
        let with = |theirs| tcp(&ips(&[0, 1], 1), &ips(theirs, 2), &subnets(&[0, 1]));
        assert_eq!(with(&[1, 0]), [(0, 1), (1, 0)]);
        assert_eq!(with(&[7, 8, 9]), [(0, 0), (1, 1)]);
        assert_eq!(with(&[1]), [(1, 0)]);
        assert_eq!(tcp(&ips(&[0], 1), &["::1".parse().unwrap()], &subnets(&[0])), []);
    }

    #[test]
    fn rdma_rails_near_the_gpus_win_where_they_are_joined() {
        let with = |ours: &[u8], theirs: &[u8], near: (&[usize], &[usize])| {
            rdma(&roce(ours, 1), &roce(theirs, 2), (near.0.into(), near.1.into()), &subnets(ours))
        };
        assert_eq!(with(&[0, 0], &[0, 0], (&[0, 1], &[0, 1])), [(0, 0), (1, 1)], "host memory");
        assert_eq!(with(&[0, 0], &[0, 0], (&[1], &[0, 1])), [(1, 1)], "one GPU");
        assert_eq!(with(&[0, 0], &[0, 0], (&[1], &[0])), [(1, 0)], "one subnet");
        assert_eq!(with(&[0, 1], &[0, 1], (&[1], &[0])), [(1, 1)], "separate rails");
        assert_eq!(with(&[0, 1], &[2, 3], (&[1], &[0])), [(1, 0)], "routed");
    }

    #[test]
    fn infiniband_pairs_by_prefix_and_never_with_roce() {
        let port = |prefix| Address { network: Network::InfiniBand, gid: [prefix; 16], lid: 1 };
        let (ours, both) = ([port(1), port(2)], || (vec![0, 1], vec![0, 1]));
        assert_eq!(rdma(&ours, &[port(2), port(1)], both(), &subnets(&[])), [(0, 1), (1, 0)]);
        assert_eq!(rdma(&ours, &roce(&[0, 1], 2), both(), &subnets(&[])), []);
    }
}
