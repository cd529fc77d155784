//! The listening socket, which `--reuse-port` shares with the server before and the one after.

use std::{io, net::SocketAddr};

use tokio::net::{TcpListener, TcpSocket, lookup_host};

/// Connections that may wait to be accepted. The system lowers this to its own limit.
const BACKLOG: u32 = 65_535;

/// An address that is bound, but gets no connections yet.
pub struct Port(TcpSocket);

impl Port {
    /// One for each of the comma-separated `hosts`. If `port` is 0, all get the first one's number.
    pub async fn bind_all(hosts: &str, mut port: u16, is_shared: bool) -> io::Result<Vec<Self>> {
        let mut ports = Vec::new();
        for host in hosts.split(',') {
            let bound = Self::bind(host.trim(), port, is_shared).await?;
            port = bound.address()?.port();
            ports.push(bound);
        }
        Ok(ports)
    }

    /// Takes the first of the host's addresses that can be bound.
    async fn bind(host: &str, port: u16, is_shared: bool) -> io::Result<Self> {
        let mut bound = Err(io::Error::other("the name has no address"));
        for address in lookup_host((host, port)).await? {
            bound = bound.or_else(|_| Self::bind_address(address, is_shared));
        }
        bound
    }

    fn bind_address(address: SocketAddr, is_shared: bool) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        #[cfg(unix)]
        {
            socket.set_reuseaddr(true)?;
            socket.set_reuseport(is_shared)?;
        }
        if is_shared && cfg!(not(unix)) {
            return Err(io::Error::other("this system cannot share a port; remove --reuse-port"));
        }
        socket.bind(address)?;
        Ok(Self(socket))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    pub fn listen(self) -> io::Result<TcpListener> {
        self.0.listen(BACKLOG)
    }
}

/// Linux assigns a connection to one of a port's listeners at its first packet (the SYN), and resets
/// it if that listener closes before accepting it. So a listener that is about to close drops SYNs,
/// and lets the handshakes that have begun finish. A client repeats its SYN after a second, and then
/// reaches a listener that is left.
#[cfg(target_os = "linux")]
pub fn ignore_new_connections(listener: &TcpListener) -> io::Result<()> {
    use socket2::{SockFilter, SockRef};
    // Instructions of classic BPF. The filter sees a packet from its TCP header on, and returns the
    // number of bytes to keep.
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_SET: u16 = 0x45;
    const RETURN: u16 = 0x06;
    const FLAGS_OFFSET: u32 = 13;
    const SYN: u32 = 0x02;
    SockRef::from(listener).attach_filter(&[
        SockFilter::new(LOAD_BYTE, 0, 0, FLAGS_OFFSET),
        SockFilter::new(JUMP_IF_SET, 0, 1, SYN),
        SockFilter::new(RETURN, 0, 0, 0),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
    ])
}

#[cfg(not(target_os = "linux"))]
pub fn ignore_new_connections(_: &TcpListener) -> io::Result<()> {
    Ok(())
}
