//! Addresses to listen on, as Go programs take them.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use davit_core::InvalidInput;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// `HOST:PORT`, or `:PORT` for every interface, IPv4 and IPv6. Port 0 takes a free one.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct BindAddress {
    /// Without brackets.
    host: String,
    port: u16,
}

impl BindAddress {
    /// `:port`.
    pub fn all_interfaces(port: u16) -> Self {
        Self {
            host: String::new(),
            port,
        }
    }

    /// A free port on `127.0.0.1`.
    pub(crate) fn loopback() -> Self {
        Self {
            host: Ipv4Addr::LOCALHOST.to_string(),
            port: 0,
        }
    }

    pub(crate) async fn bind(&self) -> io::Result<TcpListener> {
        if !self.host.is_empty() {
            return TcpListener::bind((self.host.as_str(), self.port)).await;
        }
        match self.bind_dual_stack() {
            // Any other failure means that the machine has no IPv6.
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, self.port)).await
            }
            result => result,
        }
    }

    fn bind_dual_stack(&self) -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::IPV6, Type::STREAM, None)?;
        socket.set_only_v6(false)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, self.port)).into())?;
        socket.listen(1024)?;
        TcpListener::from_std(socket.into())
    }
}

impl FromStr for BindAddress {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let address = text.rsplit_once(':').and_then(|(written, port)| {
            let bracketed = written
                .strip_prefix('[')
                .and_then(|rest| rest.strip_suffix(']'));
            let host = bracketed.or((!written.contains(':')).then_some(written))?;
            (!host.contains(['[', ']'])).then_some(Self {
                host: host.into(),
                port: port.parse().ok()?,
            })
        });
        address.ok_or_else(|| {
            format!("{text:?} is not an address; write :8080, 127.0.0.1:8080 or [::1]:8080").into()
        })
    }
}

impl fmt::Display for BindAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}
