//! Links on which the receiver reads the sender's memory itself: `rdma` and `local`.

use crate::backend::{Backend, Context};
use crate::error::{Error, ErrorKind, Result};

pub(crate) fn open(_context: Context) -> Result<Box<dyn Backend>> {
    Err(Error::new(ErrorKind::Unavailable, "this build has no direct link"))
}
