"""Time PyG's loading, training and inference on one graph, and bpb_gnn's loading."""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import bpb_gnn
import torch
import workload
from run_pyg import Sage
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

MIN_DURATION_SECONDS = 1.5


def measure_ms_per_batch(
    loader: Iterable[Any], process_batch: Callable[[Any], object], min_batch_count: int
) -> float:
    """Return the milliseconds per batch, after an equal warm-up that drains prefetched batches."""
    batches = (batch for _ in itertools.count() for batch in loader)
    for _ in range(2):
        start = time.perf_counter()
        batch_count = 0
        while batch_count < min_batch_count or time.perf_counter() - start < MIN_DURATION_SECONDS:
            process_batch(next(batches))
            batch_count += 1
    return 1e3 * (time.perf_counter() - start) / batch_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("batch_size", type=int)
    args = parser.parse_args()
    options = {"batch_size": args.batch_size, "shuffle": True}
    bpb_loader = bpb_gnn.NeighborLoader(
        bpb_gnn.open(args.dataset), workload.FANOUTS, "train", **options
    )
    report = {"python": measure_ms_per_batch(bpb_loader, len, 24)}
    del bpb_loader

    x, y, edges, train = (
        workload.load_array(args.graph, name) for name in ("features", "labels", "edges", "train")
    )
    loader = NeighborLoader(
        Data(x, edges.long(), y=y), workload.FANOUTS, input_nodes=train, **options
    )
    model = Sage([x.shape[1], workload.HIDDEN_WIDTH, workload.HIDDEN_WIDTH, int(y.max()) + 1], 0.5)
    optimizer = torch.optim.Adam(model.parameters(), workload.LEARNING_RATE)

    def run_step(batch: Data) -> None:
        workload.run_optimizer_step(optimizer, model(batch.x, batch), batch.y[: batch.batch_size])

    report |= {
        "load": measure_ms_per_batch(loader, len, 2),
        "train": measure_ms_per_batch(loader, run_step, 2),
    }
    offsets, sources = workload.load_incoming_edges(args.graph)
    ones = torch.ones(len(sources))
    matrix = torch.sparse_csr_tensor(offsets, sources.long(), ones, (len(x), len(x)))
    start = time.perf_counter()
    with torch.no_grad():
        for layer in model.layers:
            x = layer(x, matrix).relu_()
    print(json.dumps(report | {"predict": 1e3 * (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
