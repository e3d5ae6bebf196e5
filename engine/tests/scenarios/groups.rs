//! Failures among several senders and several receivers.

use kvferry::{Blocks, ErrorKind, Gate, Phase, RecvSession, SendSession, Session, Status};

use crate::support::*;

#[test]
fn a_failed_sender_tells_each_endpoint_once_and_an_unreachable_one_ends_by_itself() {
    isolated(|| {
        let prefill = Node::new(builder(Side::Prefill));
        let engines = [FOR_EVER, FOR_EVER, short()]
            .map(|timeout| builder(Side::Decode).peer_timeout(timeout).build().unwrap());
        let proxies = [(); 3].map(|()| Proxy::to(prefill.address()));
        // Ranks 0 and 1 share an endpoint. Rank 3's is about to be cut off.
        let endpoints = [0, 0, 1, 2];
        let ranks = [0, 1, 2, 3].map(|rank| {
            let engine = &engines[endpoints[rank as usize]];
            Node::on(engine, BLOCKS, BLOCK_BYTES, |layout| layout.rank(rank, 4))
        });

        let last_chunk = Gate::new();
        let stages = [(0, "before posting", 0), (1, "in mid-stream", 4), (2, "at the end", 7)];
        let blocks_of = |id: u64| ids(id as u32 * 8..id as u32 * 8 + 8);
        let transfers = stages.map(|(id, reason, pushed)| {
            let (tx, blocks) = (prefill.cache.send_later(id).start().unwrap(), blocks_of(id));
            if pushed > 0 {
                tx.push(&blocks[..pushed], .., None).unwrap();
            }
            if pushed == 7 {
                tx.push(Blocks::new(&blocks[7..], 7..8), .., Some(&last_chunk)).unwrap();
                tx.finish([]).unwrap();
            }
            let receives = [0, 1, 2, 3]
                .map(|rank| ranks[rank].recv(id, proxies[endpoints[rank]].address(), &blocks));
            let phase = if pushed > 0 { Phase::Transferring } else { Phase::Preparing };
            receives.iter().for_each(|rx| reaches(rx, phase));
            (id, reason, tx, receives)
        });

        proxies[2].cut();
        let receives = transfers.map(|(id, reason, tx, receives)| {
            tx.fail(reason);
            drop(tx);
            for rx in &receives[..3] {
                let error = assert_fails(rx, ErrorKind::Failed);
                assert!(error.is_from_peer() && error.to_string().contains(reason), "{error}");
            }
            (id, receives)
        });
        for (id, receives) in &receives {
            assert!(!assert_fails(&receives[3], ErrorKind::PeerLost).is_from_peer());
            ranks.iter().zip(receives).for_each(|(rank, rx)| rank.reuse(rx, &blocks_of(*id)));
        }
        for proxy in &proxies[..2] {
            assert_eq!(proxy.seen(kind::FAIL).len(), stages.len());
        }
        ranks.iter().for_each(Node::audit);
        settle(&prefill, &Node::on(&engines[2], 1, BLOCK_BYTES, |layout| layout));
    });
}

/// Four tensor-parallel senders, the last of them behind a gate, and one receiver.
struct FourToOne {
    prefill: [Shard; 4],
    decode: Shard,
}

impl FourToOne {
    fn new() -> Self {
        let prefill = [0, 1, 2, 3].map(|rank| Shard::small(Side::Prefill, rank, 4));
        Self { prefill, decode: Shard::small(Side::Decode, 0, 1) }
    }

    fn blocks() -> Blocks {
        Blocks::new([5, 2], 0..8)
    }

    fn start(&self, id: u64, slow: &Gate) -> ([SendSession; 4], RecvSession) {
        let sends = [0, 1, 2, 3].map(|rank| {
            self.prefill[rank].compute(id, &Self::blocks(), 0..4);
            let tx = self.prefill[rank].cache.send(id, Self::blocks());
            if rank == 3 { tx.gate(slow) } else { tx }.start().unwrap()
        });
        let peers = self.prefill.iter().map(Shard::address);
        let rx = self.decode.cache.recv(id, peers, Self::blocks()).start().unwrap();
        reaches(&rx, Phase::Transferring);
        (sends, rx)
    }

    fn complete(&self, id: u64) {
        let slow = Gate::new();
        let (sends, rx) = self.start(id, &slow);
        stays_undecided(&rx);
        assert!(sends.iter().all(|tx| tx.try_outcome().is_none()));
        slow.open();
        received(&rx);
        sends.iter().for_each(|tx| drop(outcome(tx).unwrap()));
        self.decode.assert_holds_only(id, &Self::blocks());
        for shard in self.prefill.iter().chain([&self.decode]) {
            assert!(shard.engine.snapshot().sessions.is_empty());
        }
    }
}

#[test]
fn a_receive_succeeds_only_when_the_slowest_of_four_senders_is_through() {
    isolated(|| FourToOne::new().complete(1));
}

#[test]
fn the_failure_of_one_of_four_senders_reaches_the_other_three() {
    isolated(|| {
        let group = FourToOne::new();
        for (id, culprit) in [(1, 3), (2, 0)] {
            let slow = Gate::new();
            let (sends, rx) = group.start(id, &slow);
            sends[culprit].fail("out of memory");
            for session in sends.iter().map(|tx| &**tx).chain([&*rx]) {
                let error = assert_fails(session, ErrorKind::Failed);
                assert!(error.to_string().contains("out of memory"), "{error}");
                released(session);
            }
        }
        group.complete(3);
    });
}

#[test]
fn ranks_that_see_success_failure_and_abort_merge_to_one_verdict() {
    isolated(|| {
        let prefill = Shard::small(Side::Prefill, 0, 1);
        let decode = [0, 1, 2, 3].map(|rank| Shard::small(Side::Decode, rank, 4));
        let (blocks, gate) = (Blocks::new([1], 0..4), Gate::new());
        prefill.compute(1, &blocks, 0..4);
        let tx = prefill.cache.send(1, &blocks).start().unwrap();
        let receives: [Session; 4] = [0, 1, 2, 3].map(|rank| {
            let rx = decode[rank].cache.recv(1, [prefill.address()], &blocks);
            if rank == 0 { rx } else { rx.gate(&gate) }.start().unwrap().into()
        });
        let assert_verdict = |expected: Status| {
            let statuses = receives.each_ref().map(Session::status);
            let orders = (0..256).map(|n| [n % 4, n / 4 % 4, n / 16 % 4, n / 64]);
            for order in orders.filter(|order| (0..4).all(|rank| order.contains(&rank))) {
                let merged = order.map(|rank| statuses[rank]).into_iter().reduce(Status::merge);
                assert_eq!(merged, Some(expected), "{statuses:?} in the order {order:?}");
            }
        };

        received(&receives[0]);
        receives[1..].iter().for_each(|rx| reaches(rx, Phase::Preparing));
        assert_verdict(Status::new(Phase::Preparing, false));
        receives[2].abort();
        assert_fails(&tx, ErrorKind::Aborted);
        for bystander in [1, 3] {
            assert_fails(&receives[bystander], ErrorKind::Aborted);
        }
        let phases = receives.each_ref().map(|rx| rx.status().phase);
        assert_eq!(phases, [Phase::Succeeded, Phase::Failed, Phase::Aborted, Phase::Failed]);
        assert_verdict(Status::new(Phase::Aborted, true));
        decode[0].assert_holds_only(1, &blocks);
        decode[1..].iter().for_each(|rank| rank.assert_holds_only(1, &Blocks::default()));
    });
}
