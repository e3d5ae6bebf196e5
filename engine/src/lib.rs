//! Moves paged KV-cache blocks from prefill workers to decode workers.
#![forbid(unsafe_code)]
#![allow(dead_code)]

mod error;
mod layout;
mod plan;
mod wire;

pub use error::{Error, ErrorKind};
pub use layout::{Axis, Blocks, Component, KvShape, LayerGroup, Layout};
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use plan::hooks as planning;
