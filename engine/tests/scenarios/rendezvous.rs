//! Sides that disagree, give up early or start twice.

use kvferry::{ErrorKind, Gate, Layout, Phase, Release};

use crate::support::*;

#[track_caller]
fn assert_mismatch(id: u64, prefill: &Node, offered: u32, decode: &Node, words: [&str; 2]) {
    let expected = ids(0..8);
    let tx = prefill.send(id, &ids(0..offered));
    let rx = decode.recv(id, prefill.address(), &expected);
    for session in [&*tx, &*rx] {
        let text = assert_fails(session, ErrorKind::Mismatch).to_string();
        assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
    }
    released(&rx);
    let is_untouched = |&block: &u32| decode.read(block) == vec![0; decode.block_bytes];
    assert!(expected.iter().all(is_untouched), "bytes moved in spite of the mismatch");
}

#[test]
fn another_count_layout_or_fingerprint_fails_both_sides_and_names_the_difference() {
    isolated(|| {
        let (prefill, decode) = pair();
        assert_mismatch(1, &prefill, 1, &decode, ["expects 8 blocks", "offered 1 block"]);
        assert_mismatch(2, &prefill, 9, &decode, ["expects 8 blocks", "offered 9 blocks"]);

        let smaller = Node::on(&prefill.engine, 8, 4096, |layout| layout);
        assert_mismatch(3, &smaller, 8, &decode, ["16384", "4096"]);
        let model = |name: &'static str| move |layout: Layout| layout.fingerprint(name);
        let llama = Node::on(&prefill.engine, 8, BLOCK_BYTES, model("llama"));
        let qwen = Node::on(&decode.engine, 8, BLOCK_BYTES, model("qwen"));
        assert_mismatch(4, &llama, 8, &qwen, ["llama", "qwen"]);

        [smaller, llama, qwen].iter().for_each(Node::audit);
        settle(&prefill, &decode);
    });
}

#[test]
fn a_decline_frees_the_offer_in_either_order() {
    isolated(|| {
        let (prefill, decode) = pair();
        // The first decline has to make the connection.
        let offered = prefill.send(1, &[0]);
        decode.engine.decline(1, [prefill.address()]).unwrap();
        assert!(assert_fails(&offered, ErrorKind::Declined).is_from_peer());
        prefill.reuse(&offered, &[0]);

        decode.engine.decline(2, [prefill.address()]).unwrap();
        decode.probe(&prefill);
        let late = prefill.send(2, &[1]);
        assert_eq!(late.try_outcome().unwrap().unwrap_err().kind(), ErrorKind::Declined);
        assert_eq!(late.try_released(), Some(Release::Safe));
        settle(&prefill, &decode);
    });
}

#[test]
fn a_receive_that_is_aborted_before_it_connects_or_starts_frees_the_offer() {
    isolated(|| {
        let (prefill, decode) = pair();
        let offered = prefill.send(1, &[0]);
        assert_eq!(decode.engine.abort(1), []);
        let stillborn = decode.recv(1, prefill.address(), &[0]);
        assert_eq!(stillborn.status().phase, Phase::Aborted);
        assert_fails(&offered, ErrorKind::Aborted);

        decode.recv(2, prefill.address(), &[1]).abort();
        decode.probe(&prefill);
        assert_eq!(prefill.send(2, &[1]).status().phase, Phase::Failed);
        settle(&prefill, &decode);
    });
}

#[test]
fn a_senders_abort_ends_the_receive_in_every_order() {
    isolated(|| {
        let (prefill, decode) = pair();
        let ask = |id| decode.recv(id, prefill.address(), &[id as u32]);

        prefill.send(1, &[0]).abort();
        assert_fails(&ask(1), ErrorKind::Aborted);

        assert_eq!(prefill.engine.abort(2), []);
        assert_fails(&ask(2), ErrorKind::Aborted);
        assert_eq!(prefill.send(2, &[0]).status().phase, Phase::Aborted);

        let waiting = ask(3);
        eventually("the request waits", || prefill.engine.snapshot().waiting_requests == 1);
        assert_eq!(prefill.engine.abort(3), []);
        assert!(assert_fails(&waiting, ErrorKind::Aborted).is_from_peer());
        settle(&prefill, &decode);
    });
}

#[test]
fn starting_an_id_twice_is_refused_and_harms_nothing() {
    isolated(|| {
        let ((prefill, decode), gate) = (pair(), Gate::new());
        let tx = prefill.send(1, &[0, 1]);
        let rx = decode.cache.recv(1, [prefill.address()], [0, 1]).gate(&gate);
        let rx = rx.start_on(&decode.queue).unwrap();
        reaches(&rx, Phase::Preparing);
        let assert_refused = || {
            let send = prefill.cache.send(1, [2, 3]).start_on(&prefill.queue);
            let recv = decode.cache.recv(1, [prefill.address()], [2, 3]).start_on(&decode.queue);
            for error in [send.unwrap_err(), recv.unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::DuplicateId, "{error}");
            }
            prefill.plant_canary(&[2, 3]);
            decode.plant_canary(&[2, 3]);
        };
        let assert_turned_away = || {
            let rival = Node::new(builder(Side::Decode));
            assert_fails(&rival.recv(1, prefill.address(), &[0, 1]), ErrorKind::DuplicateId);
            rival.audit();
        };

        assert_refused();
        assert_turned_away();
        gate.open();
        decode.assert_receives(&rx, &[0, 1]);
        outcome(&tx).unwrap();
        assert_refused();
        assert_turned_away();
        settle(&prefill, &decode);
    });
}
