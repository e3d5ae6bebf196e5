//! Peers that freeze, die and come back.

use std::net::SocketAddr;

use kvferry::{ErrorKind, Gate, Phase, RecvSession};

use crate::support::*;

/// Leaves the sender frozen and the receives unable to end. On `tcp` their reads are in flight; the
/// other links need no sender to read, so there they may get as far as waiting for its commit.
pub fn freeze_under(
    prefill: &mut Peer,
    decode: &Node,
    offer: fn(&mut Peer, u64, &[u32]),
    transfers: &[(u64, &[u32])],
) -> Vec<RecvSession> {
    let gate = Gate::new();
    let start = |&(id, blocks): &(u64, &[u32])| {
        offer(prefill, id, blocks);
        decode.forget_canaries(blocks);
        let rx = decode.cache.recv(id, [prefill.address()], blocks).gate(&gate);
        rx.start_on(&decode.queue).unwrap()
    };
    let receives: Vec<_> = transfers.iter().map(start).collect();
    prefill.probe(decode);
    prefill.freeze();
    gate.open();
    receives.iter().for_each(|rx| reaches(rx, Phase::Transferring));
    receives
}

#[test]
fn an_abort_releases_the_blocks_while_the_sender_is_frozen() {
    isolated(|| {
        let (mut prefill, decode) = (Peer::prefill(), Node::new(builder(Side::Decode)));
        let blocks = ids(0..BLOCKS);
        let rx = freeze_under(&mut prefill, &decode, Peer::push, &[(1, &blocks)]).remove(0);

        assert_eq!(rx.abort().outcome.unwrap_err().kind(), ErrorKind::Aborted);
        decode.reuse(&rx, &blocks);
        prefill.resume();

        let (kind, text) = prefill.outcome(1).unwrap_err();
        assert_eq!(kind, ErrorKind::Aborted, "{text}");
        prefill.settle(&decode);
    });
}

/// Nobody else binds this loopback address, so a port on it stays free across a restart.
fn private_address() -> SocketAddr {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    SocketAddr::from(([127, 64 + high, middle, low], 0))
}

#[test]
fn a_killed_sender_fails_its_transfers_and_its_successor_inherits_nothing() {
    isolated(|| {
        let mut old = Peer::start(Some(private_address()), BLOCKS, BLOCK_BYTES);
        let (decode, address) = (Node::new(builder(Side::Decode)), old.address());
        let (moving, waiting, fresh) = (ids(0..32), ids(32..40), ids(40..48));
        let unoffered = decode.recv(2, address, &waiting);
        let rx = freeze_under(&mut old, &decode, Peer::send, &[(1, &moving)]).remove(0);

        old.kill();
        for (session, blocks) in [(&rx, &moving), (&unoffered, &waiting)] {
            let error = assert_fails(session, ErrorKind::PeerLost);
            assert!(error.to_string().contains(&address.to_string()), "{error}");
            decode.reuse(session, blocks);
        }

        let early = decode.recv(3, address, &fresh);
        let mut new = Peer::start(Some(address), BLOCKS, BLOCK_BYTES);
        new.send(3, &ids(50..58));
        decode.assert_receives(&early, &fresh);

        // The failures of 1 and 2 concerned the old process, and must not spoil those ids here.
        let other = Node::new(builder(Side::Decode));
        for id in [1, 2] {
            new.send(id, &fresh);
            other.assert_receives(&other.recv(id, address, &fresh), &fresh);
            new.outcome(id).unwrap();
        }
        new.settle(&decode);
    });
}

#[test]
fn a_killed_receiver_frees_the_sender_and_its_successor_inherits_nothing() {
    isolated(|| {
        let (prefill, mut old) = (Node::new(builder(Side::Prefill)), Peer::decode());
        let (proxy, blocks) = (Proxy::to(prefill.address()), ids(0..BLOCKS));
        proxy.stall_after(blocks.len() * BLOCK_BYTES / 2);
        let tx = prefill.send(1, &blocks);
        old.recv(1, proxy.address(), &blocks);
        old.reaches(1, Phase::Transferring);
        proxy.await_stall(&tx);

        old.kill();
        assert_fails(&tx, ErrorKind::PeerLost);
        prefill.reuse(&tx, &blocks);

        // It numbers its sessions as the old process did, and gets none of their frames or bytes.
        let mut new = Peer::decode();
        let tx = prefill.send(2, &blocks);
        new.recv(2, prefill.address(), &blocks);
        new.assert_receives(2, &blocks);
        outcome(&tx).unwrap();
        new.recv(1, prefill.address(), &blocks);
        assert_eq!(new.outcome(1).unwrap_err().0, ErrorKind::PeerLost);
        new.reuse(1, &blocks);
        new.settle(&prefill);
        drop(proxy);
        eventually("only the new receiver is connected", || {
            prefill.engine.snapshot().peers.len() == 1
        });
    });
}

#[test]
fn a_sender_that_is_frozen_past_the_liveness_limit_is_used_again_when_it_wakes() {
    isolated(|| {
        let mut prefill = Peer::prefill();
        let (decode, blocks) = (Node::new(builder(Side::Decode).peer_timeout(short())), ids(0..8));
        let rx = freeze_under(&mut prefill, &decode, Peer::push, &[(1, &blocks)]).remove(0);

        let error = assert_fails(&rx, ErrorKind::PeerLost);
        assert!(error.to_string().contains("peer_timeout"), "{error}");
        decode.reuse(&rx, &blocks);
        prefill.resume();
        assert_eq!(prefill.outcome(1).unwrap_err().0, ErrorKind::PeerLost);
        prefill.settle(&decode);
    });
}
