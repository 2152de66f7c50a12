//! Assigns each group of partitions to a store, and chooses the stores that hold its replicas.

use anyhow::{Result, ensure};
use bpb_net::cluster::StoreConfig;
use bpb_wire::Schema;
use bpb_wire::limits::MAX_PARTITIONS;

use super::group_partitions;

/// Returns `store_count` members, without addresses, that hold each partition `copies` times.
/// As far as the groups allow, a store keeps the partitions that it has in `previous_members`.
pub fn place_partitions(
    schema: &Schema,
    store_count: usize,
    copies: usize,
    previous_members: &[StoreConfig],
) -> Result<Vec<StoreConfig>> {
    ensure!(store_count <= MAX_PARTITIONS, "a cluster has at most {MAX_PARTITIONS} stores");
    ensure!(
        (1..=store_count).contains(&copies),
        "--copies must be from 1 to the number of stores, {store_count}"
    );
    let previous_partitions =
        Vec::from_iter(previous_members.iter().map(StoreConfig::list_partitions));
    let was_on_store = |store: usize, partition: &usize| {
        previous_partitions
            .get(store)
            .is_some_and(|previous_partitions| previous_partitions.binary_search(partition).is_ok())
    };

    // Groups and stores are matched greedily, in descending order of their shared partitions.
    let mut groups =
        Vec::from_iter(group_partitions(schema, store_count)?.partitions.into_iter().map(Some));
    let mut pairs = Vec::from_iter(
        (0..store_count).flat_map(|group| (0..store_count).map(move |store| (group, store))),
    );
    pairs.sort_by_cached_key(|&(group, store)| {
        let partitions = || groups[group].iter().flatten();
        let owned = partitions().filter(|partition| {
            previous_members
                .get(store)
                .is_some_and(|old| old.primary_partitions.contains(partition))
        });
        std::cmp::Reverse((
            partitions().filter(|partition| was_on_store(store, partition)).count(),
            owned.count(),
        ))
    });
    let mut members = vec![None; store_count];
    for (group, store) in pairs {
        if members[store].is_none() {
            members[store] = groups[group].take().map(|partitions| StoreConfig {
                primary_partitions: partitions,
                ..StoreConfig::default()
            });
        }
    }
    let mut members = Vec::from_iter(members.into_iter().flatten());

    // A store's replicas are spread over all other stores, which share its load when it fails.
    let max_replicas = (schema.partition_count * (copies - 1)).div_ceil(store_count);
    for owner in 0..store_count {
        let mut assigned_counts = vec![0; store_count];
        for partition in members[owner].primary_partitions.clone() {
            for _ in 1..copies {
                let candidates = (0..store_count).filter(|&store| {
                    store != owner && !members[store].replica_partitions.contains(&partition)
                });
                let load = |store: usize| members[store].replica_partitions.len();
                let best = candidates.min_by_key(|&store| {
                    (
                        load(store) >= max_replicas,
                        !was_on_store(store, &partition),
                        assigned_counts[store],
                        load(store),
                    )
                });
                let store = best.expect("copies does not exceed store_count");
                assigned_counts[store] += 1;
                members[store].replica_partitions.push(partition);
            }
        }
    }
    Ok(members)
}
