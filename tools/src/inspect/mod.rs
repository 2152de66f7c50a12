//! Implements `bpb inspect`, which describes a dataset, a cluster or one node.

mod node;
mod overview;

use anyhow::{Result, ensure};
use bpb_client::{DataSource, Graph, StoreChoice};
use bpb_engine::{Settings, remote};
use bpb_wire::StoreId;

use crate::partition::{StoreGroups, group_partitions};

pub use node::NodeReport;
pub use overview::Overview;

/// Summarizes `source` without reading any rows. For a cluster, the overview includes each store's
/// live statistics and, if `stores` is `None`, the current placement.
///
/// Fails if any store does not respond, and names every such store.
pub fn build_overview(source: DataSource, stores: Option<u16>) -> Result<Overview> {
    let (manifest, placement, live_stats) = match source {
        DataSource::Dataset(dataset) => (dataset.manifest().clone(), None, Vec::new()),
        DataSource::Cluster(cluster) => {
            let placement = cluster
                .active_stores()
                .iter()
                .map(|store| store.primary_partitions.clone())
                .collect::<Vec<_>>();
            let graph = Graph::from_source(
                DataSource::Cluster(cluster),
                StoreChoice::None,
                &Settings::for_lookups(),
            )?;
            let peers = graph.peers().expect("a cluster has peers");
            let mut live_stats = Vec::new();
            let mut errors = Vec::new();
            for id in 0..placement.len() as u32 {
                match remote::fetch_stats(peers, StoreId(id)) {
                    Ok(stats) => live_stats.push(Some(stats)),
                    Err(error) => errors.push(error.to_string()),
                }
            }
            ensure!(errors.is_empty(), "{}", errors.join("\n"));
            (graph.manifest().clone(), Some(placement), live_stats)
        }
    };
    let groups = match stores {
        Some(stores) => Some(group_partitions(manifest.schema(), stores.into())?),
        None => placement.map(|partitions| StoreGroups::new(manifest.schema(), partitions)),
    };
    Ok(Overview::new(&manifest, groups.as_ref()).with_live_stats(live_stats))
}
