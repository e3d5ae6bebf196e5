//! Decoding of what peers send. Integers are little-endian.

use crate::error::{Error, ErrorKind, Result};

/// A cursor that reports truncation as an error.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| malformed("it is truncated"))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) =
            self.0.split_first_chunk().ok_or_else(|| malformed("it is truncated"))?;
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
}

pub(crate) fn malformed(why: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer sent a malformed message: {why}"))
}

pub(crate) fn random_u64() -> Result<u64> {
    getrandom::u64().map_err(|cause| {
        Error::new(ErrorKind::Unavailable, format!("cannot get random numbers: {cause}"))
    })
}
