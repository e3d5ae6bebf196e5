//! What holds on both one-sided links. Each check takes a pair whose server packs [`tiny`] runs.

use std::time::Duration;

use kvferry_transport::{Completion, LaneId, Link, Memory, Run};

use crate::support::*;

pub fn tiny(offset: u32) -> Vec<Run> {
    vec![Run { destination: place(0, 0, 64), ..strided(offset, 64, 500) }]
}

/// The server must have one buffer for packing.
pub fn a_frozen_reader_loses_its_buffer_and_never_succeeds(mut pair: Pair) {
    let other = LaneId(1);
    pair.transfer(LANE, tiny(0));
    let frozen = pair.submit(LANE, tiny(MIB));
    pair.reader.poll_for(Duration::from_millis(20));
    pair.server.poll_until(|server| server.closed.contains_key(&LANE));
    assert!(pair.server.closed[&LANE].to_string().contains("staging buffer"));

    // Another reader has the buffer refilled before the first one wakes.
    let thawed = pair.reader.port.replace(pair.reader.transport.port().unwrap());
    pair.connect(other, sockets());
    pair.transfer(other, tiny(2 * MIB));
    pair.reader.port = thawed;
    assert_eq!(pair.wait(&frozen), Completion::Interrupted);
}

pub fn a_packed_chunk_is_done_only_once_the_server_confirms(mut pair: Pair) {
    pair.transfer(LANE, tiny(0));
    let read = pair.submit(LANE, tiny(MIB));
    pair.reader.poll_for(Duration::from_millis(20));
    let expected = pair.server.image[0][MIB as usize..][..64].to_vec();
    pair.server.poll_for(Duration::from_millis(200));
    pair.reader.poll_until(|reader| reader.read(0, 0, 64) == expected);
    pair.reader.poll_for(Duration::from_millis(100));
    assert!(!pair.reader.completions.contains_key(&read.id));

    pair.server.port().fence(LANE);
    assert_eq!(pair.wait(&read), Completion::Interrupted);
}

/// The server must have one buffer for packing.
pub fn cancelled_chunks_give_their_buffers_back(mut pair: Pair) {
    for round in 0..40 {
        let read = pair.submit(LANE, tiny(round * KIB));
        for _ in 0..round % 5 {
            pair.reader.poll(Duration::ZERO);
            pair.server.poll(Duration::ZERO);
        }
        pair.reader.port().cancel(LANE, read.id);
        pair.reader.wait(read.id);
    }
    pair.transfer(LANE, tiny(MIB));
    assert!(pair.reader.closed.is_empty() && pair.server.closed.is_empty());
}

pub fn more_pools_than_a_lane_remembers_are_read(mut pair: Pair) {
    let pools: Vec<_> = (0..100u8)
        .map(|fill| {
            let pool = pair.server.transport.register(vec![Memory::host(64).unwrap()], 1).unwrap();
            pool.write(0, 0, &[fill; 64]).unwrap();
            pool
        })
        .collect();
    for round in 0..2u32 {
        let at = |index: u32| (round * 100 + index) * 64;
        let submit = |index: u32| {
            pair.source = pools[index as usize].id();
            pair.submit(LANE, vec![Run { destination: place(0, at(index), 0), ..block(0, 64) }])
        };
        for (index, read) in (0..).zip((0..100).map(submit).collect::<Vec<_>>()) {
            assert_eq!(pair.wait(&read), Completion::Done);
            assert_eq!(pair.reader.read(0, at(index).into(), 64), [index as u8; 64]);
        }
    }
}

/// Also without `revoke`, and though the pool's owner still has it.
pub fn a_withdrawn_pool_is_no_longer_read(mut pair: Pair) {
    pair.transfer(LANE, vec![block(0, KIB)]);
    pair.server.transport.withdraw(pair.server.pool());
    pair.poll_for(Duration::from_millis(100));
    let read = pair.submit(LANE, vec![block(MIB, KIB)]);
    let completion = pair.wait(&read);
    assert!(
        matches!(&completion, Completion::Failed(why) if why.to_string().contains("withdrawn"))
    );
    pair.reader.assert_matches_image();
}
