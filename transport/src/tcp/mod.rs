//! The `tcp` link: a one-sided read, emulated over a socket. `docs/lanes-tcp.md` explains it.

mod driver;
mod epoll;
mod frame;
mod lane;
mod lanes;
mod pins;
mod reader;
mod reply;
mod server;
mod socket;
mod uring;
mod vectors;

use self::driver::Driver;
use self::epoll::Epoll;
#[cfg(feature = "internals")]
pub use self::frame::decode_lane_requests;
use self::lanes::Lanes;
use self::uring::Uring;
use crate::backend::{Backend, Context};
use crate::error::{Error, ErrorKind, Result};
use crate::options::Options;

/// Says what the link runs on here, and why if that is not io_uring.
pub(crate) fn describe(options: &Options) -> String {
    match open_ring(options) {
        Ok(_) => "io_uring".into(),
        Err(why) => format!("epoll, as {why}"),
    }
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Backend>> {
    let driver: Box<dyn Driver> = match open_ring(&context.transport.options) {
        Ok(ring) => Box::new(ring),
        Err(why) => {
            tracing::info!("a port's tcp lanes use epoll, as {why}");
            let refused = |cause| Error::os(ErrorKind::Unavailable, "create an epoll set", cause);
            Box::new(Epoll::new().map_err(refused)?)
        }
    };
    Ok(Box::new(Lanes::new(context, driver)))
}

fn open_ring(options: &Options) -> Result<Uring, String> {
    if !options.io_uring {
        return Err("io_uring is turned off in the options".into());
    }
    Uring::new().map_err(|cause| {
        let why = match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => {
                "is denied; see the seccomp profile and sysctl kernel.io_uring_disabled"
            }
            Some(libc::ENOSYS) => "is not in this kernel, or is hidden by a seccomp profile",
            Some(libc::EINVAL) => "needs Linux 6.1 or later",
            Some(libc::ENOMEM) => "is out of locked memory; raise the limit (ulimit -l)",
            _ => "cannot be set up",
        };
        format!("io_uring {why}: {cause}")
    })
}
