//! The models by their definitions, computed densely in `f64` from the input's edge list.

use std::collections::HashMap;

use bpb_tests::ReferenceGraph;
use bpb_trainer::model::{Architecture, Model, ModelConfig};
use tch::{Device, Kind, Tensor};

/// The number of features of the test graphs.
pub const WIDTH: i64 = 21;

/// Asserts that the largest error is at most `tolerance` times the largest `expected` value.
#[track_caller]
pub fn assert_within(tolerance: f64, actual: &Tensor, expected: &Tensor, context: &str) {
    assert_eq!(actual.size(), expected.size(), "{context}");
    let get_max_abs = |tensor: Tensor| tensor.abs().max().double_value(&[]);
    let error = get_max_abs(actual.to_device(Device::Cpu) - expected.to_device(Device::Cpu));
    let size = get_max_abs(expected.shallow_clone());
    assert!(size > 0.0 && error <= tolerance * size, "{context}: error {error} at scale {size}");
}

/// Returns each architecture with narrowing and widening layers, a norm and residual connections.
pub fn list_model_configs() -> impl Iterator<Item = ModelConfig> {
    [Architecture::Sage, Architecture::Gcn, Architecture::Gat].into_iter().flat_map(|model| {
        let shapes = [
            (1, 6, false, false),
            (2, 6, true, false),
            (3, 57, false, false),
            (3, 21, false, true),
            (3, 36, true, true),
        ];
        shapes.map(|(layer_count, hidden_width, has_norm, has_residual)| ModelConfig {
            architecture: model,
            layer_count,
            input_width: WIDTH,
            hidden_width,
            output_width: 5,
            head_count: 3,
            has_norm,
            has_residual,
        })
    })
}

/// Returns the `[destination, source]` matrix of the number of `edges` between each two nodes.
pub fn count_edges(node_count: usize, edges: impl IntoIterator<Item = [usize; 2]>) -> Tensor {
    let mut counts = vec![0.0f64; node_count * node_count];
    for [source, destination] in edges {
        counts[destination * node_count + source] += 1.0;
    }
    Tensor::from_slice(&counts).view([node_count as i64; 2])
}

/// Returns the edge counts of all of `graph`.
pub fn count_all_edges(graph: &ReferenceGraph) -> Tensor {
    count_edges(graph.node_count, graph.edges.iter().map(|edge| edge.map(|end| end as usize)))
}

/// Returns every node's outputs, and the `f64` parameters that they were computed from.
pub fn compute_dense_outputs(
    model: &Model,
    counts: &Tensor,
    graph: &ReferenceGraph,
) -> (Tensor, Vec<Tensor>) {
    let to_f64 = |tensor: &Tensor| {
        tensor.detach().to_device(Device::Cpu).to_kind(Kind::Double).requires_grad_(true)
    };
    let named = Vec::from_iter(
        model.parameters.named().iter().map(|(name, tensor)| (name.clone(), to_f64(tensor))),
    );
    let by_name =
        HashMap::<_, _>::from_iter(named.iter().map(|(name, tensor)| (name.clone(), tensor)));
    let degrees = |matrix: &Tensor| matrix.sum_dim_intlist(1, true, None);
    let identity = Tensor::eye(counts.size()[0], (Kind::Double, Device::Cpu));
    let looped = counts * (1.0 - &identity) + &identity;
    let norms = degrees(&looped).rsqrt();
    let config = model.config;
    let mut rows = Tensor::from_slice(&graph.features).view([-1, WIDTH]).to_kind(Kind::Double);
    for layer in 0..config.layer_count {
        let get_parameter = |name| by_name[&format!("convs.{layer}.{name}")];
        let is_last = layer + 1 == config.layer_count;
        let mut output = match config.architecture {
            Architecture::Sage => {
                let means = (counts / degrees(counts).clamp_min(1.0)).mm(&rows);
                means.mm(&get_parameter("lin_l.weight").tr())
                    + get_parameter("lin_l.bias")
                    + rows.mm(&get_parameter("lin_r.weight").tr())
            }
            Architecture::Gcn => {
                (&norms * &looped * norms.tr()).mm(&rows.mm(&get_parameter("lin.weight").tr()))
                    + get_parameter("bias")
            }
            Architecture::Gat => {
                let projected = rows
                    .mm(&get_parameter("lin.weight").tr())
                    .unflatten(1, [config.head_count, -1]);
                let score =
                    |name| (&projected * get_parameter(name)).sum_dim_intlist(2, false, None).tr();
                let logits = score("att_dst").unsqueeze(2) + score("att_src").unsqueeze(1);
                let attention = (logits.maximum(&(&logits * 0.2)) + looped.log()).softmax(2, None);
                let sums = attention.bmm(&projected.transpose(0, 1)).transpose(0, 1);
                (if is_last { sums.mean_dim(1, false, None) } else { sums.flatten(1, 2) })
                    + get_parameter("bias")
            }
        };
        if config.has_norm && !is_last {
            let centered = &output - output.mean_dim(1, true, None);
            let normalized = &centered / (centered.square().mean_dim(1, true, None) + 1e-5).sqrt();
            output = normalized * by_name[&format!("norms.{layer}.weight")]
                + by_name[&format!("norms.{layer}.bias")];
        }
        rows = match output.size() == rows.size() && config.has_residual {
            _ if is_last => output,
            true => output.relu() + rows,
            false => output.relu(),
        };
    }
    (rows, named.into_iter().map(|(_, tensor)| tensor).collect())
}
