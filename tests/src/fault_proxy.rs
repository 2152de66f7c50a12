//! A UDP proxy that injects packet loss in front of one store, on the loopback interface.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bpb_sampling::random::uniform_index;
use tokio::net::UdpSocket;
use tokio::runtime::Runtime;

/// A UDP proxy that drops or corrupts a configurable percentage of packets.
pub struct FaultProxy {
    injector: Arc<LossInjector>,
    _runtime: Runtime,
}

#[derive(Default)]
struct LossInjector {
    percent: AtomicU64,
    packet_count: AtomicU64,
    dropped_count: AtomicU64,
}

impl LossInjector {
    /// Returns whether to forward `packet`. Half of the lost packets pass with a bit flipped.
    fn should_forward(&self, packet: &mut [u8]) -> bool {
        let packet_index = self.packet_count.fetch_add(1, Ordering::Relaxed);
        if uniform_index(7, packet_index, 100) >= self.percent.load(Ordering::Relaxed) {
            return true;
        }
        self.dropped_count.fetch_add(1, Ordering::Relaxed);
        let bit = uniform_index(8, packet_index, 8 * packet.len() as u64);
        if let Some(byte) = packet.get_mut(bit as usize / 8) {
            *byte ^= 1 << (bit % 8);
        }
        packet_index.is_multiple_of(2)
    }
}

impl FaultProxy {
    /// Forwards packets from `listen_address` to `store_address`, and the replies to their clients.
    pub fn new(listen_address: &str, store_address: &str) -> Self {
        let runtime = bpb_net::build_runtime().unwrap();
        let injector = Arc::<LossInjector>::default();
        let listen_socket = Arc::new(runtime.block_on(UdpSocket::bind(listen_address)).unwrap());
        runtime.spawn(forward_requests(
            listen_socket,
            store_address.parse().unwrap(),
            injector.clone(),
        ));
        Self { injector, _runtime: runtime }
    }

    /// Sets the percentage of subsequent packets that are lost, in both directions.
    pub fn set_loss_percent(&self, percent: u64) {
        self.injector.percent.store(percent, Ordering::Relaxed);
    }

    /// Returns the number of packets that were dropped or corrupted.
    pub fn dropped_count(&self) -> u64 {
        self.injector.dropped_count.load(Ordering::Relaxed)
    }
}

async fn forward_requests(
    listen_socket: Arc<UdpSocket>,
    store_address: SocketAddr,
    injector: Arc<LossInjector>,
) {
    let mut sockets = HashMap::new();
    let mut packet = vec![0; 1 << 16];
    while let Ok((length, client_address)) = listen_socket.recv_from(&mut packet).await {
        if let Entry::Vacant(entry) = sockets.entry(client_address) {
            let store_socket = Arc::new(UdpSocket::bind((store_address.ip(), 0)).await.unwrap());
            tokio::spawn(forward_replies(
                store_socket.clone(),
                listen_socket.clone(),
                client_address,
                injector.clone(),
            ));
            entry.insert(store_socket);
        }
        if injector.should_forward(&mut packet[..length]) {
            let _ = sockets[&client_address].send_to(&packet[..length], store_address).await;
        }
    }
}

async fn forward_replies(
    store_socket: Arc<UdpSocket>,
    listen_socket: Arc<UdpSocket>,
    client_address: SocketAddr,
    injector: Arc<LossInjector>,
) {
    let mut packet = vec![0; 1 << 16];
    while let Ok(length) = store_socket.recv(&mut packet).await {
        if injector.should_forward(&mut packet[..length]) {
            let _ = listen_socket.send_to(&packet[..length], client_address).await;
        }
    }
}
