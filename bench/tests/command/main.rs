//! The command, end to end, on pools small enough for a debug build.

mod diagnosis;
mod storm;
mod support;
mod throughput;
