//! Fetching the rows that are in neither tier.
//!
//! They are requested as a separate step with no hops, so they take the same path through a
//! store, its prefetch windows and its failover as any batch.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bpb_client::{Batch, Loader, LoaderHooks, Prefetch, PreparedData, Result, SamplerInput};
use bpb_engine::PinFn;
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{BatchSpec, Extent, NodeId};
use crossbeam_channel::Receiver;

use super::LoaderConfig;
use super::host_batch::HostBatch;
use crate::GraphCache;

/// Each step of a window keeps its subgraph waiting in memory.
const MAX_WINDOW_STEPS: usize = 8;

/// Lists the nodes of `batch` whose rows only the store has, for [`StoreRowLoader`].
pub(super) fn find_store_nodes(cache: &GraphCache, batch: &Batch) -> PreparedData {
    let is_missing = |&node: &NodeId| cache.rows.index.is_only_in_store(node);
    Box::new(Vec::from_iter(batch.nodes().iter().copied().filter(is_missing)))
}

/// Completes subgraphs with the rows that only the store has.
pub(super) struct StoreRowLoader {
    row_loader: Loader,
    /// Each subgraph, with the number of row batches that complete it.
    subgraphs: Receiver<(Batch, usize)>,
    incomplete: Option<(HostBatch, usize)>,
}

impl StoreRowLoader {
    /// Each of `subgraphs` was prepared by [`find_store_nodes`].
    pub fn new(
        config: &LoaderConfig,
        subgraphs: impl Iterator<Item = Result<Batch>> + Send + 'static,
        prefetch: Prefetch,
        pin: Option<Arc<PinFn>>,
    ) -> Result<Self> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let steps = (0..).zip(subgraphs).flat_map(move |(key, subgraph)| {
            let mut subgraph = match subgraph {
                Ok(subgraph) => subgraph,
                Err(error) => return vec![Err(error)],
            };
            let nodes: Vec<NodeId> =
                subgraph.take_prepared().expect("find_store_nodes prepared the subgraph");
            // A subgraph without such rows still needs a step, to keep its position in the order.
            let requests =
                nodes.chunks(MAX_REQUEST_NODES).chain(nodes.is_empty().then_some(&[][..]));
            let steps =
                Vec::from_iter(requests.map(|nodes| Ok(SamplerInput::new(nodes.into(), key))));
            let _ = sender.send((subgraph, steps.len()));
            steps
        });
        let columns = config.cache.columns().iter().map(|entry| (entry.id, Extent::AllNodes));
        let spec = BatchSpec::new(Vec::new(), columns.collect());
        let hooks =
            LoaderHooks { pin, max_window_steps: Some(MAX_WINDOW_STEPS), ..LoaderHooks::default() };
        let row_loader = Loader::with_hooks(&config.graph, spec, steps, prefetch, hooks)?;
        Ok(Self { row_loader, subgraphs: receiver, incomplete: None })
    }

    /// Returns the next complete batch, or [`Poll::Pending`] if no rows arrive within `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Poll<Option<Result<HostBatch>>> {
        loop {
            let Some(rows) = ready!(self.row_loader.poll(timeout)?) else {
                return Poll::Ready(None);
            };
            let (mut batch, expected_count) = self.incomplete.take().unwrap_or_else(|| {
                let (subgraph, count) =
                    self.subgraphs.try_recv().expect("a subgraph is sent before its steps");
                (HostBatch { subgraph: subgraph.into(), store_rows: Vec::new() }, count)
            });
            batch.store_rows.push(rows);
            if batch.store_rows.len() == expected_count {
                return Poll::Ready(Some(Ok(batch)));
            }
            self.incomplete = Some((batch, expected_count));
        }
    }
}
