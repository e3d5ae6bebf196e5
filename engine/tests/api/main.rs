//! The public API, used as an inference engine would use it.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod clocks;
mod closing;
mod gpu;
mod queues;
mod resharding;
mod scale;
mod sessions;
mod streaming;
mod waiting;
