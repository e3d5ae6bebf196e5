//! Moves paged KV-cache blocks from prefill workers to decode workers.
#![forbid(unsafe_code)]
#![allow(dead_code)]

mod error;
mod wire;

pub use error::{Error, ErrorKind};
