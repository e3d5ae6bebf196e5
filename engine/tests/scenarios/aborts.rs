//! Aborts at the worst moments.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use kvferry::{BlockPool, ErrorKind, Gate, Phase, Release, SendSession, Session};

use crate::support::*;

#[test]
fn a_pool_full_of_aborted_transfers_comes_back_without_polling_or_timeouts() {
    const TRANSFERS: u32 = 300;
    const BYTES: usize = 4096;
    isolated(|| {
        let node = |side| Node::sized(builder(side).lane_timeout(FOR_EVER), TRANSFERS - 1, BYTES);
        let (prefill, decode) = (node(Side::Prefill), node(Side::Decode));
        let proxy = Proxy::to(prefill.address());
        let pools = [&prefill, &decode].map(|node| BlockPool::new(&node.cache).unwrap());
        for cycle in 0..10 {
            decode.probe_via(&prefill, proxy.address());
            proxy.stall_after(10 * BYTES + BYTES / 2);
            let transfers = 1000 * cycle..1000 * cycle + u64::from(TRANSFERS);
            let start = |id| {
                let [from, to] = pools.each_ref().map(|pool| pool.allocate(1).unwrap());
                prefill.cache.send(id, &from).start_on(&prefill.queue).unwrap();
                decode.recv(id, proxy.address(), &to)
            };
            let receives: Vec<_> = transfers.clone().map(start).collect();
            receives.iter().for_each(|rx| proxy.await_stall(rx));
            assert_eq!(pools.each_ref().map(BlockPool::available), [0, 0]);

            let aborter = if cycle % 2 == 0 { &decode } else { &prefill };
            transfers.for_each(|id| assert_eq!(aborter.engine.abort(id).len(), 1));
            eventually("every block is back", || {
                pools.iter().all(|pool| pool.available() == TRANSFERS as usize)
            });
            decode.plant_canary(&ids(0..decode.spare));
            proxy.resume();
            decode.probe_via(&prefill, proxy.address());
            decode.check_canaries();
        }
        settle(&prefill, &decode);
    });
}

#[test]
fn bytes_that_arrive_after_an_abort_miss_the_blocks_and_spare_a_bystander() {
    isolated(|| {
        let (prefill, decode) = pair();
        let proxy = Proxy::to(prefill.address());
        let (doomed, spared) = (ids(0..32), ids(32..64));
        proxy.stall_after(3 * BLOCK_BYTES / 2);
        let tx = prefill.send(1, &doomed);
        let rx = decode.recv(1, proxy.address(), &doomed);
        proxy.await_stall(&rx);
        prefill.send(2, &spared);
        let bystander = decode.recv(2, proxy.address(), &spared);
        proxy.await_stall(&bystander);

        rx.abort();
        decode.reuse(&rx, &doomed);
        assert!(assert_fails(&tx, ErrorKind::Aborted).is_from_peer());
        proxy.resume();
        decode.assert_receives(&bystander, &spared);
        settle(&prefill, &decode);
    });
}

/// The two ways in which a sender takes its blocks back.
const ENDINGS: [(u64, ErrorKind); 2] = [(1, ErrorKind::Aborted), (2, ErrorKind::DeadlineExceeded)];

fn end_and_refill(prefill: &Node, tx: &SendSession, how: ErrorKind, blocks: &[u32]) {
    match how {
        ErrorKind::Aborted => drop(tx.abort()),
        _ => tx.set_deadline(Instant::now()),
    }
    assert_eq!(tx.try_outcome().unwrap().unwrap_err().kind(), how);
    assert_eq!(tx.try_released(), Some(Release::Safe), "a sender's blocks are back at once");
    prefill.fill(999, blocks);
}

#[test]
fn a_receiver_that_reads_refilled_blocks_to_the_end_does_not_succeed() {
    isolated(|| {
        let (prefill, decode) = pair();
        let (proxy, blocks) = (Proxy::to(prefill.address()), ids(0..16));
        for (id, how) in ENDINGS {
            let gate = Gate::new();
            let tx = prefill.send(id, &blocks);
            decode.forget_canaries(&blocks);
            let rx = decode.cache.recv(id, [proxy.address()], &blocks).gate(&gate);
            let rx = rx.start_on(&decode.queue).unwrap();
            reaches(&rx, Phase::Preparing);
            decode.probe_via(&prefill, proxy.address());

            proxy.hold(kind::FAIL);
            end_and_refill(&prefill, &tx, how, &blocks);
            gate.open();
            reaches(&rx, Phase::Committing);
            decode.probe_via(&prefill, proxy.address());
            assert_eq!(rx.try_outcome(), None, "its `Done` must go unanswered");

            proxy.resume();
            assert_fails(&rx, how);
            released(&rx);
            assert!(decode.holds(999, &blocks), "it did read the refilled bytes");
        }
        settle(&prefill, &decode);
    });
}

#[test]
fn a_receiver_that_is_half_way_fails_when_the_sender_refills() {
    isolated(|| {
        let (prefill, decode) = pair();
        let (proxy, blocks) = (Proxy::to(prefill.address()), ids(0..BLOCKS));
        for (id, how) in ENDINGS {
            proxy.stall_after(blocks.len() * BLOCK_BYTES / 2);
            let (tx, rx) = (prefill.send(id, &blocks), decode.recv(id, proxy.address(), &blocks));
            proxy.await_stall(&rx);
            end_and_refill(&prefill, &tx, how, &blocks);
            proxy.resume();
            assert!(assert_fails(&rx, how).is_from_peer());
            decode.reuse(&rx, &blocks);
        }
        settle(&prefill, &decode);
    });
}

#[test]
fn a_frozen_receiver_wakes_to_a_failure_when_the_sender_has_refilled() {
    isolated(|| {
        let (prefill, mut decode) = (Node::new(builder(Side::Prefill)), Peer::decode());
        let blocks = ids(0..BLOCKS);
        decode.probe(&prefill);
        for (id, how) in ENDINGS {
            let gate = Gate::new();
            prefill.fill(id, &blocks);
            let tx = prefill.cache.send(id, &blocks).gate(&gate).start_on(&prefill.queue).unwrap();
            decode.recv(id, prefill.address(), &blocks);
            reaches(&tx, Phase::Preparing);
            decode.freeze();
            gate.open();
            reaches(&tx, Phase::Transferring);

            end_and_refill(&prefill, &tx, how, &blocks);
            decode.resume();
            assert_eq!(decode.outcome(id).unwrap_err().0, how);
            decode.reuse(id, &blocks);
        }
        decode.settle(&prefill);
    });
}

#[test]
fn a_receiver_that_asks_after_the_sender_has_refilled_gets_the_cause() {
    isolated(|| {
        let ((prefill, decode), blocks) = (pair(), ids(0..8));
        decode.plant_canary(&blocks);
        for (id, how) in ENDINGS {
            end_and_refill(&prefill, &prefill.send(id, &blocks), how, &blocks);
            let rx = decode.cache.recv(id, [prefill.address()], &blocks);
            assert!(assert_fails(&rx.start_on(&decode.queue).unwrap(), how).is_from_peer());
        }
        settle(&prefill, &decode);
    });
}

#[test]
fn aborts_that_race_with_completion_leave_one_outcome() {
    isolated(|| {
        let ((prefill, decode), blocks) = (pair(), ids(0..4));
        // It grows after an abort has won and shrinks after one has lost, so it hovers at the edge.
        let mut delay = Duration::from_micros(200);
        let (mut id, mut successes, mut failures) = (0, 0, 0);
        while successes < 50 || failures < 50 {
            id += 1;
            assert!(id < 5000, "only {successes} successes and {failures} failures");
            let (tx, gate) = (prefill.send(id, &blocks), Gate::new());
            decode.check_canaries();
            let rx = decode.cache.recv(id, [prefill.address()], &blocks).gate(&gate);
            let rx = rx.start_on(&decode.queue).unwrap();
            let targets: [&Session; 3] = match id % 3 {
                0 => [&tx, &tx, &tx],
                1 => [&rx, &rx, &rx],
                _ => [&tx, &rx, &rx],
            };
            let barrier = Barrier::new(4);
            thread::scope(|scope| {
                for (index, session) in targets.into_iter().enumerate() {
                    let (barrier, prefill, blocks) = (&barrier, &prefill, &blocks);
                    scope.spawn(move || {
                        barrier.wait();
                        thread::sleep(delay);
                        let ending = session.abort();
                        if index == 0 && id % 3 != 1 {
                            prefill.fill(u64::MAX, blocks);
                        }
                        assert_eq!(Some(ending.outcome), session.try_outcome());
                    });
                }
                barrier.wait();
                gate.open();
            });
            if outcome(&rx).is_ok() {
                decode.assert_receives(&rx, &blocks);
                outcome(&tx).expect("a receiver succeeds only on the sender's commit");
                (successes, delay) = (successes + 1, delay * 3 / 4);
            } else {
                assert_fails(&rx, ErrorKind::Aborted);
                (failures, delay) = (failures + 1, delay * 5 / 4 + Duration::from_micros(10));
            }
            decode.reuse(&rx, &blocks);
            released(&tx);
        }
        settle(&prefill, &decode);
    });
}

#[test]
fn nothing_moves_behind_a_closed_gate_and_an_abort_does_not_wait_for_it() {
    isolated(|| {
        let ((prefill, decode), blocks) = (pair(), ids(0..8));
        let mut id = 0;
        for gated in [Side::Prefill, Side::Decode] {
            for aborter in [Some(Side::Prefill), Some(Side::Decode), None] {
                id += 1;
                prefill.fill(id, &blocks);
                decode.plant_canary(&blocks);
                let gate = Gate::new();
                let tx = prefill.cache.send(id, &blocks);
                let rx = decode.cache.recv(id, [prefill.address()], &blocks);
                let (tx, rx) = if gated == Side::Prefill {
                    (tx.gate(&gate), rx)
                } else {
                    (tx, rx.gate(&gate))
                };
                let (tx, rx) =
                    (tx.start_on(&prefill.queue).unwrap(), rx.start_on(&decode.queue).unwrap());
                reaches(&rx, Phase::Preparing);
                decode.probe(&prefill);
                assert_eq!(rx.status().phase, Phase::Preparing);

                let Some(aborter) = aborter else {
                    gate.open();
                    decode.forget_canaries(&blocks);
                    decode.assert_receives(&rx, &blocks);
                    outcome(&tx).unwrap();
                    continue;
                };
                let ending = if aborter == Side::Prefill { tx.abort() } else { rx.abort() };
                assert_eq!(ending.release, Some(Release::Safe));
                assert_fails(&tx, ErrorKind::Aborted);
                assert_fails(&rx, ErrorKind::Aborted);
                gate.open();
                decode.probe(&prefill);
                decode.check_canaries();
            }
        }
        settle(&prefill, &decode);
    });
}
