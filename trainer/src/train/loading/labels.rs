//! The labels of a rank's seeds, kept on the host so that no step has to fetch them.

use anyhow::Result;
use bpb_client::Graph;
use bpb_wire::{NodeId, Role};

use crate::data::Labels;

/// The stored label rows of a rank's seeds.
pub struct SeedLabels {
    /// Ascending.
    seeds: Vec<NodeId>,
    stored: Vec<u8>,
    row_bytes: usize,
}

impl SeedLabels {
    /// `seeds` ascend.
    pub fn fetch(graph: &Graph, seeds: &[NodeId]) -> Result<Self> {
        let (id, column) = graph.column(Role::Label)?;
        Ok(Self {
            seeds: seeds.into(),
            stored: graph.read_rows(id, seeds)?,
            row_bytes: column.row_bytes(),
        })
    }

    /// Returns the labels of `seeds`, as [`Labels::decode`] gives them.
    pub fn decode(&self, labels: &Labels, seeds: &[NodeId]) -> Vec<f32> {
        let mut stored = Vec::with_capacity(seeds.len() * self.row_bytes);
        for seed in seeds {
            let index = self.seeds.binary_search(seed).expect("a step's seeds are the plan's");
            stored.extend_from_slice(&self.stored[index * self.row_bytes..][..self.row_bytes]);
        }
        labels.decode(&stored)
    }
}
