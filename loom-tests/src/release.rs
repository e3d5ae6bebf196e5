//! The last lease token against release.

use kvferry::Release;

use super::*;

#[test]
fn release_waits_for_the_last_token() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, _, reads) = receiving::<2>(&rig, &cache, &queue);
        let links = reads.map(|read| {
            let rx = rx.clone();
            meanwhile(&rig, move |rig| {
                assert_eq!(rx.try_released(), None, "released while a read can write");
                rig.complete(read);
            })
        });
        let outcome = rx.abort().outcome;
        links.into_iter().for_each(|link| link.join().unwrap());
        assert_eq!(drain(&queue), [EventKind::Outcome(outcome), EventKind::Release(Release::Safe)]);
        assert_eq!(rig.leftovers(), [""; 0]);
    });
}

#[test]
fn released_blocks_can_be_leased_at_once() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, _, [read]) = receiving(&rig, &cache, &queue);
        let link = meanwhile(&rig, |rig| rig.complete(read));
        rx.abort();
        assert_eq!(rx.wait_released(), Release::Safe);
        cache.recv(ID + 1, [Rig::PEER], [0]).start().unwrap();
        link.join().unwrap();
    });
}

#[test]
fn one_leaked_token_leaks_the_lease() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, _, [jammed, sound]) = receiving(&rig, &cache, &queue);
        let link = meanwhile(&rig, |rig| rig.leak(jammed));
        rig.complete(sound);
        assert_eq!(rx.wait_released(), Release::Leaked);
        assert!(!is_writable(&cache, 0) && !is_writable(&cache, 1));
        link.join().unwrap();
    });
}

#[test]
fn blocks_supplied_during_an_abort_come_back() {
    model(|| {
        let (_rig, _engine, cache) = Rig::new();
        let rx = cache.recv_later(ID, [Rig::PEER]).start().unwrap();
        let session = rx.clone();
        let supplier = spawn(move || session.supply([0], None));
        assert_eq!(rx.abort().release, Some(Release::Safe));
        assert!(matches!(kind(supplier.join().unwrap()), Ok(()) | Err(ErrorKind::Aborted)));
        assert!(is_writable(&cache, 0));
    });
}
