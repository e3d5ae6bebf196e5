//! The mutual proof: its bytes, and what must not pass for one.

use super::{edited, frame, hex};
use crate::error::{ErrorKind, Result};
use crate::wire::handshake::{Authentication, Nonce, Secret};

const SECRET: &[u8] = b"open sesame";
const CALLER_NONCE: Nonce = [0xc1; 32];
const LISTENER_NONCE: Nonce = [0x15; 32];

// From Python: `hmac.new(secret, role + hello + challenge, "sha256").hexdigest()`.
const CALLER_PROOF: &str = "41561ea6c8b258f71dd7cfff1315dfb625f989efc426c891c3a833fba987a5de";
const LISTENER_PROOF: &str = "7a3d270cf96a6766cc523f14b5afbca9965bea24b05b6b4d19188a682cb76638";
const PROOF_OF_NO_SECRET: &str = "a43d00ff44c6187e16657f6937c71443ecf14f952e197a7f42ad5c6e22b2b426";

fn hello() -> Vec<u8> {
    [&hex("2e000000 0100 6b76666572727900 0100 0100")[..], &CALLER_NONCE].concat()
}

fn challenge() -> Vec<u8> {
    [&hex("24000000 0200 0100")[..], &LISTENER_NONCE].concat()
}

fn proof(mac: &str) -> Vec<u8> {
    hex(&format!("22000000 0300 {mac}"))
}

fn caller(secret: &[u8], nonce: Nonce) -> Authentication {
    Authentication::call(Secret::new(secret), nonce, &mut Vec::new())
}

fn listener(secret: &[u8], nonce: Nonce) -> Authentication {
    Authentication::listen(Secret::new(secret), nonce)
}

/// Returns whether the peer is now trusted, and the reply. A refusal must come with no reply.
fn feed(side: &mut Authentication, frame: &[u8]) -> Result<(bool, Vec<u8>)> {
    let mut reply = Vec::new();
    let trusted = side.advance(frame, &mut reply);
    assert!(trusted.is_ok() || reply.is_empty());
    Ok((trusted?, reply))
}

/// Why `side` refuses the second of two frames.
fn refusal(mut side: Authentication, first: &[u8], second: &[u8]) -> ErrorKind {
    assert!(!feed(&mut side, first).unwrap().0);
    feed(&mut side, second).unwrap_err().kind()
}

#[test]
fn a_whole_handshake_is_pinned() {
    let mut first = Vec::new();
    let mut caller = Authentication::call(Secret::new(SECRET), CALLER_NONCE, &mut first);
    let mut listener = listener(SECRET, LISTENER_NONCE);
    assert_eq!(first, hello());
    assert_eq!(feed(&mut listener, &hello()), Ok((false, challenge())));
    assert_eq!(feed(&mut caller, &challenge()), Ok((false, proof(CALLER_PROOF))));
    assert_eq!(feed(&mut listener, &proof(CALLER_PROOF)), Ok((true, proof(LISTENER_PROOF))));
    assert_eq!(feed(&mut caller, &proof(LISTENER_PROOF)), Ok((true, Vec::new())));
}

#[test]
fn no_secret_is_the_empty_key() {
    let mut caller = Authentication::call(Secret::default(), CALLER_NONCE, &mut Vec::new());
    assert_eq!(feed(&mut caller, &challenge()), Ok((false, proof(PROOF_OF_NO_SECRET))));
}

#[test]
fn each_side_refuses_another_secret() {
    for other in [&b"open sesamE"[..], b"open sesame\n", b""] {
        let refusals = [
            refusal(listener(other, LISTENER_NONCE), &hello(), &proof(CALLER_PROOF)),
            refusal(caller(other, CALLER_NONCE), &challenge(), &proof(LISTENER_PROOF)),
        ];
        assert_eq!(refusals, [ErrorKind::Authentication; 2]);
    }
}

#[test]
fn a_reflected_proof_is_refused() {
    let refusals = [
        refusal(caller(SECRET, CALLER_NONCE), &challenge(), &proof(CALLER_PROOF)),
        refusal(listener(SECRET, LISTENER_NONCE), &hello(), &proof(LISTENER_PROOF)),
    ];
    assert_eq!(refusals, [ErrorKind::Authentication; 2]);
}

#[test]
fn a_replayed_proof_is_refused() {
    let refusals = [
        refusal(listener(SECRET, [0; 32]), &hello(), &proof(CALLER_PROOF)),
        refusal(caller(SECRET, [0; 32]), &challenge(), &proof(LISTENER_PROOF)),
    ];
    assert_eq!(refusals, [ErrorKind::Authentication; 2]);
}

#[test]
fn every_bit_of_a_proof_counts() {
    for bit in 0..256 {
        let damaged = edited(&proof(CALLER_PROOF), |mac| mac[bit / 8] ^= 1 << (bit % 8));
        let kind = refusal(listener(SECRET, LISTENER_NONCE), &hello(), &damaged);
        assert_eq!(kind, ErrorKind::Authentication);
    }
}

#[test]
fn the_proof_covers_versions_and_later_fields() {
    for altered in [edited(&hello(), |body| body[10] = 2), edited(&hello(), |body| body.push(0))] {
        let kind = refusal(listener(SECRET, LISTENER_NONCE), &altered, &proof(CALLER_PROOF));
        assert_eq!(kind, ErrorKind::Authentication);
    }
}

#[test]
fn a_newer_caller_is_answered_in_version_1() {
    let newer = edited(&hello(), |body| {
        body[10] = 9;
        body.extend(b"a later field");
    });
    assert_eq!(feed(&mut listener(SECRET, LISTENER_NONCE), &newer), Ok((false, challenge())));
}

#[test]
fn a_version_that_we_lack_is_named() {
    let too_new = edited(&hello(), |body| (body[8], body[10]) = (2, 3));
    let error = feed(&mut listener(SECRET, LISTENER_NONCE), &too_new).unwrap_err();
    assert!(error.to_string().contains("one side speaks 2 to 3, the other 1 to 1"), "{error}");
    for version in [0, 2] {
        let unoffered = edited(&challenge(), |body| body[0] = version);
        let error = feed(&mut caller(SECRET, CALLER_NONCE), &unoffered).unwrap_err();
        assert!(error.to_string().contains("no common wire version"), "{error}");
    }
}

#[test]
fn no_step_can_be_skipped() {
    for kind in (0..64).filter(|&kind| kind != 3) {
        let other = frame(kind, &[0; 64]);
        assert!(feed(&mut listener(SECRET, LISTENER_NONCE), &other).is_err());
        refusal(listener(SECRET, LISTENER_NONCE), &hello(), &other);
        refusal(caller(SECRET, CALLER_NONCE), &challenge(), &other);
    }
    assert!(feed(&mut listener(SECRET, LISTENER_NONCE), &proof(CALLER_PROOF)).is_err());
    assert!(feed(&mut caller(SECRET, CALLER_NONCE), &proof(LISTENER_PROOF)).is_err());
}

#[test]
fn a_short_nonce_or_proof_is_refused() {
    let short = |whole: &[u8]| edited(whole, |body| body.truncate(body.len() - 1));
    assert!(feed(&mut listener(SECRET, LISTENER_NONCE), &short(&hello())).is_err());
    assert!(feed(&mut caller(SECRET, CALLER_NONCE), &short(&challenge())).is_err());
    let kind = refusal(listener(SECRET, LISTENER_NONCE), &hello(), &short(&proof(CALLER_PROOF)));
    assert_eq!(kind, ErrorKind::Protocol);
}
