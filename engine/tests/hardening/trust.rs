//! The secret and the wire version, on control and data connections.

use std::net::{SocketAddr, TcpListener};

use kvferry::{Engine, EngineBuilder, ErrorKind, LinkKind};
use tracing::Level;

use crate::assert_says;
use crate::observe::Logs;
use crate::raw::{self, Frame, Raw, SECRET, trusting_pair};
use crate::relay::Relay;
use crate::relay::Treatment::{Forward, ForwardAsVersion2};
use crate::support::{Node, assert_fails, eventually, isolated, outcome, pair, released, settle};

fn with_secret(secret: Option<&str>) -> EngineBuilder {
    let builder = Engine::builder().link(LinkKind::Tcp).workers(1);
    secret.into_iter().fold(builder, EngineBuilder::secret)
}

/// Checks that a receive from `address` fails, and that both sides say why.
#[track_caller]
fn assert_refused(decode: &Node, address: SocketAddr, by: &Engine, kind: ErrorKind, why: &str) {
    let rx = decode.recv(1, address, &[0]);
    let error = assert_fails(&rx, kind);
    assert_says(&error, why);
    assert_says(&error, &address.to_string());
    released(&rx);
    eventually("the listener notes it", || by.snapshot().last_refusal.is_some());
    let refusal = by.snapshot().last_refusal.unwrap();
    assert_eq!(refusal.kind(), kind);
    assert_says(&refusal, why);
    assert_says(&refusal, "refused 127.0.0.1:");
}

#[test]
fn a_wrong_or_missing_secret_is_named_on_both_sides() {
    for (ours, theirs) in [(Some("one"), Some("two")), (Some("one"), None), (None, Some("two"))] {
        let prefill = Node::new(with_secret(ours).listen("127.0.0.1:0"));
        let (tx, intruder) = (prefill.send(1, &[0]), Node::new(with_secret(theirs)));
        let kind = ErrorKind::Authentication;
        assert_refused(&intruder, prefill.address(), &prefill.engine, kind, "wrong secret");

        let decode = Node::new(with_secret(ours));
        outcome(&decode.recv(1, prefill.address(), &[0])).unwrap();
        assert!(decode.holds(1, &[0]));
        outcome(&tx).unwrap();
    }
}

#[test]
fn a_wrong_secret_on_a_lane_is_named_on_both_sides() {
    let (prefill, decode) = pair();
    let other = with_secret(Some("another")).listen("127.0.0.1:0").build().unwrap();
    let relay = Relay::new(Forward(prefill.address()), Forward(other.local_addr().unwrap()));
    let tx = prefill.send(1, &[0]);
    assert_refused(&decode, relay.address, &other, ErrorKind::Authentication, "wrong secret");
    assert_says(assert_fails(&tx, ErrorKind::Authentication), "cannot open a lane");
    settle(&prefill, &decode);
}

#[test]
fn another_wire_version_is_named_on_both_sides() {
    for control in [ForwardAsVersion2, Forward] {
        let (prefill, decode) = pair();
        let relay = Relay::new(control(prefill.address()), ForwardAsVersion2(prefill.address()));
        let tx = prefill.send(1, &[0]);
        let why = "no common wire version: one side speaks 2 to 2, the other 1 to 1";
        assert_refused(&decode, relay.address, &prefill.engine, ErrorKind::Protocol, why);
        tx.abort();
        settle(&prefill, &decode);
    }
}

#[test]
fn a_decline_that_is_turned_away_is_logged_on_both_sides() {
    isolated(|| {
        let logs = Logs::capture(Level::WARN);
        let prefill = with_secret(Some("one")).listen("127.0.0.1:0").build().unwrap();
        let decode = with_secret(Some("two")).build().unwrap();
        decode.decline(1, prefill.local_addr()).unwrap();
        logs.expect(&["refused 127.0.0.1", "wrong secret"]);
        logs.expect(&["cannot use peer 127.0.0.1", "wrong secret"]);
    });
}

#[test]
fn a_caller_learns_nothing_before_its_proof() {
    let (prefill, decode) = trusting_pair();
    let tx = prefill.send(1, &[0]);
    let (hello, mut nonces) = (Frame::hello(1, 1), Vec::new());
    let (_receiver, welcome) = Raw::receiver(prefill.address());
    let attempts = [
        Frame::new(raw::PROOF).raw(&[0; 32]),
        Frame::open_control(),
        Frame::new(raw::OPEN_LANE).raw(&welcome.body()[8..24]).counted(&[1, 1, 0, 0, 0, 0]),
        Frame::request(1, 1),
        Frame::new(raw::DECLINE).id(1).u32(0).cause(ErrorKind::Declined, ""),
    ];
    for attempt in &attempts {
        let mut first = Raw::stranger(prefill.address());
        first.send(attempt);
        assert_eq!(first.hears_out(), [raw::REFUSE]);

        let mut second = Raw::stranger(prefill.address());
        second.send(&hello);
        let challenge = second.expect(raw::CHALLENGE);
        assert_eq!(challenge.body().len(), 2 + 32, "a version and a nonce");
        assert!(!nonces.contains(&challenge.bytes()), "a nonce was used twice");
        nonces.push(challenge.bytes());
        second.send(attempt);
        assert_eq!(second.hears_out(), [raw::REFUSE]);
    }
    decode.assert_receives(&decode.recv(1, prefill.address(), &[0]), &[0]);
    outcome(&tx).unwrap();
}

#[test]
fn a_listener_learns_nothing_before_its_proof() {
    let decode = Node::new(with_secret(Some(SECRET)));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let rx = decode.recv(1, listener.local_addr().unwrap(), &[0]);
    assert_eq!(Raw::accept(&listener, "a guess").hears_out(), []);
    assert_says(assert_fails(&rx, ErrorKind::Authentication), "wrong secret");
}

#[test]
fn a_lane_must_belong_to_a_live_control_connection() {
    let (prefill, _decode) = trusting_pair();
    let (receiver, welcome) = Raw::receiver(prefill.address());
    let stale = Frame::new(0).u64(0).u64(welcome.u64_at(8) ^ 1).u64(welcome.u64_at(16));
    assert_says(Raw::lane(prefill.address(), &stale).expect(raw::REFUSE).text(), "another process");
    drop(receiver);
    eventually("the receiver is gone", || raw::receivers_of(&prefill.engine) == 0);
    assert_says(Raw::lane(prefill.address(), &welcome).expect(raw::REFUSE).text(), "is gone");
}

#[test]
fn the_secret_is_in_no_log_error_or_debug_output() {
    isolated(|| {
        let logs = Logs::capture(Level::TRACE);
        let (prefill, decode) = trusting_pair();
        let intruder = Node::new(with_secret(Some(&format!("{SECRET}!"))));
        let rx = intruder.recv(1, prefill.address(), &[0]);
        let error = assert_fails(&rx, ErrorKind::Authentication);
        decode.probe(&prefill);
        logs.expect(&["wrong secret"]);
        let builders = (with_secret(Some(SECRET)), prefill.cache.send(2, [0]));
        let handles = (&prefill.engine, &prefill.cache, &rx, prefill.engine.snapshot(), error);
        let shown = format!("{}{builders:?}{handles:?}{builders:x?}", logs.text());
        let part = &SECRET.as_bytes()[..7];
        let hex: String = part.iter().map(|byte| format!("{byte:02x}")).collect();
        for spelling in [SECRET[..7].into(), format!("{part:?}"), format!("{part:x?}"), hex] {
            assert!(!shown.contains(spelling.trim_matches(['[', ']'])), "{spelling} in {shown}");
        }
    });
}

#[test]
fn listening_beyond_loopback_needs_a_secret_or_an_opt_out() {
    let open = |address| with_secret(None).listen(address);
    let on_a_rail = open("127.0.0.1:0").tcp_rails([[203, 0, 113, 1].into()]);
    for builder in [open("0.0.0.0:0"), open("[::]:0"), open("[::ffff:0.0.0.0]:0"), on_a_rail] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_says(error, "set a `secret`");
    }
    open("0.0.0.0:0").secret(SECRET).build().unwrap();
    open("0.0.0.0:0").insecure_without_secret().build().unwrap();
}

/// HMAC pads its key with zeros, so these would admit every peer that has no secret.
#[test]
fn a_secret_that_is_none_in_effect_is_refused() {
    for secret in [&[][..], &[0], &[0; 32]] {
        let error = Engine::builder().secret(secret).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_says(error, "the secret is empty");
    }
}
