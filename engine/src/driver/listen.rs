//! Binding the engine's addresses.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};

/// Binds `address`, and the same port on each rail that it does not cover. Returns the first's too.
pub(super) fn bind(
    address: &Address,
    rails: &[IpAddr],
    may_leave_loopback: bool,
) -> Result<(Vec<TcpListener>, SocketAddr)> {
    let bind_checked = |address: SocketAddr| {
        if !may_leave_loopback && !address.ip().to_canonical().is_loopback() {
            return Err(Error::invalid(format!(
                "listening on {address} would let anybody who can connect read the cache; \
                 set a `secret`, or opt out with `insecure_without_secret`"
            )));
        }
        bind_one(address).map_err(|cause| {
            Error::os(ErrorKind::Unavailable, format_args!("listen on {address}"), cause)
        })
    };
    let mut first = Err(Error::invalid(format!("{address} has no IP address")));
    for candidate in address.resolve()? {
        first = first.or_else(|_| bind_checked(candidate));
    }
    let (listener, local) = first?;
    let is_covered = |rail: IpAddr| {
        rail == local.ip() || (local.ip().is_unspecified() && (local.is_ipv6() || rail.is_ipv4()))
    };
    let mut listeners = vec![listener];
    for &rail in rails.iter().filter(|&&rail| !is_covered(rail)) {
        listeners.push(bind_checked(SocketAddr::new(rail, local.port()))?.0);
    }
    Ok((listeners, local))
}

fn bind_one(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // So that a restarted worker gets its port back at once.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    let listener = TcpListener::from(socket);
    listener.local_addr().map(|local| (listener, local))
}
