//! Reading what peers send. Integers are little-endian.

use crate::error::{Error, Result};

/// A cursor that reports truncation as an error.
pub(crate) struct Cursor<'a>(pub(crate) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(truncated)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk().ok_or_else(truncated)?;
        self.0 = rest;
        Ok(*head)
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub(crate) fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Bytes behind a `u32` length of at most `limit`.
    pub(crate) fn bytes(&mut self, limit: usize) -> Result<&'a [u8]> {
        match self.u32()? as usize {
            len if len <= limit => self.take(len),
            len => Err(Error::protocol(format!(
                "the peer sent a field of {len} bytes, where {limit} are allowed"
            ))),
        }
    }
}

fn truncated() -> Error {
    Error::protocol("the peer sent a truncated message")
}
