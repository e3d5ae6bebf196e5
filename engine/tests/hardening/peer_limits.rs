//! The limits that a peer can reach. Each costs that peer, and nobody else.

use std::io::Write;
use std::net::TcpListener;

use kvferry::ErrorKind;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::assert_says;
use crate::raw::{self, Frame, Raw, SECRET, cache_frame, trusting_pair};
use crate::support::{Node, Side, assert_fails, builder, eventually, isolated, outcome, settle};

fn allow_descriptors(count: u64) {
    let limit = Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).expect("the hard limit on open files is too low");
}

#[test]
fn frames_before_the_proof() {
    let (prefill, decode) = trusting_pair();
    let mut stranger = Raw::stranger(prefill.address());
    stranger.send(&Frame::hello(1, 1).raw(&[0; 2048 - 46]));
    stranger.expect(raw::CHALLENGE);
    stranger.0.write_all(&2049u32.to_le_bytes()).unwrap();
    assert_says(stranger.expect(raw::REFUSE).text(), "2049 bytes, where 2 to 2048 are allowed");
    assert_eq!(stranger.hears_out(), []);
    settle(&prefill, &decode);
}

#[test]
fn frames_after_the_proof() {
    let (prefill, decode) = trusting_pair();
    let tx = prefill.send(1, &[0]);
    let (mut receiver, _) = Raw::receiver(prefill.address());
    receiver.send(&Frame::new(999).raw(&vec![0; (2 << 20) - 2]));
    receiver.send(&Frame::request(1, 1));
    receiver.expect(raw::CACHE);
    receiver.0.write_all(&((2u32 << 20) + 1).to_le_bytes()).unwrap();
    receiver.hears_out();
    assert_says(assert_fails(&tx, ErrorKind::Protocol), "2 to 2097152 are allowed");
    settle(&prefill, &decode);
}

#[test]
fn waiting_requests() {
    let prefill = Node::new(builder(Side::Prefill).secret(SECRET).max_sessions(4));
    let decode = Node::new(builder(Side::Decode).secret(SECRET));
    let early = decode.recv(1, prefill.address(), &[0]);
    eventually("the request waits", || prefill.engine.snapshot().waiting_requests == 1);
    let mut floods = Vec::new();
    // Each peer may leave 4, and all together 16.
    for (peer, admitted) in [(1, 4), (2, 4), (3, 4), (4, 3), (5, 0)] {
        let (mut flood, _) = Raw::receiver(prefill.address());
        (0..6).for_each(|session| flood.send(&Frame::request(session, 100 * peer + session)));
        for session in admitted..6 {
            let notice = flood.expect(raw::FAIL);
            assert_eq!(notice.u64_at(4), session);
            assert_says(notice.text(), "too many requests wait");
        }
        floods.push(flood);
    }
    assert_eq!(prefill.engine.snapshot().waiting_requests, 16);
    prefill.send(1, &[0]);
    decode.assert_receives(&early, &[0]);
    drop(floods);
    settle(&prefill, &decode);
}

#[test]
fn waiting_requests_for_one_id() {
    let (prefill, decode) = trusting_pair();
    let (mut flood, _) = Raw::receiver(prefill.address());
    for session in 0..=4096 {
        let request = Frame::new(raw::REQUEST).u64(session.into()).id(1);
        flood.send(&request.u32(session / 4096).u32(session % 4096).u32(4096));
    }
    let notice = flood.expect(raw::FAIL);
    assert_eq!(notice.u64_at(4), 4096);
    assert_says(notice.text(), "4096 requests wait for transfer 1");
    drop(flood);
    settle(&prefill, &decode);
}

#[test]
fn connections_that_stop_after_their_proof() {
    isolated(|| {
        allow_descriptors(1024);
        let (prefill, decode) = trusting_pair();
        let mut silent: Vec<_> = (0..257).map(|_| Raw::trusted(prefill.address())).collect();
        assert_says(silent[0].expect(raw::REFUSE).text(), "too many connections");
        settle(&prefill, &decode);
    });
}

#[test]
fn connections_without_a_proof() {
    isolated(|| {
        allow_descriptors(1024);
        let (prefill, decode) = trusting_pair();
        let mut silent: Vec<_> = (0..257).map(|_| Raw::stranger(prefill.address())).collect();
        assert_says(silent[0].expect(raw::REFUSE).text(), "too many connections");
        settle(&prefill, &decode);
    });
}

#[test]
fn receivers() {
    isolated(|| {
        allow_descriptors(9000);
        let (prefill, decode) = trusting_pair();
        decode.probe(&prefill);
        let mut others: Vec<_> = (1..4096).map(|_| Raw::receiver(prefill.address())).collect();
        let late = Node::new(builder(Side::Decode).secret(SECRET));
        let error = assert_fails(&late.recv(1, prefill.address(), &[0]), ErrorKind::Exhausted);
        assert_says(error, "serves 4096 peers already");
        decode.probe(&prefill);
        others.truncate(4000);
        eventually("there is room", || raw::receivers_of(&prefill.engine) < 4096);
        // A call that was refused a moment ago may still fail the first try.
        eventually("it is let in", || {
            late.engine.decline(2, [prefill.address()]).unwrap();
            late.engine.snapshot().peers.iter().any(|peer| peer.connected)
        });
        late.probe(&prefill);
    });
}

#[test]
fn lanes_of_one_receiver() {
    isolated(|| {
        allow_descriptors(4096);
        let on_tcp = |side| builder(side).secret(SECRET).link(kvferry::LinkKind::Tcp);
        let (prefill, decode) = (Node::new(on_tcp(Side::Prefill)), Node::new(on_tcp(Side::Decode)));
        let (_receiver, welcome) = Raw::receiver(prefill.address());
        let propose = || Raw::lane(prefill.address(), &welcome);
        let mut lanes = Vec::new();
        for _ in 0..1024 {
            lanes.push(propose());
            lanes.last_mut().unwrap().expect(raw::LANE_OPENED);
        }
        assert_says(propose().expect(raw::REFUSE).text(), "at most 1024 lanes");
        prefill.send(1, &[0]);
        outcome(&decode.recv(1, prefill.address(), &[0])).unwrap();
        lanes.pop();
        eventually("there is room", || propose().next().unwrap().kind() == raw::LANE_OPENED);
    });
}

#[test]
fn offers_of_one_session() {
    let (prefill, decode) = trusting_pair();
    let (cache, listener) = (cache_frame(&prefill), TcpListener::bind("127.0.0.1:0").unwrap());
    let recv = |id: u64| decode.cache.recv_later(id, listener.local_addr()).start().unwrap();
    let bystander = recv(0);
    let mut sender = Raw::sender(&listener);
    sender.attach(&cache);
    for (id, offers, blocks) in [(1, 1 << 18, 1), (2, 1 << 9, 1 << 14)] {
        let rx = recv(id);
        let offer = Frame::new(raw::OFFER).u64(sender.attach(&cache)).u16(0);
        let offer = offer.u32(0).u32(blocks).u32(0).u32(1).u32(blocks);
        let offer = offer.raw(&vec![0; 4 * blocks as usize]).bytes();
        sender.0.write_all(&offer.repeat(offers + 1)).unwrap();
        assert_says(assert_fails(&rx, ErrorKind::Protocol), "offered more than a session may");
        sender.expect(raw::FAIL);
    }
    assert_eq!(bystander.try_outcome(), None);
    drop(bystander);
    settle(&prefill, &decode);
}

#[test]
fn caches_of_one_sender() {
    let (prefill, decode) = trusting_pair();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let rx = decode.recv(1, listener.local_addr().unwrap(), &[0]);
    let mut sender = Raw::sender(&listener);
    (0..513).for_each(|pool| sender.send(&Frame::new(raw::CACHE).u64(pool).u64(0).counted(&[])));
    assert_says(assert_fails(&rx, ErrorKind::Protocol), "more caches than an engine can have");
    settle(&prefill, &decode);
}
