//! The ways in which outbound HTTP fails. Each is the reason of an [`ApiError`](super::ApiError).

macro_rules! failures {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Why an outbound request got no whole response.
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum HttpFailure {
            $($(#[$doc])* $name,)*
            /// None of the other kinds.
            Other,
        }

        impl HttpFailure {
            /// The reason of an error of this kind.
            pub fn reason(self) -> &'static str {
                match self {
                    $(Self::$name => concat!("Http", stringify!($name)),)*
                    Self::Other => super::ApiError::UNREACHABLE,
                }
            }

            /// The inverse of [`Self::reason`].
            pub fn from_reason(reason: &str) -> Option<Self> {
                [$(Self::$name,)* Self::Other].into_iter().find(|kind| kind.reason() == reason)
            }
        }
    };
}

failures! {
    /// The server's name has no address.
    Dns,
    /// No route leads to the address.
    Unroutable,
    /// Nothing listens at the address.
    ConnectionRefused,
    /// The connection closed before a response began.
    ConnectionClosed,
    /// The proxy did not open a tunnel.
    ProxyRefused,
    /// The server's certificate is not accepted.
    TlsCertificate,
    /// The server sent a TLS alert.
    TlsAlert,
    /// Any other failure of TLS.
    TlsProtocol,
    /// No connection was made in time.
    ConnectTimeout,
    /// The response did not begin in time, or did not end by the host's deadline.
    ResponseTimeout,
    /// The response's body paused for too long.
    ReadTimeout,
    /// The connection closed within the response's body.
    Incomplete,
    /// The response is not valid HTTP.
    Protocol,
    /// The host's proxy or certificate settings are unusable.
    Configuration,
}
