//! Leases, the accessors that respect them, and the pool of blocks.

use std::fmt::Debug;

use kvferry::{BlockPool, Blocks, Error, ErrorKind, Page};

use crate::support::*;

#[track_caller]
fn assert_busy(result: Result<impl Debug, Error>) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BlockBusy, "{error}");
}

#[test]
fn a_block_that_is_being_sent_can_only_be_read_or_sent_again() {
    let node = Node::new(builder(Side::Prefill));
    let tx = node.send(1, &[3]);
    assert!(node.holds(1, &[3]));
    assert_busy(node.cache.write(3, &[0; BLOCK_BYTES]));
    assert_busy(node.cache.recv(2, [node.address()], [4, 3]).start());
    node.fill(9, &[2, 4]);

    tx.abort();
    node.fill(9, &[3]);
    node.recv(2, node.address(), &[4, 3]).abort();
    node.audit();
}

#[test]
fn a_block_that_is_being_received_is_nobody_elses() {
    let node = Node::new(builder(Side::Prefill));
    let rx = node.recv(1, node.address(), &[3]);
    assert_busy(node.cache.read(3, &mut [0; BLOCK_BYTES]));
    assert_busy(node.cache.write(3, &[0; BLOCK_BYTES]));
    assert_busy(node.cache.send(2, [4, 3]).start());
    assert_busy(node.cache.recv(2, [node.address()], [4, 3]).start());
    assert!(node.cache.recv(2, [node.address()], [4, 4]).start().is_err());
    node.fill(9, &[2, 4]);

    rx.abort();
    node.reuse(&rx, &[3]);
    node.audit();
}

#[test]
fn the_rest_of_a_page_that_is_partly_handed_over_can_be_written() {
    let (prefill, decode) = (Shard::small(Side::Prefill, 0, 1), Shard::small(Side::Decode, 0, 1));
    let (tx, wanted) = (prefill.cache.send_later(1).start().unwrap(), Blocks::new([6, 1], 0..7));
    let rx = decode.cache.recv(1, [prefill.address()], &wanted).start().unwrap();
    let write = |layer, tokens: std::ops::Range<u32>| {
        let bytes = vec![1; tokens.len() * 4 * 64];
        prefill.cache.write(Page::new(2).layer(layer).component(1).tokens(tokens), &bytes)
    };

    let head = Blocks::new([5, 2], 0..6);
    prefill.compute(1, &head, 0..2);
    tx.push(&head, 0..2, None).unwrap();
    assert_busy(write(1, 1..2));
    assert_busy(write(0, 1..3));
    write(1, 2..4).unwrap();
    write(2, 0..4).unwrap();

    prefill.compute(1, &head, 2..4);
    tx.push(&head, 2.., None).unwrap();
    let tail = Blocks::new([2], 6..7);
    prefill.compute(1, &tail, 0..4);
    tx.push(&tail, .., None).unwrap();
    assert_busy(write(3, 2..3));
    write(3, 3..4).unwrap();

    tx.finish([]).unwrap();
    received(&rx);
    decode.assert_holds_only(1, &wanted);
    write(0, 0..4).unwrap();
}

#[test]
fn a_shared_prefix_is_held_until_its_last_send_ends() {
    let (prefill, decode) = pair();
    prefill.fill(1, &[0, 1, 2]);
    prefill.fill(1, &[3, 4, 5]);
    let sends = [(1, [0, 1, 2]), (2, [0, 1, 5]), (3, [0, 4, 5])]
        .map(|(id, blocks)| prefill.cache.send(id, blocks).start_on(&prefill.queue).unwrap());
    let is_writable = |block| prefill.cache.write(block, &prefill.read(block)).is_ok();

    decode.assert_receives(&decode.recv(1, prefill.address(), &[7, 8, 9]), &[7, 8, 9]);
    assert_eq!([0, 1, 2, 5].map(is_writable), [false, false, true, false]);
    sends[1].abort();
    assert_eq!([0, 1, 2, 5].map(is_writable), [false, true, true, false]);
    received(&decode.recv(3, prefill.address(), &[10, 11, 12]));
    assert!(decode.holds(1, &[10, 11, 12]));
    assert_eq!([0, 1, 2, 5].map(is_writable), [true; 4]);
    settle(&prefill, &decode);
}

#[test]
fn a_pool_hands_out_no_block_that_an_allocation_or_a_transfer_holds() {
    let prefill = Node::new(builder(Side::Prefill));
    let decode = Node::sized(builder(Side::Decode), 7, BLOCK_BYTES);
    let pool = BlockPool::new(&decode.cache).unwrap();
    let (kept, lent) = (pool.allocate(2).unwrap(), pool.allocate(4).unwrap());
    let (rx, lent_ids) = (decode.recv(1, prefill.address(), &lent), lent.to_vec());
    drop(lent);

    assert_eq!(pool.available(), 2);
    let error = pool.allocate(3).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("4 await their release"), "{error}");
    let rest = pool.clone().allocate(2).unwrap();
    let mut all = [&kept, &lent_ids[..], &rest].concat();
    all.sort_unstable();
    assert_eq!(all, ids(0..8));

    prefill.send(1, &ids(0..4));
    decode.assert_receives(&rx, &lent_ids);
    assert!(pool.allocate(4).unwrap().iter().all(|block| lent_ids.contains(block)));
    drop((kept, rest));
    assert_eq!(pool.available(), 8);

    decode.cache.close(PATIENCE).unwrap();
    assert_eq!((pool.available(), pool.allocate(1).unwrap_err().kind()), (0, ErrorKind::Closed));
}
