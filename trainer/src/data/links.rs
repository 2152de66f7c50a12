//! Link prediction: a pair's score is the dot product of its endpoints' embeddings.

use std::sync::Arc;

use anyhow::Result;
use bpb_client::Supervision;
use bpb_wire::{EdgeType, NodeTypeId};
use tch::{Kind, Tensor};

use crate::torch::upload_indices;

/// The embeddings of a batch's pairs: first its links, then its negative samples.
pub struct PairEmbeddings {
    /// The `[pairs, width]` embeddings of the sources.
    pub sources: Tensor,
    /// The `[pairs, width]` embeddings of the destinations.
    pub destinations: Tensor,
    examples: Arc<Supervision>,
}

impl PairEmbeddings {
    /// Selects the endpoints of `examples`, which are of `edge_type`, from `seed_rows`: the seeds'
    /// embeddings for each node type.
    pub fn new(
        seed_rows: &[Option<Tensor>],
        edge_type: &EdgeType,
        examples: Arc<Supervision>,
    ) -> Result<Self> {
        let select = |endpoint: usize, node_type: NodeTypeId| {
            let rows = seed_rows[node_type].as_ref().expect("the endpoints are seeds");
            let seed_indices = Vec::from_iter(examples.pairs.iter().map(|pair| pair[endpoint]));
            anyhow::Ok(rows.f_index_select(0, &upload_indices(&seed_indices, rows.device())?)?)
        };
        Ok(Self {
            sources: select(0, edge_type.source)?,
            destinations: select(1, edge_type.destination)?,
            examples,
        })
    }

    /// Returns the number of pairs that are links.
    pub fn link_count(&self) -> usize {
        self.examples.input_indices.len()
    }

    /// Returns the logit of each pair.
    pub fn compute_logits(&self) -> Result<Tensor> {
        Ok(self.sources.f_mul(&self.destinations)?.f_sum_dim_intlist(1, false, Kind::Float)?)
    }

    /// Returns the loss of each link: the mean of its own binary cross-entropy and that of its
    /// negative samples, of which it has `negative_ratio` on average.
    pub fn compute_losses(&self, negative_ratio: f64) -> Result<Tensor> {
        let logits = self.compute_logits()?;
        let link_count = self.link_count();
        let negative_count = self.examples.pairs.len() - link_count;
        let parts = logits.f_split_with_sizes([link_count as i64, negative_count as i64], 0)?;
        let link_indices =
            upload_indices(&self.examples.pair_example_indices[link_count..], logits.device())?;
        let negative_losses = parts[1].f_softplus()?.f_div_scalar(negative_ratio)?;
        let losses =
            parts[0].f_neg()?.f_softplus()?.f_index_add(0, &link_indices, &negative_losses)?;
        Ok(losses.f_div_scalar(2.0)?)
    }
}
