//! What is stuck, large or noisy must not hold up the rest.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use kvferry::{ErrorKind, Event, EventKind, Gate, Phase, Queue};

use crate::processes::freeze_under;
use crate::support::*;

/// Polls once. Returns the ids that succeeded, and how long it took.
fn poll(queue: &Queue, at_least: usize, timeout: Duration) -> (Vec<u64>, Duration) {
    let (mut events, began) = (Vec::new(), Instant::now());
    queue.poll(&mut events, at_least, timeout);
    let took = began.elapsed();
    assert!(took < PATIENCE, "waiting for {at_least} took {took:?}");
    let outcome = |event: &Event| match event.kind() {
        EventKind::Outcome(outcome) => outcome.as_ref().map(|_| event.id().as_u64()).unwrap(),
        _ => None,
    };
    let mut succeeded: Vec<_> = events.iter().filter_map(outcome).collect();
    succeeded.sort_unstable();
    (succeeded, took)
}

#[test]
fn every_poll_returns_within_its_bound_while_one_transfer_is_stalled() {
    isolated(|| {
        let ((prefill, decode), mut frozen) = (pair(), Peer::prefill());
        let (queue, unbounded) = (&decode.queue, 2 * PATIENCE);
        for at_least in [0, 1, 5, Queue::ALL] {
            assert_eq!(poll(queue, at_least, unbounded).0, [], "an idle queue never waits");
        }

        let blocks = ids(0..8);
        let stalled = freeze_under(&mut frozen, &decode, Peer::send, &[(1, &blocks)]).remove(0);
        assert_eq!(poll(queue, 0, unbounded).0.len(), 1, "the probe");
        assert_eq!(poll(queue, 0, unbounded).0, []);
        for at_least in [1, 5, Queue::ALL] {
            let (succeeded, took) = poll(queue, at_least, GLANCE);
            assert!(succeeded.is_empty() && took >= GLANCE, "{succeeded:?} after {took:?}");
        }

        let start = |id: u64| {
            prefill.send(id, &[id as u32]);
            decode.recv(id, prefill.address(), &[id as u32])
        };
        start(10);
        assert_eq!(poll(queue, 1, unbounded).0, [10]);
        [11, 12, 13].into_iter().for_each(|id| drop(start(id)));
        assert_eq!(poll(queue, 3, unbounded).0, [11, 12, 13]);
        received(&start(14));
        let (succeeded, took) = poll(queue, Queue::ALL, GLANCE);
        assert!(succeeded == [14] && took >= GLANCE, "{succeeded:?} after {took:?}");

        thread::scope(|scope| {
            let waiter = scope.spawn(|| stalled.wait());
            stays_undecided(&stalled);
            assert!(!waiter.is_finished(), "a direct wait blocks");
            frozen.resume();
            assert_eq!(poll(queue, Queue::ALL, unbounded).0, [1]);
            waiter.join().unwrap().unwrap();
        });
        decode.assert_receives(&stalled, &blocks);
        frozen.settle(&decode);
        prefill.audit();
    });
}

#[test]
fn neither_a_small_transfer_nor_an_abort_waits_for_a_large_transfer() {
    const PIECES: u32 = 120_000;
    const BYTES: usize = 256;
    isolated(|| {
        // With one lane, the order of the two `Done`s does not depend on the scheduler.
        let node = |side| {
            let builder = builder(side).lanes(1).window_bytes(1 << 20).lane_timeout(FOR_EVER);
            Node::sized(builder, PIECES + 1, BYTES)
        };
        let (prefill, decode) = (node(Side::Prefill), node(Side::Decode));
        let proxy = Proxy::to(prefill.address());
        let scattered = |seed| {
            let mut blocks = ids(0..PIECES);
            fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
            blocks
        };
        proxy.hold_lanes();
        proxy.stall_after(PIECES as usize * BYTES / 2);
        let large_tx = prefill.cache.send(1, scattered(1)).start_on(&prefill.queue).unwrap();
        let large = decode.recv(1, proxy.address(), &scattered(2));
        proxy.await_seen(kind::SEAL, 1);
        reaches(&large, Phase::Transferring);
        prefill.send(2, &[PIECES]);
        let small = decode.recv(2, proxy.address(), &[PIECES]);
        reaches(&small, Phase::Transferring);

        proxy.open_lanes();
        let first = proxy.await_seen(kind::DONE, 1).remove(0);
        assert_eq!(first.session(), proxy.session_of(2), "the small one waited for the large one");
        proxy.inject(&first);
        decode.assert_receives(&small, &[PIECES]);

        assert_eq!(large.abort().outcome.unwrap_err().kind(), ErrorKind::Aborted);
        decode.reuse(&large, &(0..PIECES).step_by(211).collect::<Vec<_>>());
        assert_fails(&large_tx, ErrorKind::Aborted);
        proxy.resume();
        decode.probe_via(&prefill, proxy.address());
        settle(&prefill, &decode);
    });
}

#[test]
fn a_frozen_sender_holds_up_no_other_and_finishes_when_it_wakes() {
    isolated(|| {
        const BYTES: usize = 256 << 10;
        let listen = Some("127.0.0.1:0".parse().unwrap());
        let mut frozen = Peer::start(listen, 32, BYTES);
        let node = |side| Node::sized(builder(side), 32, BYTES);
        let (healthy, decode) = (node(Side::Prefill), node(Side::Decode));
        let blocks = ids(0..32);
        let transfers: Vec<_> = (1..).zip(blocks.chunks(4)).collect();
        let stalled = freeze_under(&mut frozen, &decode, Peer::send, &transfers);

        (0..10).for_each(|_| decode.probe(&healthy));
        assert!(stalled.iter().all(|rx| rx.try_outcome().is_none()));
        frozen.resume();
        for (rx, (_, blocks)) in stalled.iter().zip(&transfers) {
            decode.assert_receives(rx, blocks);
        }
        frozen.settle(&decode);
        healthy.audit();
    });
}

#[test]
fn a_receiver_that_stops_reading_holds_up_no_other_and_finishes_later() {
    isolated(|| {
        const BYTES: usize = 512 << 10;
        let node = |side, blocks| {
            Node::sized(builder(side).window_bytes(16 << 20).lane_timeout(FOR_EVER), blocks, BYTES)
        };
        let (prefill, slow) = (node(Side::Prefill, 32), node(Side::Decode, 32));
        let (healthy, proxy) = (node(Side::Decode, 1), Proxy::to(prefill.address()));
        let blocks = ids(0..32);
        // More than the sockets hold, so that the sender is left with replies that it can't send.
        proxy.stall_after(BYTES);
        prefill.send(1, &blocks);
        let stalled = slow.recv(1, proxy.address(), &blocks);
        proxy.await_stall(&stalled);

        (0..10).for_each(|_| healthy.probe(&prefill));
        assert_eq!(stalled.try_outcome(), None);
        proxy.resume();
        slow.assert_receives(&stalled, &blocks);
        settle(&prefill, &slow);
        healthy.audit();
    });
}

#[test]
fn a_flood_from_one_peer_harms_no_transfer_of_another() {
    isolated(|| {
        let ((prefill, decode), blocks) = (pair(), ids(0..8));
        let (noisy, gate) = (Node::new(builder(Side::Decode)), Gate::new());
        prefill.send(1, &blocks);
        let patient = decode.cache.recv(1, [prefill.address()], &blocks).gate(&gate);
        let patient = patient.start_on(&decode.queue).unwrap();

        let requests = AtomicU64::new(0);
        thread::scope(|scope| {
            let victim = scope.spawn(|| {
                eventually("the flood has begun", || requests.load(Ordering::Relaxed) > 100);
                // The flood must get on as well, but has no rate to keep.
                let (mut probes, mut latest) = (0, (0, Instant::now()));
                while probes < 20 || latest.0 < 2000 {
                    decode.probe(&prefill);
                    probes += 1;
                    let sent = requests.load(Ordering::Relaxed);
                    if sent > latest.0 {
                        latest = (sent, Instant::now());
                    }
                    assert!(latest.1.elapsed() < PATIENCE, "the flood stopped at {sent} requests");
                }
                gate.open();
                decode.assert_receives(&patient, &blocks);
            });
            while !victim.is_finished() {
                let id = 1000 + requests.fetch_add(1, Ordering::Relaxed);
                drop(noisy.cache.recv_later(id, [prefill.address()]).start().unwrap());
                noisy.engine.decline(format!("never-{id}"), [prefill.address()]).unwrap();
            }
        });
        settle(&prefill, &noisy);
        decode.audit();
    });
}
