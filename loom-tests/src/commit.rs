//! Abort against commit.

use kvferry::Release;
use kvferry::sim::Said::{Commit, Done, Fail};
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn a_reader_hears_the_outcome_that_abort_returns() {
    model(|| {
        let (rig, _engine, cache) = Rig::new();
        let (tx, reader) = sending(&rig, &cache);
        let peer = meanwhile(&rig, move |rig| rig.done(reader));
        let ending = tx.abort();
        assert_eq!(ending.release, Some(Release::Safe));
        assert!(is_writable(&cache, 0));
        let said = rig.said();
        peer.join().unwrap();
        assert_eq!(
            [said, rig.said()].concat(),
            [if ending.outcome.is_ok() { Commit } else { Fail }]
        );
        assert_eq!(tx.try_outcome(), Some(ending.outcome));
    });
}

#[test]
fn no_commit_follows_the_first_step_of_an_abort() {
    model(|| {
        let (rig, _engine, cache) = Rig::new();
        let (tx, reader) = sending(&rig, &cache);
        let has_begun = Arc::new(AtomicBool::new(false));
        let seen = has_begun.clone();
        let peer = meanwhile(&rig, move |rig| {
            let is_late = seen.load(Ordering::Acquire);
            rig.done(reader);
            is_late
        });
        Rig::begin_abort(&tx);
        has_begun.store(true, Ordering::Release);
        let outcome = tx.abort().outcome;
        if peer.join().unwrap() {
            assert_eq!((kind(outcome), rig.said()), (Err(ErrorKind::Aborted), vec![Fail]));
        }
    });
}

#[test]
fn each_of_two_readers_gets_one_answer() {
    model(|| {
        let (rig, engine, cache) = Rig::new();
        let tx = cache.send(ID, [0]).start().unwrap();
        let readers = [0, 1].map(|rank| rig.request(ID, rank, 2));
        let peers = readers.map(|reader| meanwhile(&rig, move |rig| rig.done(reader)));
        engine.abort(ID);
        let outcome = tx.try_outcome().unwrap();
        peers.into_iter().for_each(|peer| peer.join().unwrap());
        match rig.said()[..] {
            [Commit, Commit] => assert!(outcome.is_ok()),
            [Commit | Fail, Fail] => assert!(outcome.is_err()),
            ref said => panic!("the readers heard {said:?}"),
        }
    });
}

#[test]
fn two_aborts_agree() {
    model(|| {
        let (rig, _engine, cache) = Rig::new();
        let (tx, _) = sending(&rig, &cache);
        let other = tx.clone();
        let failing = spawn(move || other.fail("no memory"));
        assert_eq!(tx.abort(), failing.join().unwrap());
        assert_eq!(rig.said(), [Fail]);
    });
}

#[test]
fn a_receive_has_one_outcome() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, connection, [read]) = receiving(&rig, &cache, &queue);
        rig.complete(read);
        assert_eq!((rig.said(), rx.try_outcome()), (vec![Done], None));
        let session = rx.clone();
        let peer = meanwhile(&rig, move |rig| rig.commit(connection, &session));
        let ending = rx.abort();
        peer.join().unwrap();
        assert_eq!(ending.release, Some(Release::Safe));
        let events = [EventKind::Outcome(ending.outcome), EventKind::Release(Release::Safe)];
        assert_eq!(drain(&queue), events);
    });
}
