//! Closing caches and shutting engines down.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use kvferry::{ErrorKind, Layout, Phase};

use crate::support::*;

#[test]
fn closing_a_cache_fails_its_sessions_and_spares_the_engines_others() {
    let (prefill, decode) = pair();
    let (doomed, loan) = Loan::node(&prefill.engine, 4, BLOCK_BYTES);
    decode.probe(&doomed);
    let (tx, spared) = (doomed.send(1, &[0]), prefill.send(2, &[0]));
    let rx = decode.cache.recv_later(1, [prefill.address()]).start().unwrap();
    reaches(&rx, Phase::Preparing);

    doomed.cache.close(PATIENCE).unwrap();
    loan.assert_back();
    assert_fails(&tx, ErrorKind::Closed);
    assert!(assert_fails(&rx, ErrorKind::Closed).is_from_peer());
    for refusal in [
        doomed.cache.send(3, [0]).start().map(drop),
        doomed.cache.send_later(3).start().map(drop),
        doomed.cache.recv(3, [prefill.address()], [0]).start().map(drop),
        doomed.cache.read(0, &mut [0; BLOCK_BYTES]),
    ] {
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Closed);
    }
    doomed.cache.close(Duration::ZERO).unwrap();

    decode.assert_receives(&decode.recv(2, prefill.address(), &[0]), &[0]);
    outcome(&spared).unwrap();
    settle(&prefill, &decode);
}

#[test]
fn caches_come_and_go_on_one_connection_and_leave_nothing_behind() {
    isolated(|| {
        let (prefill, decode) = pair();
        let regions = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            maps.lines().filter(|line| line.contains("memfd:")).count()
        };
        let round = || {
            let [from, to] = [&prefill, &decode]
                .map(|node| Node::on(&node.engine, 1, BLOCK_BYTES, |layout| layout));
            to.probe(&from);
            from.cache.close(PATIENCE).unwrap();
        };
        round();
        let before = (regions(), Resources::now().descriptors.len());
        (0..40).for_each(|_| round());
        // A lane or two may have opened since, but nothing may be kept for each cache.
        eventually("the caches are gone", || {
            regions() < before.0 + 20 && Resources::now().descriptors.len() < before.1 + 20
        });
    });
}

#[test]
fn shutdown_tells_the_peers_returns_the_memory_and_stops_the_threads() {
    isolated(|| {
        let decode = Node::new(builder(Side::Decode));
        let engine = builder(Side::Prefill).build().unwrap();
        let (prefill, loan) = Loan::node(&engine, 4, BLOCK_BYTES);
        let tx = prefill.cache.send_later(1).start().unwrap();
        let [attached, waiting] = [1, 2].map(|id| decode.recv(id, prefill.address(), &[id as u32]));
        decode.probe(&prefill);

        engine.shutdown(PATIENCE).unwrap();
        loan.assert_back();
        for session in [&*tx, &*attached, &*waiting] {
            assert_fails(session, ErrorKind::Closed);
        }
        for refusal in [
            prefill.cache.send(3, [0]).start().map(drop),
            engine.allocate(Layout::opaque(1, 1)).map(drop),
            engine.decline(3, [prefill.address()]),
        ] {
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Closed);
        }
        engine.shutdown(Duration::ZERO).unwrap();
        decode.audit();

        assert!(!Resources::now().threads.is_empty());
        decode.engine.shutdown(PATIENCE).unwrap();
        eventually("no thread is left, though handles are", || Resources::now().threads.is_empty());
    });
}

#[test]
fn a_sender_may_shut_down_the_moment_it_has_succeeded() {
    let decode = Node::new(builder(Side::Decode));
    for id in 0..10 {
        let prefill = Node::sized(builder(Side::Prefill).workers(1), 1, BLOCK_BYTES);
        let (tx, rx) = (prefill.send(id, &[0]), decode.recv(id, prefill.address(), &[0]));
        outcome(&tx).unwrap();
        prefill.engine.shutdown(PATIENCE).unwrap();
        decode.assert_receives(&rx, &[0]);
    }
    decode.audit();
}

/// An owner whose destructor blocks, as one that needs Python's lock may.
struct Blocking {
    began: mpsc::Sender<()>,
    may_end: Mutex<mpsc::Receiver<()>>,
}

impl Drop for Blocking {
    fn drop(&mut self) {
        let _ = self.began.send(());
        let _ = self.may_end.lock().unwrap().recv_timeout(PATIENCE);
    }
}

#[test]
fn a_destructor_that_blocks_holds_up_only_the_close() {
    let ((prefill, decode), blocks) = (pair(), ids(0..BLOCKS));
    let ((began, has_begun), (end, may_end)) = (mpsc::channel(), mpsc::channel());
    let owner = Blocking { began, may_end: may_end.into() };
    let memory = TestMemory::chosen().lend(blocks.len() * BLOCK_BYTES, owner);
    let cache = decode.engine.register(Layout::opaque(BLOCKS, BLOCK_BYTES), [memory]).unwrap();
    // With reads in flight, it is a polling thread that holds the memory last.
    let proxy = Proxy::to(prefill.address());
    proxy.stall_after(BLOCK_BYTES);
    prefill.send(1, &blocks);
    let rx = cache.recv(1, [proxy.address()], &blocks).start().unwrap();
    proxy.await_stall(&rx);

    assert_eq!(cache.close(GLANCE).unwrap_err().kind(), ErrorKind::StillInUse);
    has_begun.recv_timeout(PATIENCE).unwrap();
    released(&rx);
    decode.probe(&prefill);
    assert_eq!(cache.close(Duration::ZERO).unwrap_err().kind(), ErrorKind::StillInUse);
    end.send(()).unwrap();
    cache.close(PATIENCE).unwrap();
    settle(&prefill, &decode);
}

#[test]
fn a_close_or_shutdown_keeps_its_timeout_beside_a_more_patient_one() {
    let engine = builder(Side::Decode).build().unwrap();
    let ((began, has_begun), (end, may_end)) = (mpsc::channel(), mpsc::channel());
    let memory = TestMemory::chosen().lend(4096, Blocking { began, may_end: may_end.into() });
    let cache = engine.register(Layout::opaque(1, 4096), [memory]).unwrap();
    thread::scope(|scope| {
        let closing = scope.spawn(|| cache.close(2 * PATIENCE));
        has_begun.recv_timeout(PATIENCE).unwrap();
        let stopping = scope.spawn(|| engine.shutdown(2 * PATIENCE));
        thread::sleep(GLANCE);

        let began = Instant::now();
        for hasty in [cache.close(Duration::ZERO), engine.shutdown(Duration::ZERO)] {
            assert_eq!(hasty.unwrap_err().kind(), ErrorKind::StillInUse);
        }
        assert!(began.elapsed() < PATIENCE / 2);
        end.send(()).unwrap();
        [closing, stopping].into_iter().for_each(|patient| patient.join().unwrap().unwrap());
    });
}
