//! Each clock, with all the others out of reach.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kvferry::{ErrorKind, Gate, Phase, Session};
use socket2::{Domain, Socket, Type};

use crate::support::*;

/// For a clock that is right to run out however slow the machine is.
const BRIEF: Duration = Duration::from_millis(200);

#[track_caller]
fn assert_expires(session: &Session, kind: ErrorKind, not_before: Instant) {
    assert!(!assert_fails(session, kind).is_from_peer());
    assert!(Instant::now() >= not_before, "{session:?} ended early");
    released(session);
}

#[test]
fn an_offer_that_nobody_fetches_expires_and_a_late_receiver_hears_why() {
    let prefill = Node::new(builder(Side::Prefill).rendezvous_timeout(BRIEF));
    let (decode, due) = (Node::new(builder(Side::Decode)), Instant::now() + BRIEF);
    assert_expires(&prefill.send(1, &[0]), ErrorKind::RendezvousTimeout, due);
    assert_fails(&decode.recv(1, prefill.address(), &[0]), ErrorKind::RendezvousTimeout);
    [prefill, decode].iter().for_each(Node::audit);
}

#[test]
fn a_request_that_nobody_serves_expires_and_a_late_sender_hears_why() {
    let decode = Node::new(builder(Side::Decode).rendezvous_timeout(BRIEF));
    let (prefill, due) = (Node::new(builder(Side::Prefill)), Instant::now() + BRIEF);
    assert_expires(&decode.recv(1, prefill.address(), &[0]), ErrorKind::RendezvousTimeout, due);
    prefill.audit();
    assert_fails(&prefill.send(1, &[0]), ErrorKind::RendezvousTimeout);
    [prefill, decode].iter().for_each(Node::audit);
}

#[test]
fn no_clock_runs_while_a_live_peer_computes_or_waits_for_blocks() {
    let node = |side| {
        Node::new(
            builder(side).rendezvous_timeout(short()).stall_timeout(short()).peer_timeout(short()),
        )
    };
    let (prefill, decode, gate) = (node(Side::Prefill), node(Side::Decode), Gate::new());
    prefill.fill(1, &[0, 1]);
    let computing = prefill.cache.send_later(1).start_on(&prefill.queue).unwrap();
    computing.push([0], .., None).unwrap();
    let half_fed = decode.recv(1, prefill.address(), &[0, 1]);
    prefill.send(2, &[2]);
    let blockless = decode.cache.recv_later(2, [prefill.address()]).start().unwrap();
    prefill.send(3, &[3]);
    let gated = decode.cache.recv(3, [prefill.address()], [3]).gate(&gate).start().unwrap();

    assert_eq!(half_fed.wait_until(Instant::now() + short() * 3 / 2), None);
    computing.push(kvferry::Blocks::new([1], 1..2), .., None).unwrap();
    computing.finish([]).unwrap();
    blockless.supply([2], None).unwrap();
    gate.open();
    decode.assert_receives(&half_fed, &[0, 1]);
    decode.assert_receives(&blockless, &[2]);
    decode.assert_receives(&gated, &[3]);
    settle(&prefill, &decode);
}

#[test]
fn data_that_never_comes_ends_by_the_stall_clock() {
    let prefill = Node::new(builder(Side::Prefill));
    let decode = Node::new(builder(Side::Decode).stall_timeout(BRIEF));
    let (proxy, due) = (Proxy::to(prefill.address()), Instant::now() + BRIEF);
    proxy.hold_lanes();
    let (tx, rx) = (prefill.send(1, &[0]), decode.recv(1, proxy.address(), &[0]));
    assert_expires(&rx, ErrorKind::Stalled, due);
    assert!(assert_fails(&tx, ErrorKind::Stalled).to_string().contains("no data came"));
    [prefill, decode].iter().for_each(Node::audit);
}

#[test]
fn a_sender_that_does_not_listen_is_unreachable() {
    // Bound, so that the port is nobody else's.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let (decode, due) =
        (Node::new(builder(Side::Decode).peer_timeout(BRIEF)), Instant::now() + BRIEF);
    let rx = decode.recv(1, address, &[0]);
    assert_expires(&rx, ErrorKind::Unreachable, due);
    assert!(outcome(&rx).unwrap_err().to_string().contains(&address.to_string()));
    eventually("the peer is forgotten", || decode.engine.snapshot().peers.is_empty());
}

#[test]
fn a_receiver_that_falls_silent_is_lost() {
    let prefill = Node::new(builder(Side::Prefill).peer_timeout(short()));
    let (decode, proxy) = (Node::new(builder(Side::Decode)), Proxy::to(prefill.address()));
    let (tx, due) = (prefill.send(1, &[0]), Instant::now() + short());
    let _rx = decode.cache.recv_later(1, [proxy.address()]).start().unwrap();
    reaches(&tx, Phase::Transferring);
    proxy.cut();
    assert_expires(&tx, ErrorKind::PeerLost, due);
    assert!(prefill.engine.snapshot().peers.is_empty());
}

#[test]
fn a_deadline_on_either_side_ends_both() {
    let (prefill, decode) = pair();
    for (id, ahead) in [(0, Duration::ZERO), (2, BRIEF)] {
        let due = Instant::now() + ahead;
        let tx = prefill.cache.send_later(id).deadline(due).start_on(&prefill.queue).unwrap();
        let rx = decode.recv(id, prefill.address(), &[0]);
        assert_expires(&tx, ErrorKind::DeadlineExceeded, due);
        assert!(assert_fails(&rx, ErrorKind::DeadlineExceeded).is_from_peer());

        let (tx, due) = (prefill.send(id + 1, &[0]), Instant::now() + ahead);
        let rx = decode.cache.recv_later(id + 1, [prefill.address()]).deadline(due);
        assert_expires(&rx.start().unwrap(), ErrorKind::DeadlineExceeded, due);
        assert!(assert_fails(&tx, ErrorKind::DeadlineExceeded).is_from_peer());
    }
    settle(&prefill, &decode);
}

#[test]
fn a_deadline_can_be_put_off_cleared_and_brought_forward() {
    let ((prefill, decode), due) = (pair(), Instant::now() + short());
    let [witness, put_off, cleared] = [0, 1, 2].map(|block: u32| {
        let rx = decode.cache.recv(u64::from(block), [prefill.address()], [block]).deadline(due);
        rx.start_on(&decode.queue).unwrap()
    });
    put_off.set_deadline(due + FOR_EVER);
    cleared.set_deadline(None);
    assert_expires(&witness, ErrorKind::DeadlineExceeded, due);
    stays_undecided(&put_off);

    let sooner = Instant::now() + BRIEF;
    put_off.set_deadline(sooner);
    assert_expires(&put_off, ErrorKind::DeadlineExceeded, sooner);
    prefill.send(2, &[2]);
    decode.assert_receives(&cleared, &[2]);
    cleared.set_deadline(Instant::now());
    decode.assert_receives(&cleared, &[2]);
    settle(&prefill, &decode);
}
