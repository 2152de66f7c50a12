//! Blocking requests to the stores of a cluster, with failover.
//!
//! Data is immutable, so a failed request can be repeated at another replica, or at the same store
//! after it recovers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bpb_core::{Error, Result, TransportError};
use bpb_wire::StoreId;
use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::peer_connection::Outage;
use super::{FAILOVER_TIMEOUT, IDLE_TIMEOUT, PeerConnection, compute_poll_interval};
use crate::cluster::Cluster;

/// A store waits only long enough for a reconnection. Its trainers may reach peers that it cannot,
/// so they perform the longer wait.
const STORE_FAILOVER_TIMEOUT: Duration = Duration::from_secs(1);

/// The connections to all stores of a cluster. Clones share the connections.
#[derive(Clone)]
pub struct Peers {
    cluster: Arc<Cluster>,
    local_store: Option<StoreId>,
    connections: Arc<[Arc<PeerConnection>]>,
    /// The stores that have each partition, with its owner first.
    replica_sets: Arc<[Vec<StoreId>]>,
    runtime: Handle,
    _connection_tasks: Arc<JoinSet<()>>,
}

/// The failures that one call has observed.
struct RetryState {
    started: Instant,
    first_failure: Option<Instant>,
    /// Each store's last error. Retryable errors are cleared after each backoff.
    errors: Vec<Option<TransportError>>,
}

impl Peers {
    /// Loads the key of `local_store`, or with `None` the clients' key, and starts connecting.
    pub fn new(cluster: Cluster, local_store: Option<StoreId>, runtime: Handle) -> Result<Self> {
        let credentials = cluster.load_credentials(local_store)?;
        let mut connection_tasks = JoinSet::new();
        let create_connection = |id: StoreId| {
            let store = &cluster.stores[id.index()];
            let connection =
                Arc::new(PeerConnection::new(store.address.clone(), cluster.build_handshake(id)));
            if Some(id) != local_store && (local_store.is_some() || !store.leaving) {
                connection_tasks.spawn_on(
                    connection.clone().maintain_connection(credentials.clone()),
                    &runtime,
                );
            }
            connection
        };
        Ok(Self {
            connections: cluster.store_ids().map(create_connection).collect(),
            replica_sets: cluster.compute_replica_sets().into(),
            cluster: cluster.into(),
            local_store,
            runtime,
            _connection_tasks: connection_tasks.into(),
        })
    }

    /// Returns the cluster file that the connections follow.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Returns the connection to `store`, which must be in the cluster.
    pub fn get_connection(&self, store: StoreId) -> &PeerConnection {
        &self.connections[store.index()]
    }

    /// Runs `future` on the network runtime, and blocks until it completes.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// Returns whether `store` is connected and has loaded its partitions.
    pub fn is_serving(&self, store: StoreId) -> bool {
        self.get_connection(store).get_outage().is_none()
    }

    /// Returns whether every store that is assigned `partition` is serving.
    pub fn is_fully_replicated(&self, partition: usize) -> bool {
        self.replica_sets[partition].iter().all(|&store| self.is_serving(store))
    }

    /// Waits until some store serves each partition that the local store does not have.
    pub fn wait_for_partitions(&self) -> Result<()> {
        let is_local = |partition: &usize| {
            self.local_store
                .is_some_and(|local_store| self.replica_sets[*partition].contains(&local_store))
        };
        let partitions =
            Vec::from_iter((0..self.replica_sets.len()).filter(|partition| !is_local(partition)));
        self.request_with_failover(partitions.len(), |item| partitions[item], async |_, _| Ok(()))
    }

    /// Calls [`Self::wait_for_partitions`], and then waits briefly for the remaining stores.
    pub fn wait_for_stores(&self) -> Result<()> {
        self.wait_for_partitions()?;
        for error in self.find_unavailable_stores() {
            tracing::warn!("going on without {error}");
        }
        Ok(())
    }

    /// Returns an error for each active store that is not serving. First connection attempts are
    /// awaited for at most [`IDLE_TIMEOUT`].
    pub fn find_unavailable_stores(&self) -> Vec<Error> {
        let started = Instant::now();
        let mut errors = Vec::new();
        for id in self.cluster.store_ids().take(self.cluster.active_stores().len()) {
            let connection = self.get_connection(id);
            while let Some(Outage { error, .. }) = connection.get_outage() {
                if error.is_some() || started.elapsed() > IDLE_TIMEOUT {
                    errors.push(connection.with_peer_context(
                        error.unwrap_or(TransportError::TimedOut(IDLE_TIMEOUT.as_secs())),
                    ));
                    break;
                }
                std::thread::sleep(compute_poll_interval(started));
            }
        }
        errors
    }

    /// Routes each of `item_count` items to a store that has its partition. `attempt` receives a
    /// store and its sorted item indices; if it fails, all of those items are routed again.
    pub fn request_with_failover(
        &self,
        item_count: usize,
        get_partition: impl Fn(usize) -> usize,
        attempt: impl AsyncFn(&PeerConnection, &[u32]) -> Result<(), TransportError>,
    ) -> Result<()> {
        let mut pending = Vec::from_iter(0..item_count as u32);
        let mut retry_state = RetryState {
            started: Instant::now(),
            first_failure: None,
            errors: vec![None; self.connections.len()],
        };
        while !pending.is_empty() {
            let mut routes = vec![None; self.replica_sets.len()];
            let mut items_by_store = vec![Vec::new(); self.connections.len()];
            for item in std::mem::take(&mut pending) {
                let partition = get_partition(item as usize);
                let route = match routes[partition] {
                    Some(route) => route,
                    None => *routes[partition].insert(self.select_store(partition, &retry_state)?),
                };
                route.map_or(&mut pending, |store| &mut items_by_store[store.index()]).push(item);
            }
            let requests = Vec::from_iter(
                items_by_store.iter().enumerate().filter(|(_, items)| !items.is_empty()),
            );
            if requests.is_empty() {
                std::thread::sleep(compute_poll_interval(retry_state.started));
                for error in retry_state.errors.iter_mut() {
                    drop(error.take_if(|error| error.is_retryable()));
                }
            }
            let results =
                requests.iter().map(|&(store, items)| attempt(&self.connections[store], items));
            for (&(store, items), result) in requests.iter().zip(self.block_on(join_all(results))) {
                if let Err(error) = result {
                    retry_state.errors[store] = Some(error);
                    retry_state.first_failure.get_or_insert_with(Instant::now);
                    pending.extend(items);
                }
            }
            pending.sort_unstable();
        }
        Ok(())
    }

    /// Returns the store to request `partition` from, or `None` if the caller should back off and
    /// retry.
    fn select_store(&self, partition: usize, retry_state: &RetryState) -> Result<Option<StoreId>> {
        let timeout =
            if self.local_store.is_some() { STORE_FAILOVER_TIMEOUT } else { FAILOVER_TIMEOUT };
        let mut first_error = None;
        let mut should_retry = false;
        for &store in
            self.replica_sets[partition].iter().filter(|&&store| Some(store) != self.local_store)
        {
            let (outage_start, error) =
                match (self.get_connection(store).get_outage(), &retry_state.errors[store.index()])
                {
                    (None, None) => return Ok(Some(store)),
                    (None, error) => (retry_state.first_failure, error.clone()),
                    (Some(Outage { start: outage_start, error }), _) => (Some(outage_start), error),
                };
            // The timeout starts with the outage, so that consecutive calls do not each wait for
            // it.
            let outage_start = outage_start.into_iter().chain(retry_state.first_failure).min();
            let error = error.unwrap_or(TransportError::TimedOut(timeout.as_secs()));
            should_retry |= error.is_retryable()
                && outage_start.is_some_and(|outage_start| outage_start.elapsed() < timeout);
            first_error.get_or_insert_with(|| self.get_connection(store).with_peer_context(error));
        }
        if should_retry {
            Ok(None)
        } else {
            Err(first_error.expect("a store does not request its own partitions"))
        }
    }
}
