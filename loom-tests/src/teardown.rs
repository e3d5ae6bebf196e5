//! Dropping handles, closing and shutting down.

use std::time::Duration;

use kvferry::Release;
use kvferry::sim::Said::{Commit, Fail};

use super::*;

#[test]
fn the_last_handle_aborts_once() {
    model(|| {
        let (rig, _engine, cache) = Rig::new();
        let (tx, reader) = sending(&rig, &cache);
        let future = tx.outcome();
        let threads = [spawn(move || drop(future)), meanwhile(&rig, move |rig| rig.done(reader))];
        drop(tx);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(matches!(rig.said()[..], [Commit | Fail]));
        assert!(is_writable(&cache, 0));
        assert_eq!(rig.leftovers(), [""; 0]);
    });
}

#[test]
fn everything_can_be_dropped_with_a_read_in_flight() {
    model(|| {
        let ((rig, engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, _, [read]) = receiving(&rig, &cache, &queue);
        let link = meanwhile(&rig, |rig| rig.complete(read));
        drop((engine, cache, rx, queue));
        link.join().unwrap();
        assert_eq!(rig.said().last(), Some(&Fail));
        assert_eq!(rig.leftovers(), [""; 0]);
    });
}

#[test]
fn no_session_slips_past_a_shutdown() {
    model(|| {
        let (rig, engine, cache) = Rig::new();
        let stopping = engine.clone();
        let stopper = spawn(move || stopping.shutdown(Duration::ZERO));
        let tx = cache.send(ID, [0]).start();
        // It may find the blocks of a start that is about to be refused.
        assert!(matches!(kind(stopper.join().unwrap()), Ok(()) | Err(ErrorKind::StillInUse)));
        assert_eq!(kind(tx.and_then(|tx| tx.try_outcome().unwrap())), Err(ErrorKind::Closed));
        engine.shutdown(Duration::ZERO).unwrap();
        assert_eq!(rig.leftovers(), [""; 0]);
    });
}

#[test]
fn no_session_slips_past_a_close() {
    model(|| {
        let (_rig, _engine, cache) = Rig::new();
        let closing = cache.clone();
        let closer = spawn(move || closing.close(Duration::ZERO));
        let rx = cache.recv(ID, [Rig::PEER], [0]).start();
        assert!(matches!(kind(closer.join().unwrap()), Ok(()) | Err(ErrorKind::StillInUse)));
        assert_eq!(kind(rx.and_then(|rx| rx.try_outcome().unwrap())), Err(ErrorKind::Closed));
        cache.close(Duration::ZERO).unwrap();
    });
}

#[test]
fn a_shutdown_frees_no_memory_that_a_read_can_write() {
    model(|| {
        let ((rig, engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, _, [first, last]) = receiving(&rig, &cache, &queue);
        let link = meanwhile(&rig, |rig| rig.complete(first));
        assert_eq!(kind(engine.shutdown(Duration::ZERO)), Err(ErrorKind::StillInUse));
        assert_eq!(rx.try_released(), None);
        rig.complete(last);
        link.join().unwrap();
        assert_eq!(rx.try_released(), Some(Release::Safe));
        engine.shutdown(Duration::ZERO).unwrap();
    });
}
