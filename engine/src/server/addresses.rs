//! Selects a store's listen address, and finds the other stores on its host.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use bpb_net::cluster::Cluster;
use bpb_net::transport;
use bpb_wire::StoreId;
use futures_util::future::join_all;

/// A store whose name takes longer to resolve is assumed to be on another host.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Resolves `address`, and widens it to every interface if a host name resolves to loopback.
pub(super) async fn choose_listen_address(
    address: &str,
    cluster: &Cluster,
    id: StoreId,
) -> io::Result<SocketAddr> {
    let resolved = transport::resolve_address(address).await?;
    if !resolved.ip().is_loopback() || transport::is_explicit_loopback(address) {
        return Ok(resolved);
    }
    // Stores on one host may share a port on different loopback addresses.
    let others = resolve_other_members(cluster, id).await;
    if others.iter().any(|other| other.ip().is_loopback() && other.port() == resolved.port()) {
        return Ok(resolved);
    }
    Ok(SocketAddr::new(transport::get_wildcard_address(resolved).ip(), resolved.port()))
}

/// Returns how many members of `cluster` have an address of this host, including store `id`.
pub(super) async fn count_colocated_stores(cluster: &Cluster, id: StoreId) -> usize {
    let others = resolve_other_members(cluster, id).await;
    1 + others.into_iter().filter(|&address| is_local(address)).count()
}

/// Connecting a UDP socket sends nothing. The kernel routes a local address from that same address.
fn is_local(address: SocketAddr) -> bool {
    let get_source_address = || {
        let socket = UdpSocket::bind(transport::get_wildcard_address(address))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    address.ip().is_loopback()
        || get_source_address().is_ok_and(|source| source.ip() == address.ip())
}

async fn resolve_other_members(cluster: &Cluster, id: StoreId) -> Vec<SocketAddr> {
    let others = cluster.store_ids().zip(cluster.active_stores()).filter(|&(other, _)| other != id);
    let lookups = others.map(|(_, member)| {
        tokio::time::timeout(RESOLVE_TIMEOUT, transport::resolve_address(&member.address))
    });
    join_all(lookups).await.into_iter().flatten().flatten().collect()
}
