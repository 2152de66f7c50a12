//! Finds the stores that run on this host.

use std::time::{Duration, Instant};

use bpb_engine::remote::fetch_stats;
use bpb_net::cluster::Cluster;
use bpb_net::{Peers, TransportError};
use bpb_wire::{LocalEndpoint, StartupStage, StoreId};
use parking_lot::Mutex;

use super::connection::connect_local;
use crate::{Result, StoreChoice};

/// Maximum wait for a local store to copy its boundary replicas. After it, batches are built in
/// this process until the store is ready.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(60);
/// Minimum interval between warnings that batch building has fallen back to this process.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// The stores that may build a graph's batches. The default has none, as for a dataset.
#[derive(Default)]
pub(crate) struct LocalStores {
    peers: Option<Peers>,
    /// The stores that the user's choice allows, in order of preference.
    candidates: Vec<StoreId>,
    /// The candidate that was found on this host when the graph was opened.
    pub selected: Option<StoreId>,
    last_warning: Mutex<Option<Instant>>,
}

impl LocalStores {
    /// Lists the stores of `peers` that `choice` allows, without contacting them. Fails if `choice`
    /// names a store that the cluster lacks.
    pub fn new(peers: Peers, choice: StoreChoice) -> Result<Self> {
        let candidates = list_candidate_stores(peers.cluster(), choice)?;
        Ok(Self { peers: Some(peers), candidates, ..Self::default() })
    }

    /// Selects the first candidate that runs on this host. Fails if `choice` names a store that
    /// runs on another host.
    pub fn select_store(&mut self, choice: StoreChoice) -> Result<()> {
        if let Some(peers) = &self.peers {
            self.selected = find_local_store(peers, &self.candidates, choice)?;
        }
        Ok(())
    }

    /// Returns the endpoint that `store` sent in its last handshake, if it is connected.
    pub fn get_endpoint(&self, store: StoreId) -> Option<LocalEndpoint> {
        self.peers.as_ref()?.get_connection(store).get_local_endpoint()
    }

    /// Returns the first candidate store that runs on this host and is ready to build batches.
    pub(super) fn find_ready_store(&self) -> Option<(StoreId, LocalEndpoint)> {
        let mut endpoints =
            self.candidates.iter().filter_map(|&id| Some((id, self.get_endpoint(id)?)));
        endpoints.find(|(_, endpoint)| {
            endpoint.stage == StartupStage::Ready && connect_local(endpoint).is_ok()
        })
    }

    /// Classifies the `response` of the local `store`. A refusal becomes an error. Any other
    /// failure is logged and becomes `None`, so that the caller can fall back to this process.
    pub(super) fn classify_response<T>(
        &self,
        store: StoreId,
        response: Result<T, TransportError>,
    ) -> Result<Option<T>> {
        let connection =
            self.peers.as_ref().expect("only clusters have stores").get_connection(store);
        match response {
            Ok(response) => Ok(Some(response)),
            Err(error @ TransportError::Rejected(_)) => Err(connection.with_peer_context(error)),
            Err(error) => {
                let last_warning = &mut *self.last_warning.lock();
                if last_warning.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
                    *last_warning = Some(Instant::now());
                    let cause = connection.with_peer_context(error).to_string();
                    tracing::warn!(
                        "building batches in this process until the local store recovers: {}",
                        cause.lines().next().unwrap_or_default()
                    );
                }
                Ok(None)
            }
        }
    }
}

/// Returns the stores of `cluster` that `selection` allows, in order of preference.
fn list_candidate_stores(cluster: &Cluster, selection: StoreChoice) -> Result<Vec<StoreId>> {
    let mut store_ids = Vec::from_iter(cluster.store_ids().take(cluster.active_stores().len()));
    match selection {
        StoreChoice::Auto => {}
        StoreChoice::PreferredByRank(rank) => {
            store_ids.rotate_left(rank.get_preferred_stores(cluster.active_stores().len()).start)
        }
        StoreChoice::None => store_ids.clear(),
        StoreChoice::Store(id) => store_ids = cluster.get_store(id).map(|_| vec![id])?,
    }
    Ok(store_ids)
}

/// Returns the first of `candidates` that runs on this host, after waiting up to
/// `REPLICATION_TIMEOUT` for it to copy its boundary replicas.
fn find_local_store(
    peers: &Peers,
    candidates: &[StoreId],
    selection: StoreChoice,
) -> Result<Option<StoreId>> {
    let get_endpoint = |id| peers.get_connection(id).get_local_endpoint();
    let is_local = |id| get_endpoint(id).is_some_and(|endpoint| connect_local(&endpoint).is_ok());
    let Some(local_store) = candidates.iter().copied().find(|&id| is_local(id)) else {
        let reason = "it does not run on this host\n  help: omit --store, or pass --store none";
        return match selection {
            // A store that just crashed has no local socket either, so require that it replies
            // first.
            StoreChoice::Store(id)
                if get_endpoint(id).is_some()
                    && fetch_stats(peers, id).is_ok()
                    && !is_local(id) =>
            {
                Err(peers
                    .get_connection(id)
                    .with_peer_context(TransportError::Rejected(reason.into())))
            }
            // The store is down: requests fail over to other replicas of its partitions, or wait.
            StoreChoice::Store(id) => Ok(Some(id)),
            _ => Ok(None),
        };
    };
    let start_time = Instant::now();
    let is_replicating = || {
        get_endpoint(local_store)
            .is_some_and(|endpoint| endpoint.stage == StartupStage::Replicating)
    };
    if is_replicating() {
        tracing::info!("waiting for {local_store} to copy its replicas");
    }
    while is_replicating() && start_time.elapsed() < REPLICATION_TIMEOUT {
        // Replication cannot finish while a partition is unavailable.
        peers.wait_for_partitions()?;
        std::thread::sleep(bpb_net::compute_poll_interval(start_time));
    }
    Ok(Some(local_store))
}
