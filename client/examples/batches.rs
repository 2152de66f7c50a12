//! Loads one epoch of batches: `cargo run --release --example batches -- SOURCE`.

use bpb_client::{Graph, Loader, Plan, Prefetch, StoreChoice};
use bpb_wire::{BatchSpec, Extent, Fanout, Role, Split};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = std::env::args_os()
        .nth(1)
        .ok_or("missing argument SOURCE: a dataset directory or a cluster.toml")?;
    let graph = Graph::open(source.as_ref(), StoreChoice::Auto)?;
    let (features, _) = graph.column(Role::Features)?;
    let fanouts = vec![Fanout::AtMost(15), Fanout::AtMost(10)];
    let spec = BatchSpec::new(fanouts, vec![(features, Extent::AllNodes)]);
    let plan = Plan::new(graph.split(Split::Train)?, 1024, 0)?.balanced(&graph, &spec);
    for batch in Loader::new(&graph, spec, plan.epoch(0), Prefetch::with_threads(4))? {
        let batch = batch?;
        let rows: &[f32] = batch.column(0);
        println!(
            "{} seeds, {} nodes, {} values",
            batch.seeds().len(),
            batch.nodes().len(),
            rows.len()
        );
    }
    Ok(())
}
