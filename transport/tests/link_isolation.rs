//! Trouble with one peer or one callback stays there. `KVFERRY_TEST_LINK` picks the link.

mod support;

use std::sync::mpsc;
use std::time::Duration;

use kvferry_transport::{
    Access, Chunk, ChunkId, Completion, LaneId, Link, LinkKind, Options, Release,
};
use support::*;

#[test]
fn frozen_lanes_cannot_keep_the_staging_buffers_from_a_healthy_one() {
    on_each_link(|options| {
        let mut pair = Pair::new(options);
        let mut frozen = pair.server.transport.port().unwrap();
        let tiny = |index: u32| vec![strided(index * 64 * KIB, 32, 500)];
        let mut stuck = Vec::new();
        for lane in (1..=10).map(LaneId) {
            let ((reading, serving), (near, far)) = (pair.set_up_lane(), sockets());
            pair.reader.port().attach(lane, reading, near).unwrap();
            frozen.attach(lane, serving, far).unwrap();
            for _ in 0..3 {
                stuck.push((lane, pair.submit(lane, tiny(stuck.len() as u32))));
            }
        }
        pair.poll_for(Duration::from_millis(10));

        let healthy: Vec<_> = (30..60).map(|index| pair.submit(LANE, tiny(index))).collect();
        healthy.iter().for_each(|read| pair.finish(read));
        assert_eq!(pair.reader.events.len(), healthy.len(), "the others only wait");

        for (lane, read) in stuck.drain(..3) {
            pair.reader.port().cancel(lane, read.id);
            assert_eq!(pair.wait(&read), Completion::Interrupted);
        }
        pair.poll_until(|pair| {
            frozen.poll(&mut Vec::new(), std::time::Instant::now());
            stuck.iter().all(|(_, read)| pair.reader.completions.contains_key(&read.id))
        });
        stuck.iter().for_each(|(_, read)| pair.finish(read));
        pair.reader.assert_matches_image();
    });
}

#[test]
fn a_panic_in_a_release_unwinds_through_the_port_and_frees_the_other_leases() {
    let test = |options: &Options| {
        let (options, (report, reported)) = (options.clone(), mpsc::channel());
        let thread = std::thread::spawn(move || {
            let mut pair = Pair::new(&options);
            let pool = pair.reader.pool();
            let lease = pool.lease([99].into(), Access::Exclusive, |_| panic!("in a release"));
            let chunk = Chunk::new(ChunkId(99), pair.source, lease.unwrap(), vec![block(0, KIB)]);
            pair.reader.port().submit(LANE, chunk.unwrap());
            let others: Vec<_> =
                (1..4).map(|index| pair.submit(LANE, vec![block(index * MIB, MIB)])).collect();
            // The sender is dropped after the pair.
            report.send(others).unwrap();
            pair.poll_until(|_| false);
        });
        let others = reported.recv().unwrap();
        assert_eq!(
            reported.recv_timeout(PATIENCE).err(),
            Some(mpsc::RecvTimeoutError::Disconnected)
        );
        assert_eq!(thread.join().unwrap_err().downcast_ref(), Some(&"in a release"));
        others.iter().for_each(|read| assert_eq!(read.released.try_recv(), Ok(Release::Safe)));
    };
    on_each_link(test);
    test(&options(LinkKind::Local));
}
