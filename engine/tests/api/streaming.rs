//! Blocks that come late or piece by piece, and prefix hits.

use kvferry::{Blocks, ErrorKind, EventKind, Gate, Phase, Queue, RecvSession, SendSession};

use crate::support::*;

fn shards() -> (Shard, Shard) {
    (Shard::small(Side::Prefill, 0, 1), Shard::small(Side::Decode, 0, 1))
}

fn without_blocks(id: u64, prefill: &Shard, decode: &Shard) -> (SendSession, RecvSession) {
    let tx = prefill.cache.send_later(id).start().unwrap();
    let rx = decode.cache.recv_later(id, [prefill.address()]).start().unwrap();
    reaches(&rx, Phase::Preparing);
    (tx, rx)
}

#[test]
fn layers_leave_while_later_ones_are_still_to_be_computed() {
    let (prefill, decode) = shards();
    let (from, to) = (Blocks::new([3, 0, 7], 0..10), Blocks::new([1, 2, 4], 0..10));
    let (tx, rx) = without_blocks(1, &prefill, &decode);
    rx.supply(&to, None).unwrap();
    for layer in 0..4 {
        prefill.compute(1, &from, layer..layer + 1);
        tx.push(&from, layer..=layer, None).unwrap();
        reaches(&rx, Phase::Transferring);
    }
    // Every byte arrives before `finish`, yet the transfer is not over.
    eventually("the receiver has read all that there is", || {
        decode.engine.snapshot().sessions[0].waiting_for.contains("hand over more")
    });
    assert_eq!(rx.try_outcome(), None);

    tx.finish(b"first token").unwrap();
    let receipt = received(&rx);
    assert_eq!((receipt.side_data(), receipt.bytes()), (&b"first token"[..], decode.bytes_of(&to)));
    decode.assert_holds_only(1, &to);
}

#[test]
fn a_late_receiver_gets_all_that_was_pushed() {
    let (prefill, decode) = shards();
    let tx = prefill.cache.send_later(1).start().unwrap();
    for chunk in [Blocks::new([3], 0..3), Blocks::new([3, 5, 0], 3..9), Blocks::new([0], 9..11)] {
        prefill.compute(1, &chunk, 0..4);
        tx.push(chunk, .., None).unwrap();
    }
    tx.finish([]).unwrap();
    let to = Blocks::new([7, 6, 5], 0..11);
    received(&decode.cache.recv(1, [prefill.address()], &to).start().unwrap());
    decode.assert_holds_only(1, &to);
}

#[test]
fn a_push_waits_for_its_own_gate_and_every_earlier_one() {
    let ((prefill, decode), blocks) = (shards(), Blocks::new([1], 0..4));
    let (tx, rx) = without_blocks(1, &prefill, &decode);
    let [first, second, ours] = [(); 3].map(|()| Gate::new());
    prefill.compute(1, &blocks, 0..4);
    tx.push(&blocks, ..2, Some(&first)).unwrap();
    tx.push(&blocks, 2.., Some(&second)).unwrap();
    tx.finish([]).unwrap();
    rx.supply(&blocks, Some(&ours)).unwrap();

    second.open();
    assert_eq!((tx.status().phase, tx.demand()), (Phase::Preparing, None));
    first.open();
    assert_eq!(tx.status().phase, Phase::Transferring);
    stays_undecided(&rx);
    ours.open();
    received(&rx);
    decode.assert_holds_only(1, &blocks);
}

#[test]
fn a_send_that_finishes_with_a_layer_or_token_missing_fails_both_sides() {
    let ((prefill, decode), wanted) = (shards(), Blocks::new([0, 1], 0..8));
    for (id, tokens, layers) in [(1, 0..8, 0..3), (2, 0..7, 0..4), (3, 1..8, 0..4)] {
        let (tx, rx) = without_blocks(id, &prefill, &decode);
        rx.supply(&wanted, None).unwrap();
        tx.push(Blocks::new([0, 1], tokens), layers, None).unwrap();
        tx.finish([]).unwrap();
        assert_fails(&rx, ErrorKind::Mismatch);
        assert_fails(&tx, ErrorKind::Mismatch);
        released(&rx);
    }
}

#[test]
fn a_refused_push_or_supply_changes_nothing() {
    let ((prefill, decode), blocks) = (shards(), Blocks::new([0, 1], 0..8));
    let (tx, rx) = without_blocks(1, &prefill, &decode);
    let assert_invalid = |result: Result<(), kvferry::Error>| {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    };
    prefill.compute(1, &Blocks::new([0], 0..2), 0..4);
    tx.push(Blocks::new([0], 0..2), .., None).unwrap();
    assert_invalid(tx.push(Blocks::new([0, 2], 3..8), .., None));
    assert_invalid(tx.push(Blocks::new([2], 4..8), 4..6, None));
    prefill.compute(2, &Blocks::new([2], 4..8), 0..4);
    assert_invalid(rx.supply([8], None));
    rx.supply(&blocks, None).unwrap();
    assert_invalid(rx.supply([2, 3], None));
    assert_eq!(rx.try_released(), None);

    let rest = Blocks::new([0, 1], 2..8);
    prefill.compute(1, &rest, 0..4);
    tx.push(rest, .., None).unwrap();
    tx.finish([]).unwrap();
    assert_invalid(tx.finish([]));
    received(&rx);
    decode.assert_holds_only(1, &blocks);
}

#[test]
fn sessions_without_blocks_hear_of_a_failure_and_then_take_none() {
    let ((prefill, decode), blocks) = (shards(), Blocks::new([0], 0..4));
    let (tx, rx) = without_blocks(1, &prefill, &decode);
    tx.fail("the prompt is too long");
    let cause = assert_fails(&rx, ErrorKind::Failed);
    assert_eq!(rx.supply(&blocks, None), Err(cause));
    assert_eq!(tx.push(&blocks, .., None).unwrap_err().kind(), ErrorKind::Failed);
    [prefill, decode].iter().for_each(|shard| shard.compute(1, &blocks, 0..4));
}

#[test]
fn after_a_partial_prefix_hit_only_the_rest_moves() {
    let ((prefill, decode), from) = (shards(), Blocks::new([4, 5, 6, 7], 0..15));
    prefill.compute(1, &from, 0..4);
    let tx = prefill.cache.send(1, &from).start().unwrap();
    let to = Blocks::new([2, 0, 1], 6..15);
    let rx = decode.cache.recv(1, [prefill.address()], &to).start().unwrap();
    assert_eq!(received(&rx).bytes(), decode.bytes_of(&to));
    assert_eq!(outcome(&tx).unwrap().bytes(), decode.bytes_of(&to));
    decode.assert_holds_only(1, &to);
}

#[test]
fn demand_shows_what_all_ranks_need_once_all_have_their_blocks() {
    let prefill = Shard::small(Side::Prefill, 0, 1);
    let decode = [0, 1].map(|rank| Shard::small(Side::Decode, rank, 2));
    let wanted = [Blocks::new([1], 8..12), Blocks::new([3, 2], 5..12)];
    let (tx, first) = without_blocks(1, &prefill, &decode[0]);
    first.supply(&wanted[0], None).unwrap();
    let second = decode[1].cache.recv_later(1, [prefill.address()]).start().unwrap();
    reaches(&second, Phase::Preparing);
    assert_eq!(tx.demand(), None);
    second.supply(&wanted[1], None).unwrap();
    eventually("the demand is known", || tx.demand().is_some());
    assert_eq!(tx.demand().unwrap().tokens(0), Some(5..12));

    let needed = Blocks::new([6, 7], 5..12);
    prefill.compute(1, &needed, 0..4);
    tx.push(needed, .., None).unwrap();
    tx.finish([]).unwrap();
    for ((rank, rx), wanted) in decode.iter().zip([first, second]).zip(&wanted) {
        received(&rx);
        rank.assert_holds_only(1, wanted);
    }
    outcome(&tx).unwrap();
    assert_eq!(tx.demand(), None);
}

#[test]
fn a_full_prefix_hit_moves_only_the_side_data_and_frees_the_offer() {
    let ((prefill, decode), from) = (shards(), Blocks::new([4, 5], 0..8));
    let assert_empty_success = |tx: &SendSession, rx: &RecvSession| {
        let receipt = outcome(rx).unwrap();
        assert_eq!(
            (receipt.bytes(), receipt.link(), receipt.side_data()),
            (0, None, &b"token"[..])
        );
        assert_eq!(outcome(tx).unwrap().bytes(), 0);
    };
    prefill.compute(1, &from, 0..4);
    let tx = prefill.cache.send(1, &from).side_data(b"token").start().unwrap();
    let rx = decode.cache.recv(1, [prefill.address()], Blocks::default()).start().unwrap();
    assert_empty_success(&tx, &rx);

    let (tx, rx) = without_blocks(2, &prefill, &decode);
    rx.supply(Blocks::new([], 8..8), None).unwrap();
    eventually("the demand is known", || tx.demand().is_some());
    assert_eq!(tx.demand().unwrap().tokens(0), None);
    tx.finish(b"token").unwrap();
    assert_empty_success(&tx, &rx);
    decode.assert_holds_only(1, &Blocks::default());
    assert_eq!(decode.engine.snapshot().peers[0].lanes, 0);
}

#[test]
fn a_queued_session_that_nobody_can_feed_any_more_is_aborted() {
    let (prefill, decode) = pair();
    let send_later = |id| prefill.cache.send_later(id).start_on(&prefill.queue).unwrap();
    let recv_later =
        |id| decode.cache.recv_later(id, [prefill.address()]).start_on(&decode.queue).unwrap();

    let (tx, rx) = (send_later(1), decode.recv(1, prefill.address(), &[1]));
    tx.push([1], .., None).unwrap();
    drop(tx.clone());
    reaches(&rx, Phase::Transferring);
    drop(tx);
    assert!(assert_fails(&rx, ErrorKind::Aborted).to_string().contains("before `finish`"));

    let (tx, rx) = (prefill.send(2, &[2]), recv_later(2));
    rx.supply([u32::MAX], None).unwrap_err();
    drop(rx);
    assert!(assert_fails(&tx, ErrorKind::Aborted).to_string().contains("before `supply`"));

    // Once it has all that it needs, the queue carries it on.
    let (tx, gate) = (send_later(3), Gate::new());
    tx.push([3], .., Some(&gate)).unwrap();
    tx.finish([]).unwrap();
    let rx = recv_later(3);
    rx.supply([3], None).unwrap();
    drop((tx, rx));
    gate.open();
    let mut events = Vec::new();
    decode.queue.poll(&mut events, Queue::ALL, PATIENCE);
    let mut third = events.iter().filter(|event| event.id().as_u64() == Some(3));
    assert!(matches!(third.next().unwrap().kind(), EventKind::Outcome(Ok(_))));
}

#[test]
fn a_future_does_not_keep_alive_a_session_that_nobody_can_feed() {
    let (prefill, decode) = shards();
    let (tx, rx) = without_blocks(1, &prefill, &decode);
    let _waiting = tx.released();
    drop(tx);
    assert_fails(&rx, ErrorKind::Aborted);
}

#[test]
fn a_second_gate_is_refused_and_does_not_replace_the_first() {
    let ((prefill, decode), gates) = (pair(), [Gate::new(), Gate::new()]);
    let send = prefill.cache.send(1, [1]).gate(&gates[0]).gate(&gates[1]);
    let recv = decode.cache.recv(1, [prefill.address()], [1]).gate(&gates[0]).gate(&gates[1]);
    for error in [send.start().unwrap_err(), recv.start().unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("one gate"), "{error}");
    }
    settle(&prefill, &decode);
}
