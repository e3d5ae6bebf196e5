//! Bounded waits, and checks of what they return.

use std::time::{Duration, Instant};

use kvferry::{Error, ErrorKind, Outcome, Phase, Receipt, Release, Session};

use super::{TestLink, is_guest};

/// The bound on anything that must happen. It suits an emulated guest on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// A clock that no test waits out.
pub const FOR_EVER: Duration = Duration::from_secs(3600);
/// How long to watch for something that must not happen. Load can't make such a check fail.
pub const GLANCE: Duration = Duration::from_millis(100);

/// A clock that a test waits out, and that must not run out earlier on a loaded machine.
pub fn short() -> Duration {
    Duration::from_secs(if is_guest() { 10 } else { 3 })
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "still waiting after {PATIENCE:?} until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn outcome(session: &Session) -> Outcome {
    match session.wait_until(Instant::now() + PATIENCE) {
        Some(outcome) => outcome,
        None => panic!("no outcome after {PATIENCE:?}: {session:?}"),
    }
}

/// Waits for a receive to succeed, over the link under test.
#[track_caller]
pub fn received(session: &Session) -> Receipt {
    let receipt = outcome(session).unwrap();
    assert_eq!(receipt.link(), Some(TestLink::chosen().kind()));
    assert_eq!(session.try_released(), Some(Release::Safe), "a success is already released");
    receipt
}

/// Waits for a session to fail with this kind of error, and returns it.
#[track_caller]
pub fn assert_fails(session: &Session, kind: ErrorKind) -> Error {
    let error = outcome(session).expect_err("the session must fail");
    assert_eq!(error.kind(), kind, "{session:?}: {error}");
    error
}

#[track_caller]
pub fn released(session: &Session) {
    let release = session.wait_released_until(Instant::now() + PATIENCE);
    assert_eq!(release, Some(Release::Safe), "{session:?}");
}

#[track_caller]
pub fn reaches_or_ends(session: &Session, phase: Phase) {
    eventually(&format!("{session:?} is {phase:?}"), || {
        let now = session.status().phase;
        now >= phase || now.is_decided()
    });
}

/// Waits until a session has come at least this far, and checks that it has not ended.
#[track_caller]
pub fn reaches(session: &Session, phase: Phase) {
    reaches_or_ends(session, phase);
    assert_eq!(session.try_outcome(), None, "{session:?}");
}

#[track_caller]
pub fn stays_undecided(session: &Session) {
    assert_eq!(session.wait_until(Instant::now() + GLANCE), None, "{session:?}");
}
