//! The address of this host that a job uses.

use std::io;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The address from which this host reaches another, or the other's own if it is this host.
pub fn address_towards(host: &str, port: u16) -> io::Result<IpAddr> {
    let target = (host, port).to_socket_addrs()?.min_by_key(|target| target.is_ipv6());
    let target = target.ok_or_else(|| io::Error::other(format!("{host} has no address")))?;
    // Connecting a UDP socket sends nothing, and only chooses the route.
    let socket = UdpSocket::bind(if target.is_ipv6() { "[::]:0" } else { "0.0.0.0:0" })?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip())
}

/// The address at which the other hosts reach this one, given where the job's store is.
pub fn address_of_job(store_host: &str, store_port: u16) -> io::Result<IpAddr> {
    let own = address_towards(store_host, store_port)?;
    // Debian gives a host's own name a loopback address, which means nothing to the others.
    Ok(if own.is_loopback() { reached_at(store_port).unwrap_or(own) } else { own })
}

/// The address on which this host has accepted another's connection to a port.
#[cfg(target_os = "linux")]
fn reached_at(port: u16) -> Option<IpAddr> {
    use procfs::net::{TcpState, tcp, tcp6};

    let sockets = [tcp(), tcp6()].into_iter().flatten().flatten();
    let accepted =
        sockets.filter(|it| it.state == TcpState::Established && it.local_address.port() == port);
    accepted.map(|it| it.local_address.ip().to_canonical()).find(|it| !it.is_loopback())
}

#[cfg(not(target_os = "linux"))]
fn reached_at(_port: u16) -> Option<IpAddr> {
    None
}
