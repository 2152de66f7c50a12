//! QUIC endpoints, tuned for bulk transfers on a local network.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bpb_core::TransportError;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{AckFrequencyConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, TransportConfig};
use socket2::{Domain, Socket, Type};

use super::{HEARTBEAT_INTERVAL, IDLE_TIMEOUT};
use crate::cluster::Credentials;

/// The maximum datagram size. quinn sends ten at once, which are silently lost above 65,507 bytes.
const DATAGRAM_BYTES: u16 = 6500;
/// Linux lowers this to `net.core.rmem_max` and `wmem_max`.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// An acknowledgement costs about as much processor time as ten packets sent together do.
const PACKETS_PER_ACK: u32 = 16;

/// The limits that one side of a connection imposes on its peer.
#[derive(Clone, Copy)]
pub struct TransportLimits {
    /// The number of streams that the peer may have open.
    pub max_streams: u32,
    /// The number of unread bytes that the peer may send on each stream.
    pub receive_window_bytes: u32,
    /// How long the peer may send nothing before the connection is considered lost.
    pub idle_timeout: Duration,
}

impl TransportLimits {
    /// The limits of a store. A queued request stays in its receive window, so these bound the
    /// store's memory per client.
    pub const STORE: Self =
        Self { max_streams: 8, receive_window_bytes: 64 << 10, idle_timeout: IDLE_TIMEOUT };
    /// The limits of a client, which accepts no streams from the store.
    pub const CLIENT: Self =
        Self { max_streams: 0, receive_window_bytes: 4 << 20, idle_timeout: IDLE_TIMEOUT };

    fn build_config(self) -> Arc<TransportConfig> {
        let mut discovery = MtuDiscoveryConfig::default();
        let mut acks = AckFrequencyConfig::default();
        discovery.upper_bound(DATAGRAM_BYTES);
        acks.ack_eliciting_threshold(PACKETS_PER_ACK.into())
            .max_ack_delay(Some(Duration::from_millis(1)));
        let mut config = TransportConfig::default();
        config
            .max_concurrent_bidi_streams(self.max_streams.into())
            .max_concurrent_uni_streams(0u32.into())
            .datagram_receive_buffer_size(None)
            .stream_receive_window(self.receive_window_bytes.into())
            .max_idle_timeout(Some(self.idle_timeout.try_into().expect("seconds are in range")))
            .keep_alive_interval(Some(HEARTBEAT_INTERVAL))
            .initial_rtt(Duration::from_millis(10))
            .ack_frequency_config(Some(acks))
            .mtu_discovery_config(Some(discovery));
        Arc::new(config)
    }
}

fn bind_endpoint(address: SocketAddr, server: Option<quinn::ServerConfig>) -> io::Result<Endpoint> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.bind(&address.into())?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(DATAGRAM_BYTES).map_err(io::Error::other)?;
    Endpoint::new(config, server, socket.into(), Arc::new(quinn::TokioRuntime))
}

/// Resolves `HOST:PORT`. IPv4 is preferred, so that every host selects the same address.
pub async fn resolve_address(address: &str) -> io::Result<SocketAddr> {
    let resolved = tokio::net::lookup_host(address).await?.min_by_key(SocketAddr::is_ipv6);
    resolved.ok_or_else(|| io::Error::other("the name has no address"))
}

/// Returns whether `HOST:PORT` asks for loopback only: `HOST` is a loopback address or a name for
/// `localhost`. Any other name may be loopback here and routable elsewhere, since Debian maps a
/// host's own name to 127.0.1.1.
pub fn is_explicit_loopback(address: &str) -> bool {
    if let Ok(literal) = address.parse::<SocketAddr>() {
        return literal.ip().is_loopback();
    }
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).to_ascii_lowercase();
    // The resolver also takes forms such as `127.1` and an unbracketed `::1`.
    host == "::1"
        || host.starts_with("127.")
            && host.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
        || host.split('.').any(|label| {
            matches!(
                label,
                "localhost" | "localhost4" | "localhost6" | "ip6-localhost" | "ip6-loopback"
            )
        })
}

/// Binds an endpoint at `address` that accepts connections authenticated by `credentials`.
pub fn bind_server(
    address: SocketAddr,
    credentials: &Credentials,
    limits: TransportLimits,
) -> io::Result<Endpoint> {
    let crypto =
        QuicServerConfig::try_from(credentials.server.clone()).map_err(io::Error::other)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(limits.build_config());
    bind_endpoint(address, Some(config))
}

/// Returns the unspecified address with port 0, in the same family as `address`.
pub fn get_wildcard_address(address: SocketAddr) -> SocketAddr {
    if address.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    }
}

/// Connects to `address` from `local_endpoint`, or with `None` from a new socket. One task receives
/// for each socket, so connections that share a socket also share a core.
pub async fn connect_to_server(
    local_endpoint: Option<&Endpoint>,
    address: SocketAddr,
    server_name: &str,
    credentials: &Credentials,
    limits: TransportLimits,
) -> Result<quinn::Connection, TransportError> {
    let crypto =
        QuicClientConfig::try_from(credentials.client.clone()).map_err(io::Error::other)?;
    let mut config = quinn::ClientConfig::new(Arc::new(crypto));
    config.transport_config(limits.build_config());
    let local_endpoint = local_endpoint
        .cloned()
        .map_or_else(|| bind_endpoint(get_wildcard_address(address), None), Ok)?;
    let connecting =
        local_endpoint.connect_with(config, address, server_name).map_err(io::Error::other)?;
    // QUIC doubles its retransmission timeout after each lost packet, so a new attempt reaches a
    // server that starts late sooner than a long attempt does.
    let result = tokio::time::timeout(IDLE_TIMEOUT, connecting).await;
    Ok(result.unwrap_or(Err(quinn::ConnectionError::TimedOut))?)
}
