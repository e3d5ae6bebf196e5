//! Waiting for what has no event of its own.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvferry::{Phase, Session};

const PATIENCE: Duration = Duration::from_secs(60);

/// Returns once each session has met its other side, or has ended.
pub fn until_met<'a>(sessions: impl IntoIterator<Item = &'a Session>) -> Result<()> {
    for session in sessions {
        until("the two sides to meet", || session.status().phase != Phase::Rendezvous)?;
    }
    Ok(())
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        ensure!(Instant::now() < deadline, "waited {PATIENCE:?} in vain for {what}");
        sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub fn sleep_until(time: Instant) {
    sleep(time.saturating_duration_since(Instant::now()));
}
