//! The wire format of control connections and of the handshake.

pub(crate) mod cursor;
