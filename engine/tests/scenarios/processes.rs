//! Peers that freeze, die and come back.

use kvferry::{ErrorKind, Gate, Phase, RecvSession};

use crate::support::*;

/// Leaves the sender frozen and the receives unable to end. On `tcp` their reads are in flight; the
/// other links need no sender to read, so there they may get as far as waiting for its commit.
pub fn freeze_under(
    prefill: &mut Peer,
    decode: &Node,
    transfers: &[(u64, &[u32])],
) -> Vec<RecvSession> {
    let gate = Gate::new();
    let start = |&(id, blocks): &(u64, &[u32])| {
        prefill.send(id, blocks);
        decode.forget_canaries(blocks);
        let rx = decode.cache.recv(id, [prefill.address()], blocks).gate(&gate);
        rx.start_on(&decode.queue).unwrap()
    };
    let receives: Vec<_> = transfers.iter().map(start).collect();
    prefill.probe(decode);
    prefill.freeze();
    gate.open();
    receives.iter().for_each(|rx| reaches(rx, Phase::Transferring));
    receives
}

#[test]
fn an_abort_releases_the_blocks_while_the_sender_is_frozen() {
    isolated(|| {
        let (mut prefill, decode) = (Peer::prefill(), Node::new(builder(Side::Decode)));
        let blocks = ids(0..BLOCKS);
        let rx = freeze_under(&mut prefill, &decode, &[(1, &blocks)]).remove(0);

        assert_eq!(rx.abort().outcome.unwrap_err().kind(), ErrorKind::Aborted);
        decode.reuse(&rx, &blocks);
        prefill.resume();

        let (kind, text) = prefill.outcome(1).unwrap_err();
        assert_eq!(kind, ErrorKind::Aborted, "{text}");
        prefill.settle(&decode);
    });
}
