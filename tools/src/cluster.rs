//! Implements `bpb cluster`, which writes and updates a cluster file and its keys.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bpb_client::{DataSource, Graph, StoreChoice};
use bpb_engine::{Settings, remote};
use bpb_format::Dataset;
use bpb_net::Peers;
use bpb_net::cluster::{Cluster, StoreConfig};
use bpb_wire::Schema;
use bytesize::ByteSize;
use serde::Deserialize;

use crate::partition::{StoreGroups, place_partitions};

/// The options of [`init_cluster`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct InitOptions {
    /// The output directory for cluster.toml and keys/.
    pub output_directory: PathBuf,
    /// The dataset to serve.
    pub dataset: PathBuf,
    /// Each store's address, in the order of their ids.
    pub stores: Vec<String>,
    /// The replication settings.
    pub redundancy: RedundancyOptions,
}

/// The options that control how much data is held by more than one store.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RedundancyOptions {
    /// The number of stores that hold each partition; with 2, jobs survive the failure of any one
    /// store.
    pub copies: usize,
    /// Each store's budget for replicas of remote feature rows and neighbor lists, as a fraction of
    /// its own bytes.
    pub replicas: f64,
}

/// The options of [`resize_cluster`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ResizeOptions {
    /// The cluster's directory, or its cluster.toml.
    pub cluster: PathBuf,
    /// Each store's address, in the order of their ids; stores are added and removed at the end.
    pub stores: Vec<String>,
    /// The number of stores that hold each partition. Default: unchanged.
    pub copies: Option<usize>,
}

/// Assigns the partitions to the stores at `addresses`, `copies` times each. Returns the members
/// and a summary of the placement's edge cut and imbalance.
fn create_members(
    schema: &Schema,
    addresses: &[String],
    copies: usize,
    previous_members: &[StoreConfig],
) -> Result<(Vec<StoreConfig>, String)> {
    let mut members = place_partitions(schema, addresses.len(), copies, previous_members)?;
    for (member, address) in members.iter_mut().zip(addresses) {
        member.address = address.trim().into();
    }
    let groups = StoreGroups::new(
        schema,
        members.iter().map(|member| member.primary_partitions.clone()).collect(),
    );
    Ok((
        members,
        format!(
            "edge cut {:.1}%, imbalance {:.2}",
            100.0 * groups.compute_edge_cut(),
            groups.compute_imbalance()
        ),
    ))
}

/// Writes a new cluster file and its keys, and returns instructions for starting the stores.
pub fn init_cluster(options: &InitOptions) -> Result<String> {
    let RedundancyOptions { copies, replicas } = options.redundancy;
    let dataset = Dataset::open(&options.dataset)?;
    let (members, quality_summary) =
        create_members(dataset.schema(), &options.stores, copies, &[])?;
    let cluster = Cluster::init(
        &options.output_directory,
        &options.dataset,
        dataset.manifest().content_hash(),
        members,
        replicas,
    )?;
    Ok(format!(
        "{quality_summary}\nwrote {}; start `bpb-store` with it and --data DIR, for each --id from 0 to {}",
        cluster.path().display(),
        cluster.stores.len() - 1
    ))
}

/// Returns whether every member of `cluster` serves its current placement.
fn is_fully_served(cluster: &Cluster) -> Result<bool> {
    let runtime = bpb_net::build_runtime()?;
    // A host without the client key cannot query the stores.
    let peers = Peers::new(cluster.clone(), None, runtime.handle().clone());
    Ok(peers.is_ok_and(|peers| peers.find_unavailable_stores().is_empty()))
}

/// Rewrites the cluster file for `options.stores`, and returns instructions for the restart.
pub fn resize_cluster(options: &ResizeOptions) -> Result<String> {
    let DataSource::Cluster(cluster) = DataSource::open(&options.cluster)? else {
        bail!(
            "{} is a dataset, not a cluster\n  help: run `bpb cluster init`",
            options.cluster.display()
        );
    };
    let manifest = remote::open_dataset(&cluster)
        .map(|dataset| dataset.manifest().clone())
        .or_else(|dataset_error| {
            let graph = Graph::from_source(
                DataSource::Cluster(cluster.clone()),
                StoreChoice::None,
                &Settings::for_lookups(),
            );
            graph
                .map(|graph| graph.manifest().clone())
                .with_context(|| format!("{dataset_error}\nand the stores are unreachable too"))
        })?;
    remote::check_manifest(&cluster, &manifest)?;
    let previous_members = cluster.active_stores().to_vec();
    // A leaving store may have the only copy of a partition until all members serve the placement.
    let is_migrating = cluster.stores.len() > previous_members.len() && !is_fully_served(&cluster)?;
    let data_holders = if is_migrating { cluster.stores.clone() } else { previous_members.clone() };
    for (id, address) in options.stores.iter().enumerate() {
        if let Some(old) = data_holders
            .iter()
            .position(|member| member.address == address.trim())
            .filter(|&old| old != id)
        {
            bail!(
                "{address} is store {old}, and would become store {id}\n  help: keep the order, and add or remove stores at the end"
            );
        }
        if let Some(old) = data_holders.get(id)
            && old.leaving
            && old.address != address.trim()
        {
            let reason = format!(
                "store {id} at {} may still have partitions to hand over, and would be replaced by {address}",
                old.address
            );
            if remote::open_dataset(&cluster).is_err() {
                bail!(
                    "{reason}\n  help: restart the stores with {} first",
                    cluster.path().display()
                );
            }
            eprintln!("warning: {reason}, so the stores must be able to read the dataset");
        }
    }
    let copies =
        options.copies.unwrap_or(cluster.compute_replica_sets()[0].len().min(options.stores.len()));
    let (mut members, quality_summary) =
        create_members(manifest.schema(), &options.stores, copies, &previous_members)?;
    let list_incoming = |(id, member): (usize, &StoreConfig)| {
        let previous_partitions =
            previous_members.get(id).map(StoreConfig::list_partitions).unwrap_or_default();
        member
            .list_partitions()
            .into_iter()
            .filter(move |partition| !previous_partitions.contains(partition))
    };
    let moved_partitions = Vec::from_iter(members.iter().enumerate().flat_map(list_incoming));
    let moved_bytes = ByteSize(
        moved_partitions.iter().map(|&partition| manifest.partition_bytes(partition)).sum(),
    );
    let to_leaving = |old: &StoreConfig| StoreConfig {
        address: old.address.clone(),
        leaving: true,
        ..StoreConfig::default()
    };
    members.extend(data_holders.iter().skip(options.stores.len()).map(to_leaving));
    let cluster = cluster.update_placement(members)?;
    Ok(format!(
        "{quality_summary}\n{} partitions move, with {moved_bytes}\nwrote {}; copy it and keys/ to every host, and restart each --id from 0 to {} with its own --data",
        moved_partitions.len(),
        cluster.path().display(),
        cluster.stores.len() - 1
    ))
}
