//! Peers that talk nonsense, say nothing or never listen cost bounded time and memory.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::time::Duration;

use kvferry::{ErrorKind, LinkKind, Phase};

use crate::assert_says;
use crate::observe::within_memory;
use crate::raw::{self, Frame, Raw, SECRET, cache_frame, is_hang_up, trusting_pair};
use crate::support::{
    BLOCK_BYTES, Node, Side, assert_fails, builder, eventually, isolated, outcome, reaches,
    released, settle,
};

fn noise(rng: &mut fastrand::Rng, most: usize) -> Vec<u8> {
    // Mostly small values, which pass for lengths and counts.
    let byte = |_| if rng.bool() { rng.u8(..2) } else { rng.u8(..) };
    (0..most).map(byte).collect()
}

#[test]
fn garbage_at_every_step_is_turned_away() {
    isolated(|| {
        let (prefill, decode) = trusting_pair();
        let (tx, address) = (prefill.send(1, &[0]), prefill.address());
        let mut rng = fastrand::Rng::with_seed(7);
        within_memory(16, || {
            for round in 0..600 {
                let mut peer = match round % 3 {
                    0 => Raw::stranger(address),
                    1 => Raw::trusted(address),
                    _ => Raw::receiver(address).0,
                };
                let (len, kind) = (rng.usize(..60), rng.u16(..56));
                let garbage = match rng.u8(..3) {
                    0 => noise(&mut rng, len),
                    _ => Frame::new(kind).raw(&noise(&mut rng, len)).bytes(),
                };
                peer.0.write_all(&garbage).unwrap();
                let _ = peer.0.shutdown(Shutdown::Write);
                peer.hears_out();
            }
        });
        decode.assert_receives(&decode.recv(1, address, &[0]), &[0]);
        outcome(&tx).unwrap();
        eventually("only decode is left", || raw::receivers_of(&prefill.engine) == 1);
        settle(&prefill, &decode);
    });
}

#[test]
fn another_protocol_is_named_in_both_directions() {
    let (prefill, decode) = trusting_pair();
    let mut browser = Raw::stranger(prefill.address());
    browser.0.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    browser.hears_out();
    assert_says(prefill.engine.snapshot().last_refusal.unwrap(), "is it a kvferry engine?");

    let web_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let rx = decode.recv(1, web_server.local_addr().unwrap(), &[0]);
    let (mut connection, _) = web_server.accept().unwrap();
    connection.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert_says(assert_fails(&rx, ErrorKind::Protocol), "is it a kvferry engine?");
    settle(&prefill, &decode);
}

#[test]
fn a_health_check_is_no_refusal() {
    let (prefill, _decode) = trusting_pair();
    let mut check = Raw::stranger(prefill.address());
    check.0.shutdown(Shutdown::Write).unwrap();
    check.hears_out();
    assert_eq!(prefill.engine.snapshot().last_refusal, None);
}

#[test]
fn silence_at_every_step_ends_by_a_clock() {
    isolated(|| {
        let timeout = Duration::from_secs(3);
        let prefill = Node::new(builder(Side::Prefill).secret(SECRET).peer_timeout(timeout));
        let address = prefill.address();
        let half_a_frame = [&(2u32 << 20).to_le_bytes()[..], b"and no more"].concat();
        within_memory(2, || {
            let mut peers = vec![Raw::stranger(address), Raw::stranger(address)];
            peers[1].0.write_all(&Frame::hello(1, 1).bytes()[..20]).unwrap();
            for _ in 0..8 {
                for mut peer in [Raw::trusted(address), Raw::receiver(address).0] {
                    peer.0.write_all(&half_a_frame).unwrap();
                    peers.push(peer);
                }
            }
            peers.iter_mut().for_each(|peer| drop(peer.hears_out()));
        });
        assert_eq!(raw::receivers_of(&prefill.engine), 0);
    });
}

#[test]
fn a_listener_that_never_answers_is_unreachable() {
    let decode = Node::new(builder(Side::Decode).peer_timeout(Duration::from_millis(200)));
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let rx = decode.recv(1, mute.local_addr().unwrap(), &[0]);
    assert_says(assert_fails(&rx, ErrorKind::Unreachable), "cannot reach");
    released(&rx);
}

#[test]
fn a_receiver_that_never_reads_is_dropped() {
    isolated(|| {
        let (prefill, decode) = trusting_pair();
        prefill.send(1, &[0]).fail("x".repeat(1024));
        let (held, bystander) = (prefill.send(2, &[1]), prefill.send(3, &[2]));
        let (mut deaf, _) = Raw::receiver(prefill.address());
        deaf.send(&Frame::request(2, 2));
        // Each of these earns a notice of a kilobyte.
        let requests = Frame::request(1, 1).bytes().repeat(1000);
        within_memory(256, || {
            let cause = (0..2000).find_map(|_| deaf.0.write_all(&requests).err());
            assert!(cause.as_ref().is_some_and(is_hang_up), "{cause:?}");
        });
        assert_says(assert_fails(&held, ErrorKind::PeerLost), "bytes of messages unread");
        decode.assert_receives(&decode.recv(3, prefill.address(), &[0]), &[0]);
        outcome(&bystander).unwrap();
        settle(&prefill, &decode);
    });
}

#[test]
fn side_data_for_a_receiver_that_never_reads_does_not_pile_up() {
    isolated(|| {
        let (prefill, _decode) = trusting_pair();
        let (mut deaf, _) = Raw::receiver(prefill.address());
        let side_data = vec![0; 1 << 20];
        within_memory(16, || {
            for id in 0..150 {
                let tx = prefill.cache.send(id, [0]).side_data(&side_data).start().unwrap();
                deaf.send(&Frame::request(id, id));
                reaches(&tx, Phase::Transferring);
                match id % 3 {
                    0 => drop(tx.abort()),
                    1 => deaf.send(&Frame::new(raw::DONE).u64(id).u64(0)),
                    _ => deaf
                        .send(&Frame::new(raw::FAIL).u32(1).u64(id).cause(ErrorKind::Failed, "")),
                }
                assert_eq!(outcome(&tx).is_ok(), id % 3 == 1);
            }
        });
    });
}

#[test]
fn a_notice_does_not_wait_behind_side_data() {
    let (prefill, _decode) = trusting_pair();
    let (mut slow, _) = Raw::receiver(prefill.address());
    let (side_data, mut sends) = (vec![0; 1 << 20], Vec::new());
    for id in 0..48 {
        sends.push(prefill.cache.send(id, [0]).side_data(&side_data).start().unwrap());
        slow.send(&Frame::request(id, id));
        reaches(sends.last().unwrap(), Phase::Transferring);
    }
    sends[0].abort();
    let mut kinds = std::iter::from_fn(|| slow.next()).map(|frame| frame.kind());
    let ahead = kinds.by_ref().take_while(|&kind| kind != raw::FAIL).filter(|&it| it == raw::SEAL);
    let ahead = ahead.count();
    assert!(ahead < 24, "{ahead} MiB came first, which is more than socket buffers hold");
    assert_eq!(kinds.filter(|&kind| kind == raw::SEAL).take(47 - ahead).count(), 47 - ahead);
}

#[test]
fn a_breach_by_a_receiver_fails_only_its_own_sends() {
    let (prefill, decode) = trusting_pair();
    let breaches = [
        (Frame::request(1, 99), "used a session number twice"),
        (Frame::new(raw::COMMIT).u64(1), "only a sender may send"),
        (Frame::new(raw::DONE).u32(1), "truncated"),
        (Frame::new(raw::DONE).u64(1).u64(0), "done before the send was finished"),
        (Frame::new(raw::REQUEST).u64(2).id(2).u32(0).u32(1).u32(1), "impossible"),
    ];
    let bystander = prefill.send(100, &[0]);
    for (id, (breach, why)) in (0..).zip(breaches) {
        let tx = prefill.cache.send_later(id).start().unwrap();
        let (mut receiver, _) = Raw::receiver(prefill.address());
        receiver.send(&Frame::request(1, id));
        receiver.send(&breach);
        assert_says(assert_fails(&tx, ErrorKind::Protocol), why);
    }
    decode.assert_receives(&decode.recv(100, prefill.address(), &[0]), &[0]);
    outcome(&bystander).unwrap();
    settle(&prefill, &decode);
}

#[test]
fn a_breach_by_a_sender_never_becomes_a_success() {
    let (prefill, decode) = trusting_pair();
    let cache = cache_frame(&prefill);
    type Breach = fn(u64) -> Frame;
    let breaches: [(Breach, _); 4] = [
        (|session| Frame::new(raw::COMMIT).u64(session), "committed before we were done"),
        (|session| Frame::new(raw::ATTACH).u64(session).u64(0).u32(9), "unknown cache"),
        (|session| Frame::new(raw::SEAL).u64(session).u32(u32::MAX), "1048576 are allowed"),
        (|session| Frame::request(session, 1), "only a receiver may send"),
    ];
    for (id, (breach, why)) in (0..).zip(breaches) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let rx = decode.cache.recv_later(id, listener.local_addr()).start().unwrap();
        let mut sender = Raw::sender(&listener);
        let session = sender.attach(&cache);
        sender.send(&breach(session));
        assert_says(assert_fails(&rx, ErrorKind::Protocol), why);
    }
    settle(&prefill, &decode);
}

/// A request of the `tcp` link, for `len` bytes of the first region.
fn read_request(pool: u64, offset: u64, len: u32) -> Vec<u8> {
    let header = Frame::new(0).raw(b"kv").u16(1).u32(32).u32(len);
    header.u64(pool).u64(offset).u32(0).u32(0).u32(len).u32(1).body().into()
}

#[test]
fn reads_outside_a_cache_get_no_byte_and_unread_replies_no_memory() {
    isolated(|| {
        let on_tcp = |side| builder(side).secret(SECRET).link(LinkKind::Tcp);
        let (prefill, decode) = (Node::new(on_tcp(Side::Prefill)), Node::new(on_tcp(Side::Decode)));
        prefill.plant_canary(&[0, prefill.spare]);
        let (pool, end) = (cache_frame(&prefill).u64_at(0), 65 * BLOCK_BYTES as u64);
        let (_receiver, welcome) = Raw::receiver(prefill.address());
        let mut lane = Raw::lane(prefill.address(), &welcome);
        lane.expect(raw::LANE_OPENED);
        let mut read = |pool, offset| {
            let mut reply = [0xff; 8 + 64];
            lane.0.write_all(&read_request(pool, offset, 8)).unwrap();
            lane.0.read_exact(&mut reply).unwrap();
            (reply[..8] == [0; 8], reply[10])
        };
        assert_eq!(read(pool, end - 8), (false, 0));
        assert_eq!([read(pool, end - 7), read(pool, u64::MAX - 3)], [(true, 3); 2]);
        assert_eq!(read(!pool, 0), (true, 2));

        lane.0.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        let requests = read_request(pool, 0, 1 << 20).repeat(1000);
        within_memory(32, || {
            let held_back = (0..5000).any(|_| lane.0.write_all(&requests).is_err());
            assert!(held_back, "the sender queues requests without end");
        });
        prefill.send(1, &[1]);
        outcome(&decode.recv(1, prefill.address(), &[0])).unwrap();
        assert!(decode.holds(1, &[0]));
    });
}
