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
#[cfg(feature = "__internals")]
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

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::time::{Duration, Instant};

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    /// A port's other links and its waker depend on this while it sleeps in a driver.
    #[test]
    fn a_sleeping_driver_wakes_each_time_another_descriptor_is_readable() {
        const PATIENCE: Duration = Duration::from_secs(60);
        let mut drivers: Vec<Box<dyn Driver>> = vec![Box::new(Epoll::new().unwrap())];
        drivers.extend(Uring::new().map(|ring| Box::new(ring) as Box<dyn Driver>));
        for mut driver in drivers {
            let bells = [(); 2].map(|()| eventfd(0, EventfdFlags::CLOEXEC).unwrap());
            let others = bells.each_ref().map(AsFd::as_fd);
            for (index, turn_first) in [(1, false), (0, false), (1, true), (0, true), (1, false)] {
                assert!(!driver.sleep(&others, Duration::from_millis(1)));
                rustix::io::write(&bells[index], &1u64.to_ne_bytes()).unwrap();
                if turn_first {
                    driver.turn(&mut Default::default()).unwrap();
                }
                let start = Instant::now();
                assert_eq!(driver.sleep(&others, PATIENCE), index == 0);
                assert!(start.elapsed() < PATIENCE);
                rustix::io::read(&bells[index], &mut [0; 8]).unwrap();
            }
        }
    }
}
