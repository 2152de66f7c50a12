//! A dataset's label column.

use anyhow::{Result, bail};
use bpb_client::Graph;
use bpb_wire::{ColumnId, Dtype, NodeId, Role, Split};
use bytemuck::pod_collect_to_vec;

use crate::model::Target;

/// The number of label values that are read at a time.
const CHUNK_VALUES: usize = 1 << 19;

/// The label column of one node type.
pub struct Labels {
    /// The column's id.
    pub column_id: ColumnId,
    dtype: Dtype,
    /// The number of values in a node's label.
    pub width: usize,
}

/// Welford's running mean and variance.
#[derive(Clone, Default)]
struct Moments {
    count: f64,
    mean: f64,
    squared_deviations: f64,
}

impl Moments {
    fn add(&mut self, value: f64) {
        let delta = value - self.mean;
        self.count += 1.0;
        self.mean += delta / self.count;
        self.squared_deviations += delta * (value - self.mean);
    }

    /// Returns the standard deviation, or 1 for constant values.
    fn get_deviation(&self) -> f32 {
        if self.squared_deviations > 0.0 {
            (self.squared_deviations / self.count).sqrt() as f32
        } else {
            1.0
        }
    }
}

impl Labels {
    /// Returns the labels of the node type that `graph` has selected.
    pub fn new(graph: &Graph) -> Result<Self> {
        let (column_id, column) = graph.column(Role::Label)?;
        match (column.dtype, &column.classes) {
            (Dtype::I32 | Dtype::I8, Some(_)) | (Dtype::F32, None) => {
                Ok(Self { column_id, dtype: column.dtype, width: column.width })
            }
            _ => bail!(
                "the label column has dtype {}, expected classes or f32 values",
                column.dtype.name()
            ),
        }
    }

    /// Converts `stored` labels of any dtype to `f32`, with NaN for an unknown label.
    pub fn decode(&self, stored: &[u8]) -> Vec<f32> {
        let decode_class = |class: i32| if class < 0 { f32::NAN } else { class as f32 };
        match self.dtype {
            Dtype::I32 => pod_collect_to_vec(stored).into_iter().map(decode_class).collect(),
            Dtype::I8 => stored.iter().map(|&value| decode_class((value as i8).into())).collect(),
            _ => pod_collect_to_vec(stored),
        }
    }

    /// Reads and decodes the labels of `nodes`.
    pub fn read_rows(&self, graph: &Graph, nodes: &[NodeId]) -> Result<Vec<f32>> {
        Ok(self.decode(&graph.read_rows::<u8>(self.column_id, nodes)?))
    }

    fn visit_rows(
        &self,
        graph: &Graph,
        nodes: &[NodeId],
        mut visit: impl FnMut(NodeId, &[f32]),
    ) -> Result<()> {
        for nodes in nodes.chunks(CHUNK_VALUES.div_ceil(self.width)) {
            for (&node, label) in nodes.iter().zip(self.read_rows(graph, nodes)?.chunks(self.width))
            {
                visit(node, label);
            }
        }
        Ok(())
    }

    /// Returns the sorted nodes of `split` that have a label. No other enters a loss or a metric.
    pub fn list_labeled_nodes(&self, graph: &Graph, split: Split) -> Result<Vec<NodeId>> {
        let mut nodes = Vec::new();
        self.visit_rows(graph, &graph.split(split)?, |node, label| {
            if label.iter().any(|value| !value.is_nan()) {
                nodes.push(node);
            }
        })?;
        Ok(nodes)
    }

    /// Returns what these labels make a model predict. Regression labels are standardized by
    /// those of `training_nodes`.
    pub fn infer_target(&self, graph: &Graph, training_nodes: &[NodeId]) -> Result<Target> {
        if let Some(classes) = &graph.get_column(self.column_id)?.classes {
            let count = classes.count as usize;
            let names = classes.names.clone();
            return Ok(match self.dtype {
                Dtype::I32 => Target::Class { count, names },
                _ => Target::Classes { count, names },
            });
        }
        let mut columns = vec![Moments::default(); self.width];
        self.visit_rows(graph, training_nodes, |_, label| {
            for (moments, &value) in
                columns.iter_mut().zip(label).filter(|(_, value)| !value.is_nan())
            {
                moments.add(value.into());
            }
        })?;
        Ok(Target::Values {
            mean: columns.iter().map(|moments| moments.mean as f32).collect(),
            deviation: columns.iter().map(Moments::get_deviation).collect(),
        })
    }
}
