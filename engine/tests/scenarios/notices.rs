//! Control messages that are lost, late, repeated or not understood.

use std::time::Instant;

use kvferry::{ErrorKind, Gate, Phase, TransferId};

use crate::support::*;

const BOTH_WAYS: [Toward; 2] = [Toward::Prefill, Toward::Decode];

fn cause(code: u16, text: &str) -> Vec<u8> {
    [&code.to_le_bytes()[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

fn failure(toward: Toward, session: u64, code: u16) -> Frame {
    let body = [&1u32.to_le_bytes()[..], &session.to_le_bytes(), &cause(code, "a notice")].concat();
    Frame { toward, kind: kind::FAIL, body }
}

fn decline(id: u64) -> Frame {
    let (attempt_and_consumer, cause) = ([0; 8], cause(ErrorKind::Declined.code(), "a notice"));
    let body = [&[0][..], &id.to_le_bytes(), &attempt_and_consumer, &cause].concat();
    Frame { toward: Toward::Prefill, kind: kind::DECLINE, body }
}

fn truncations(frame: Frame) -> impl Iterator<Item = Frame> {
    (0..frame.body.len()).map(move |len| Frame { body: frame.body[..len].into(), ..frame.clone() })
}

#[test]
fn late_repeated_unknown_and_malformed_notices_change_nothing() {
    isolated(|| {
        let ((prefill, decode), gate) = (pair(), Gate::new());
        let proxy = Proxy::to(prefill.address());
        let gated = |id, block| {
            let tx = prefill.send(id, &[block]);
            let rx = decode.cache.recv(id, [proxy.address()], [block]).gate(&gate);
            let rx = rx.start_on(&decode.queue).unwrap();
            reaches(&rx, Phase::Preparing);
            (tx, rx)
        };
        let (finished_tx, finished) =
            (prefill.send(1, &[1]), decode.recv(1, proxy.address(), &[1]));
        decode.assert_receives(&finished, &[1]);
        let (aborted_tx, aborted) = gated(2, 2);
        aborted_tx.abort();
        decode.reuse(&aborted, &[2]);
        let (live_tx, live) = gated(3, 3);
        let ended = || [&*finished_tx, &finished, &aborted_tx, &aborted].map(outcome);
        let before = ended();

        let mut noise =
            [kind::FAIL, kind::DONE, kind::COMMIT].map(|kind| proxy.seen(kind)).concat();
        noise.extend([decline(1), decline(2)]);
        noise.extend(truncations(decline(3)));
        for toward in BOTH_WAYS {
            let code = ErrorKind::Failed.code();
            let others = [proxy.session_of(1), proxy.session_of(2), 0, u64::MAX];
            noise.extend(others.map(|session| failure(toward, session, code)));
            let for_the_live_one = failure(toward, proxy.session_of(3), code);
            noise.push(Frame { kind: 9999, ..for_the_live_one.clone() });
            noise.extend(truncations(for_the_live_one));
            noise.push(Frame { toward, kind: kind::FAIL, body: vec![0xff; 64] });
        }
        noise.iter().chain(&noise).for_each(|frame| proxy.inject(frame));
        decode.probe_via(&prefill, proxy.address());

        assert_eq!(ended(), before);
        for node in [&prefill, &decode] {
            let snapshot = node.engine.snapshot();
            let live: Vec<_> = snapshot.sessions.iter().map(|session| &session.id).collect();
            assert_eq!((live, snapshot.waiting_requests), (vec![&TransferId::from(3)], 0));
        }
        gate.open();
        decode.assert_receives(&live, &[3]);
        outcome(&live_tx).unwrap();
        assert_eq!(proxy.seen(kind::OPEN_CONTROL).len(), 1, "the connection must survive");
        settle(&prefill, &decode);
    });
}

/// It also shows that the frames above are ignored for the intended reason, not for being misbuilt.
#[test]
fn a_notice_from_a_later_release_ends_the_session_with_its_text() {
    isolated(|| {
        let (prefill, decode) = pair();
        let proxy = Proxy::to(prefill.address());
        let tx = prefill.cache.send_later(1).start_on(&prefill.queue).unwrap();
        let rx = decode.recv(1, proxy.address(), &[0]);
        reaches(&rx, Phase::Preparing);
        for toward in BOTH_WAYS {
            let mut notice = failure(toward, proxy.session_of(1), 60_000);
            notice.body.extend(b"a new field");
            proxy.inject(&notice);
        }
        for session in [&*tx, &*rx] {
            assert!(assert_fails(session, ErrorKind::Unknown).to_string().ends_with("a notice"));
        }
        let declined = prefill.send(2, &[0]);
        proxy.inject(&decline(2));
        assert_fails(&declined, ErrorKind::Declined);
        settle(&prefill, &decode);
    });
}

#[test]
fn an_earlier_attempts_messages_do_nothing_to_a_later_one() {
    isolated(|| {
        let ((prefill, decode), blocks) = (pair(), ids(0..8));
        let proxy = Proxy::to(prefill.address());
        let attempt = |number, gate: &Gate| {
            let id = TransferId::from(7).with_attempt(number);
            let tx = prefill.cache.send(&id, &blocks).start_on(&prefill.queue).unwrap();
            let rx = decode.cache.recv(id, [proxy.address()], &blocks).gate(gate);
            (tx, rx.start_on(&decode.queue).unwrap())
        };
        // The first attempt gets as far as its commit, the second is aborted on both sides.
        let (open, closed) = (Gate::new(), Gate::new());
        open.open();
        proxy.hold(kind::COMMIT);
        proxy.hold(kind::FAIL);
        for (number, gate) in [(0, &open), (1, &closed)] {
            let (tx, rx) = attempt(number, gate);
            proxy.await_seen(kind::COMMIT, 1);
            reaches(&rx, Phase::Preparing);
            rx.abort();
            tx.abort();
            released(&rx);
        }
        proxy.await_seen(kind::FAIL, 3);
        let mut old = proxy.frames();
        old.retain(|frame| frame.kind == kind::FAIL || frame.kind > kind::REQUEST);

        prefill.fill(7, &blocks);
        let (tx, rx) = attempt(2, &closed);
        reaches(&rx, Phase::Preparing);
        proxy.resume();
        old.iter().for_each(|frame| proxy.inject(frame));
        decode.probe_via(&prefill, proxy.address());
        assert_eq!((tx.try_outcome(), rx.status().phase), (None, Phase::Preparing));
        closed.open();
        decode.assert_receives(&rx, &blocks);
        outcome(&tx).unwrap();
        settle(&prefill, &decode);
    });
}

/// Loses every frame of one kind, while only `impatient` has a stall clock that runs out.
fn lose(lost: u16, impatient: Side) {
    isolated(|| {
        let node = |side| {
            let stall = if side == impatient { short() } else { FOR_EVER };
            // Heartbeats come four times a `peer_timeout`, so at least one falls within the stall.
            Node::new(builder(side).stall_timeout(stall).peer_timeout(short() * 3))
        };
        let (prefill, decode) = (node(Side::Prefill), node(Side::Decode));
        let (proxy, blocks, began) = (Proxy::to(prefill.address()), ids(0..8), Instant::now());
        proxy.hold(lost);
        let (tx, rx) = (prefill.send(1, &blocks), decode.recv(1, proxy.address(), &blocks));

        let error = assert_fails(&rx, ErrorKind::Stalled);
        assert_eq!(error.is_from_peer(), impatient == Side::Prefill);
        assert!(began.elapsed() >= short());
        assert_eq!(proxy.seen(lost).len(), 1);
        proxy.await_seen(kind::FAIL, 1);
        let mut before_the_end =
            proxy.frames().into_iter().take_while(|frame| frame.kind != kind::FAIL);
        assert!(before_the_end.any(|frame| frame.kind == kind::PING));
        if lost == kind::DONE {
            assert_fails(&tx, ErrorKind::Stalled);
        } else {
            outcome(&tx).expect("a commit is final");
        }
        released(&rx);
        assert!(decode.holds(1, &blocks), "all data had arrived");

        decode.plant_canary(&blocks);
        proxy.resume();
        decode.probe_via(&prefill, proxy.address());
        assert_fails(&rx, ErrorKind::Stalled);
        settle(&prefill, &decode);
    });
}

#[test]
fn a_lost_done_ends_by_the_senders_stall_clock() {
    lose(kind::DONE, Side::Prefill);
}

#[test]
fn a_lost_done_ends_by_the_receivers_stall_clock() {
    lose(kind::DONE, Side::Decode);
}

#[test]
fn a_lost_commit_fails_the_receiver_by_its_stall_clock() {
    lose(kind::COMMIT, Side::Decode);
}
