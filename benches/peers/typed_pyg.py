"""Generate a heterogeneous graph of a million nodes, and time PyG's or bpb_gnn's loaders on it."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_geometric.loader
from torch_geometric.data import HeteroData

BUYS = ("user", "buys", "item")
BOUGHT = ("item", "rev_buys", "user")
NODE_COUNTS = {"user": 600_000, "item": 380_000, "tag": 20_000}
EDGE_COUNTS = {
    BUYS: 10_000_000,
    ("user", "follows", "user"): 4_000_000,
    ("item", "has", "tag"): 1_000_000,
}
FANOUTS = [10, 10]
BATCH_SIZE = 1024
WIDTH = 64


def generate_graph() -> HeteroData:
    """Return a graph with skewed in- and out-degrees, and reverses of edges between two types."""
    rng = np.random.default_rng(0)
    data = HeteroData()
    for name, count in NODE_COUNTS.items():
        data[name].x = torch.from_numpy(rng.standard_normal((count, WIDTH), dtype=np.float32))
    data["user"].y = torch.from_numpy(rng.integers(10, size=NODE_COUNTS["user"]))
    for (source, name, destination), count in EDGE_COUNTS.items():
        endpoints = [
            rng.permutation(NODE_COUNTS[node_type])[
                (rng.random(count) ** skew * NODE_COUNTS[node_type]).astype(int)
            ]
            for node_type, skew in ((source, 1.5), (destination, 2.5))
        ]
        edges = torch.from_numpy(np.stack(endpoints))
        times = torch.from_numpy(rng.integers(10**9, size=count))
        data[source, name, destination].update({"edge_index": edges, "edge_time": times})
        if source != destination:
            data[destination, f"rev_{name}", source].update(
                {"edge_index": edges.flip(0), "edge_time": times}
            )
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["ingest", "typed", "link", "temporal"])
    parser.add_argument(
        "--dataset", type=Path, help="dataset for bpb_gnn; if omitted, PyG's loader is timed"
    )
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--batches", type=int, default=40)
    args = parser.parse_args()
    data = graph = generate_graph()
    loaders: Any = torch_geometric.loader
    if args.dataset:
        import bpb_gnn

        if args.job == "ingest":
            bpb_gnn.ingest(data, args.dataset)
            return
        graph = bpb_gnn.open(args.dataset)
        loaders = bpb_gnn

    seed_count = args.batches * BATCH_SIZE
    options = {"batch_size": BATCH_SIZE, "shuffle": True}
    if args.workers:
        options |= {"num_workers": args.workers, "persistent_workers": True}
    if args.job == "typed":
        loader = loaders.NeighborLoader(
            graph, FANOUTS, ("user", torch.arange(seed_count)), **options
        )
    else:
        links = BUYS, data[BUYS].edge_index[:, :seed_count]
        times = {"time_attr": "edge_time", "edge_label_time": data[BUYS].edge_time[:seed_count]}
        options |= times if args.job == "temporal" else {}
        loader = loaders.LinkNeighborLoader(graph, FANOUTS, links, neg_sampling="binary", **options)

    # Time complete epochs after two warm-up epochs, so that every prefetched batch is counted.
    rows_per_batch = sum(batch.num_nodes for _ in range(2) for batch in loader) / 2 / len(loader)
    start = time.perf_counter()
    batch_count = 0
    while time.perf_counter() < start + 4:
        batch_count += sum(1 for _ in loader)
    print(
        json.dumps(
            {
                "ms_per_batch": 1e3 * (time.perf_counter() - start) / batch_count,
                "rows_per_batch": rows_per_batch,
            }
        )
    )


if __name__ == "__main__":
    main()
