//! The `tcp` link.

use crate::backend::{Backend, Context};
use crate::error::{Error, ErrorKind, Result};
use crate::options::Options;

/// Says what the link runs on here, and why if that is not io_uring.
pub(crate) fn describe(_options: &Options) -> String {
    "not built".into()
}

pub(crate) fn open(_context: Context) -> Result<Box<dyn Backend>> {
    Err(Error::new(ErrorKind::Unavailable, "this build has no tcp link"))
}
