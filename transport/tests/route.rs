//! The choice of link and rails.

use std::net::IpAddr;

use kvferry_transport::{
    Affinity, Error, ErrorKind, LinkKind, Options, RdmaRail, Route, Transport,
};

/// Where the fields of the `local` entry start, in a card with no rails before it.
const BOOT: usize = 12;
const PID_NAMESPACE: usize = BOOT + 16;
const TOKEN: usize = PID_NAMESPACE + 12;

/// Options that rule RDMA out, so that the results are the same on every host.
fn options(link: Option<LinkKind>) -> Options {
    let mut options = Options::default();
    options.link = link;
    options.rdma_rails = vec![RdmaRail::new("absent")];
    options
}

fn transport(link: Option<LinkKind>) -> Transport {
    Transport::new(options(link)).unwrap()
}

fn route(reader: &Transport, card: &[u8]) -> Result<Route, Error> {
    reader.route(card, Affinity::default(), Affinity::default())
}

#[test]
fn auto_takes_local_on_one_host() {
    let route = route(&transport(None), &transport(None).card()).unwrap();
    assert_eq!((route.link, route.rails.len()), (LinkKind::Local, 1));
}

#[test]
fn auto_says_why_it_passed_the_better_links_over() {
    for (field, words) in
        [(BOOT, "another host"), (PID_NAMESPACE, "pid namespace"), (TOKEN, "no longer has")]
    {
        let server = transport(None);
        let mut card = server.card();
        card[field] ^= 1;
        let Route { link, reason, .. } = route(&transport(None), &card).unwrap();
        assert_eq!(link, LinkKind::Tcp);
        assert!(reason.contains(words) && reason.contains("not rdma: "), "{reason}");
        assert!(route(&transport(Some(LinkKind::Local)), &card).is_err());
    }
}

#[test]
fn a_link_named_at_either_end_is_the_only_one() {
    let (auto, tcp, local) =
        (transport(None), transport(Some(LinkKind::Tcp)), transport(Some(LinkKind::Local)));
    assert_eq!(route(&tcp, &auto.card()).unwrap().link, LinkKind::Tcp);
    let by_peer = route(&auto, &tcp.card()).unwrap();
    assert!(by_peer.link == LinkKind::Tcp && by_peer.reason.contains("by name"), "{by_peer:?}");
    for (reader, server) in [(&tcp, &local), (&local, &tcp)] {
        let refusal = route(reader, &server.card()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert!(refusal.to_string().contains("at the peer"), "{refusal}");

        let rail = &route(reader, &auto.card()).unwrap().rails[0];
        let (_, proposal) = reader.propose(rail).unwrap();
        assert_eq!(server.accept(&proposal).unwrap_err().kind(), ErrorKind::Unavailable);
    }
}

#[test]
fn a_named_link_that_is_missing_fails_at_once() {
    let refusal = Transport::new(options(Some(LinkKind::Rdma))).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable);
    assert_eq!(transport(None).describe(LinkKind::Rdma), Err(refusal));
}

#[test]
fn tcp_rails_are_paired_with_the_peers() {
    let with_rails = |hosts: &[u8]| {
        let mut options = options(Some(LinkKind::Tcp));
        options.tcp_rails = hosts.iter().map(|&host| IpAddr::from([127, 0, 0, host])).collect();
        Transport::new(options).unwrap()
    };
    let pairs = |ours, theirs| -> Vec<_> {
        let rails = route(&with_rails(ours), &with_rails(theirs).card()).unwrap().rails;
        rails.iter().map(|rail| rail.local_ip().zip(rail.peer_ip())).collect()
    };
    let pair = |ours, theirs| Some(([127, 0, 0, ours].into(), [127, 0, 0, theirs].into()));
    assert_eq!(pairs(&[2, 3], &[4, 5, 6]), [pair(2, 4), pair(3, 5)]);
    assert_eq!(pairs(&[2, 3], &[]), [None]);
    assert_eq!(pairs(&[], &[4, 5]), [None]);
}

#[test]
fn malformed_messages_are_refused() {
    let (reader, server) = (transport(None), transport(None));
    let card = server.card();
    let rail = &route(&reader, &card).unwrap().rails[0];
    for bytes in [&[][..], &[9], &card[..3], &vec![1; 1 << 15]] {
        assert_eq!(route(&reader, bytes).unwrap_err().kind(), ErrorKind::Protocol);
        assert_eq!(server.accept(bytes).unwrap_err().kind(), ErrorKind::Protocol);
        let (proposal, _) = reader.propose(rail).unwrap();
        assert_eq!(proposal.finish(bytes).unwrap_err().kind(), ErrorKind::Protocol);
    }
    let tcp_rail = &route(&reader, &transport(Some(LinkKind::Tcp)).card()).unwrap().rails[0];
    let (_, tcp_answer) = server.accept(&reader.propose(tcp_rail).unwrap().1).unwrap();
    let refusal = reader.propose(rail).unwrap().0.finish(&tcp_answer).unwrap_err();
    assert!(refusal.to_string().contains("another link"), "{refusal}");
}

#[test]
fn invalid_rails_are_refused() {
    let rail = || RdmaRail::new("mlx5_0");
    for rails in [
        vec![rail().mtu(1500)],
        vec![rail().port(0)],
        vec![rail().service_level(16)],
        vec![rail(); 33],
    ] {
        let mut options = Options::default();
        options.rdma_rails = rails;
        assert_eq!(Transport::new(options).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let mut options = Options::default();
    options.tcp_rails = vec![[0, 0, 0, 0].into()];
    assert_eq!(Transport::new(options).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn the_diagnosis_has_a_remedy_for_a_missing_link() {
    let findings = transport(None).diagnose(&[]);
    let about = |subject| findings.iter().find(|finding| finding.subject == subject).unwrap();
    assert!(about("rdma link").remedy.is_some());
    assert_eq!(about("local link").remedy, None);
    assert!(!about("memlock").detail.is_empty());
}
