//! A cluster's dataset, and the requests that concern a whole store.

use bpb_core::{Error, Result, TransportError};
use bpb_format::{Dataset, Manifest};
use bpb_net::cluster::Cluster;
use bpb_net::{PeerConnection, Peers};
use bpb_wire::frame::deserialize;
use bpb_wire::{ArchivedReply, Request, StoreId, StoreStats};

/// Fails unless `cluster` places exactly the partitions of `manifest`.
pub fn check_manifest(cluster: &Cluster, manifest: &Manifest) -> Result<()> {
    let partition_count = manifest.schema().partition_count;
    if manifest.content_hash() != cluster.dataset_id
        || cluster.compute_replica_sets().len() != partition_count
    {
        return Err(Error::invalid_path(
            cluster.path(),
            format!(
                "it does not place the {partition_count} partitions of dataset {}",
                manifest.content_hash()
            ),
        ));
    }
    Ok(())
}

/// Opens the dataset that stores copy from, and checks that its content hash is the one in
/// `cluster`.
pub fn open_dataset(cluster: &Cluster) -> Result<Dataset> {
    let directory = cluster.dataset_directory();
    let dataset = Dataset::open(&directory)?;
    if dataset.manifest().content_hash() != cluster.dataset_id {
        return Err(Error::invalid_path(
            &directory,
            format!(
                "this is not the dataset that {} was created for\n  help: run `bpb cluster init` again",
                cluster.path().display()
            ),
        ));
    }
    Ok(dataset)
}

/// Waits for the stores to connect, and fetches the manifest from one of them.
pub fn fetch_manifest(peers: &Peers) -> Result<Manifest> {
    peers.wait_for_stores()?;
    let manifest = std::cell::OnceCell::new();
    peers.request_with_failover(
        1,
        |_| 0,
        async |connection, _| {
            let fetched = fetch_manifest_from(peers, connection).await?;
            manifest.get_or_init(|| fetched);
            Ok(())
        },
    )?;
    Ok(manifest.into_inner().expect("an attempt succeeded"))
}

/// Fetches the manifest from one store. Fails unless it is that of the cluster's dataset.
pub(super) async fn fetch_manifest_from(
    peers: &Peers,
    connection: &PeerConnection,
) -> Result<Manifest, TransportError> {
    let reply = connection.send_request(&Request::Manifest).await?.read_reply().await?;
    let ArchivedReply::Manifest(text) = &*reply else {
        return Err(TransportError::UnexpectedReply);
    };
    let manifest = Manifest::parse(text.as_bytes(), "its manifest".as_ref());
    let manifest = manifest.map_err(|error| TransportError::Rejected(error.to_string()))?;
    if manifest.content_hash() == peers.cluster().dataset_id {
        Ok(manifest)
    } else {
        Err(TransportError::UnexpectedReply)
    }
}

/// Fetches the statistics of `store`. It fails immediately if the store is not connected.
pub fn fetch_stats(peers: &Peers, store: StoreId) -> Result<StoreStats> {
    let connection = peers.get_connection(store);
    let request = async {
        match &*connection.send_request(&Request::Stats).await?.read_reply().await? {
            ArchivedReply::Stats(stats) => Ok(deserialize::<StoreStats>(stats)),
            _ => Err(TransportError::UnexpectedReply),
        }
    };
    peers.block_on(request).map_err(|error| connection.with_peer_context(error))
}
