//! Defines the loads that the partitioner balances.

/// The numbers of incoming edges, nodes and training nodes that a graph node represents.
pub type Load = [f32; 3];
/// A sum of many loads.
pub type TotalLoad = [f64; 3];

/// The fraction by which a partition may exceed the mean, for each kind of load.
pub const TOLERANCE: TotalLoad = [0.03, 0.20, 0.10];
/// The relative penalty for excess load of each kind. Edges have priority in a conflict.
pub const PENALTY_WEIGHTS: TotalLoad = [8.0, 1.0, 1.0];

/// Returns `total` plus `load`.
pub fn add_load(total: TotalLoad, load: Load) -> TotalLoad {
    std::array::from_fn(|kind| total[kind] + f64::from(load[kind]))
}

/// Returns `total` minus `load`.
pub fn subtract_load(total: TotalLoad, load: Load) -> TotalLoad {
    std::array::from_fn(|kind| total[kind] - f64::from(load[kind]))
}

/// Returns the sum of `loads`.
pub fn sum_loads(loads: &[Load]) -> TotalLoad {
    loads.iter().copied().fold([0.0; 3], add_load)
}

/// Returns the maximum load of each part when `total` is divided into `part_count` parts.
pub fn compute_limits(total: TotalLoad, part_count: usize) -> TotalLoad {
    std::array::from_fn(|kind| (total[kind] / part_count as f64 * (1.0 + TOLERANCE[kind])).ceil())
}
