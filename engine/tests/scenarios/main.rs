//! Faults that operators of disaggregated serving meet, with real processes and real signals.
//!
//! After each one, every session has had one outcome and one release, canaries in released blocks
//! are whole, no table, descriptor or thread is left over, and a fresh transfer succeeds.

#[path = "../support/mod.rs"]
mod support;

mod processes;
