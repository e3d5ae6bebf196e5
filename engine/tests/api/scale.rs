//! Many peers and many sessions, on a fixed number of threads.

use kvferry::{Phase, Queue};
use rustix::process::Resource;

use crate::support::*;

const PEERS: usize = 64;
const SESSIONS: u64 = 10_000;
const BYTES: usize = 1024;

/// The worker under test is a process of its own, so that its threads can be counted.
fn threads_of(worker: &Peer) -> usize {
    std::fs::read_dir(format!("/proc/{}/task", worker.pid().as_raw_nonzero())).unwrap().count()
}

/// The other engines all live in this process, and need more than the usual 1,024 descriptors.
fn crowd(side: Side) -> Vec<Node> {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(Resource::Nofile, limit).unwrap();
    let small = || builder(side).workers(1).lanes(1).staging_bytes(2 << 20);
    (0..PEERS).map(|_| Node::sized(small(), 1, BYTES)).collect()
}

#[test]
fn one_sender_serves_64_receivers_beside_10_000_waiting_requests() {
    isolated(|| {
        let mut worker = Peer::start(Some("127.0.0.1:0".parse().unwrap()), 64, BYTES);
        let (receivers, queue) = (crowd(Side::Decode), Queue::new().unwrap());
        worker.probe(&receivers[0]);
        let threads = threads_of(&worker);
        let ask = |id: u64| {
            let receiver = &receivers[id as usize % PEERS];
            receiver.cache.recv_later(id, [worker.address()]).start_on(&queue).unwrap()
        };
        let waiting: Vec<_> = (0..SESSIONS).map(ask).collect();
        for (block, receiver) in (0..).zip(&receivers) {
            worker.send(block.into(), &[block]);
            waiting[block as usize].supply([0], None).unwrap();
            worker.probe(receiver);
        }
        receivers.iter().zip(&waiting).for_each(|(node, rx)| node.assert_receives(rx, &[0]));
        assert!(waiting[PEERS..].iter().all(|rx| rx.status().phase == Phase::Rendezvous));
        assert_eq!(threads_of(&worker), threads);

        drop((waiting, queue));
        worker.audit();
        receivers.iter().for_each(Node::audit);
    });
}

#[test]
fn one_receiver_reads_from_64_senders_beside_10_000_waiting_sessions() {
    isolated(|| {
        let senders = crowd(Side::Prefill);
        let worker = Node::sized(builder(Side::Decode).lanes(1), 64, BYTES);
        worker.probe(&senders[0]);
        let threads = thread_names().len();
        let ask = |id: u64| {
            let sender = &senders[id as usize % PEERS];
            worker.cache.recv_later(id, [sender.address()]).start_on(&worker.queue).unwrap()
        };
        let waiting: Vec<_> = (0..SESSIONS).map(ask).collect();
        for (block, sender) in (0..).zip(&senders) {
            sender.send(block.into(), &[0]);
            waiting[block as usize].supply([block], None).unwrap();
        }
        (0..).zip(&waiting[..PEERS]).for_each(|(block, rx)| worker.assert_receives(rx, &[block]));
        let snapshot = worker.engine.snapshot();
        assert_eq!((snapshot.sessions.len(), snapshot.peers.len()), (waiting.len() - PEERS, PEERS));
        assert_eq!(thread_names().len(), threads);

        waiting.iter().for_each(|rx| drop(rx.abort()));
        worker.audit();
        senders.iter().for_each(Node::audit);
    });
}
