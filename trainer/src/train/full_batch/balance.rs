//! Moves partitions between ranks by their measured cost and their edge cut, after ParGNN.

/// Moving stops once the slowest rank's time is within this factor of the mean.
const BALANCED_RATIO: f64 = 1.015;
/// The number of best moves that are checked against the memory limits.
const MAX_ATTEMPTS: usize = 16;

/// The measurements of some steps, for each partition.
pub struct PartitionTimes {
    /// Its mean compute time.
    pub seconds: Vec<f64>,
    /// The work that its size predicts.
    pub work: Vec<f64>,
}

/// The constraints of a mapping of partitions to ranks.
pub struct Balancer<'a> {
    /// Returns the number of edges between two partitions, in both directions.
    pub count_edges: &'a dyn Fn(usize, usize) -> f64,
    /// Returns whether a rank has the memory for the partitions that a mapping gives it.
    pub fits_memory: &'a dyn Fn(usize, &[usize]) -> bool,
    pub rank_count: usize,
    /// The number of partitions that each rank keeps.
    pub min_partitions: usize,
}

impl PartitionTimes {
    /// Returns the time of each rank, if `ranks` has the rank of each partition.
    pub fn sum_by_rank(&self, ranks: &[usize], rank_count: usize) -> Vec<f64> {
        sum_by_rank(&self.seconds, ranks, rank_count)
    }
}

fn sum_by_rank(values: &[f64], ranks: &[usize], rank_count: usize) -> Vec<f64> {
    let mut sums = vec![0.0; rank_count];
    for (&rank, value) in ranks.iter().zip(values) {
        sums[rank] += value;
    }
    sums
}

impl Balancer<'_> {
    /// Returns a better mapping than the `measured` mapping `ranks`, and the predicted time of its
    /// slowest rank.
    ///
    /// A rank's speed is its work divided by its time, and a partition's cost is its time at that
    /// speed. The slowest rank moves or swaps the partition that adds the fewest cut edges for the
    /// time that it saves.
    pub fn improve_mapping(&self, ranks: &[usize], measured: &PartitionTimes) -> (Vec<usize>, f64) {
        let mut ranks = ranks.to_vec();
        let partitions = 0..ranks.len();
        let mut times = measured.sum_by_rank(&ranks, self.rank_count);
        let work = sum_by_rank(&measured.work, &ranks, self.rank_count);
        let speeds =
            Vec::from_iter(work.iter().zip(&times).map(|(work, time)| work / time.max(1e-9)));
        let costs = Vec::from_iter(
            partitions
                .clone()
                .map(|partition| measured.seconds[partition] * speeds[ranks[partition]]),
        );
        let balanced_seconds = costs.iter().sum::<f64>() / speeds.iter().sum::<f64>();
        let count_edges_by_rank = |partition| {
            let edges = Vec::from_iter(partitions.clone().map(|other| {
                if other == partition { 0.0 } else { (self.count_edges)(partition, other) }
            }));
            sum_by_rank(&edges, &ranks, self.rank_count)
        };
        let mut edge_counts = Vec::from_iter(partitions.clone().map(count_edges_by_rank));

        for _ in partitions.clone() {
            let slowest = (0..self.rank_count)
                .max_by(|&a, &b| times[a].total_cmp(&times[b]))
                .expect("there are ranks");
            if times[slowest] <= BALANCED_RATIO * balanced_seconds {
                break;
            }
            let candidates =
                Vec::from_iter(partitions.clone().filter(|&partition| ranks[partition] == slowest));
            let one_way_moves = (0..self.rank_count)
                .filter(|_| candidates.len() > self.min_partitions)
                .map(|receiver| (receiver, None));
            let options = one_way_moves
                .chain(partitions.clone().map(|swapped| (ranks[swapped], Some(swapped))));
            let mut moves = Vec::new();
            for (receiver, swapped) in options.filter(|&(receiver, _)| receiver != slowest) {
                for &partition in &candidates {
                    let cost = costs[partition] - swapped.map_or(0.0, |swapped| costs[swapped]);
                    let new_seconds = (times[slowest] - cost / speeds[slowest])
                        .max(times[receiver] + cost / speeds[receiver]);
                    let saved_seconds = times[slowest] - new_seconds.max(balanced_seconds);
                    let cut = edge_counts[partition][slowest] - edge_counts[partition][receiver]
                        + swapped.map_or(0.0, |swapped| {
                            edge_counts[swapped][receiver] - edge_counts[swapped][slowest]
                                + 2.0 * (self.count_edges)(partition, swapped)
                        });
                    if saved_seconds > (BALANCED_RATIO - 1.0) * balanced_seconds / 2.0 {
                        moves.push((
                            (cut.max(0.0) + 1.0) / saved_seconds,
                            partition,
                            receiver,
                            swapped,
                            cost,
                        ));
                    }
                }
            }
            moves.sort_by(|a, b| a.0.total_cmp(&b.0));
            let chosen = moves.into_iter().take(MAX_ATTEMPTS).find_map(
                |(_, partition, receiver, swapped, cost)| {
                    let mut new_ranks = ranks.clone();
                    new_ranks[partition] = receiver;
                    if let Some(swapped) = swapped {
                        new_ranks[swapped] = slowest;
                    }
                    ((self.fits_memory)(receiver, &new_ranks)
                        && (self.fits_memory)(slowest, &new_ranks))
                    .then_some((new_ranks, receiver, cost))
                },
            );
            let Some((new_ranks, receiver, cost)) = chosen else { break };
            (times[slowest], times[receiver]) = (
                times[slowest] - cost / speeds[slowest],
                times[receiver] + cost / speeds[receiver],
            );
            for partition in
                partitions.clone().filter(|&partition| new_ranks[partition] != ranks[partition])
            {
                for other in partitions.clone().filter(|&other| other != partition) {
                    edge_counts[other][ranks[partition]] -= (self.count_edges)(partition, other);
                    edge_counts[other][new_ranks[partition]] +=
                        (self.count_edges)(partition, other);
                }
            }
            ranks = new_ranks;
        }
        (ranks, times.into_iter().fold(0.0, f64::max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Remaps a ring of 64 partitions on four ranks, of which the first is `slowdown` times as
    /// slow. Returns the ranks' true times afterwards, and the number of cut edges of the ring.
    fn remap_ring(
        cost: impl Fn(usize) -> f64,
        slowdown: f64,
        max_partitions: usize,
    ) -> (Vec<f64>, usize) {
        let measured = |ranks: &[usize]| PartitionTimes {
            seconds: (0..64)
                .map(|partition| {
                    cost(partition) * if ranks[partition] == 0 { slowdown } else { 1.0 }
                })
                .collect(),
            work: (0..64).map(&cost).collect(),
        };
        let balancer = Balancer {
            count_edges: &|a, b| if matches!(a.abs_diff(b), 1 | 63) { 1000.0 } else { 1.0 },
            fits_memory: &|rank, ranks| {
                ranks.iter().filter(|&&owner| owner == rank).count() <= max_partitions
            },
            rank_count: 4,
            min_partitions: 4,
        };
        let initial = Vec::from_iter((0..64).map(|partition| partition / 16));
        let (ranks, slowest) = balancer.improve_mapping(&initial, &measured(&initial));
        let times = measured(&ranks).sum_by_rank(&ranks, 4);
        assert!((times.iter().copied().fold(0.0, f64::max) - slowest).abs() < 1e-9);
        (
            times,
            (0..64).filter(|&partition| ranks[partition] != ranks[(partition + 1) % 64]).count(),
        )
    }

    #[test]
    fn remapping_balances_ranks_with_a_small_cut_within_memory_limits() {
        for (times, cut) in [
            remap_ring(|partition| 1.0 + partition as f64 / 32.0, 1.0, 64),
            remap_ring(|_| 1.0, 2.0, 64),
        ] {
            let mean = times.iter().sum::<f64>() / 4.0;
            assert!(times.iter().all(|time| (time / mean - 1.0).abs() < 0.06), "{times:?}");
            assert!(cut <= 12, "{cut}");
        }
        assert_eq!(remap_ring(|_| 1.0, 1.0, 64), (vec![16.0; 4], 4), "nothing moves");
        assert_eq!(remap_ring(|_| 1.0, 2.0, 17).0, [26.0, 17.0, 17.0, 17.0]);
    }
}
