"""Time complete epochs of PyG's NeighborLoader or of bpb_gnn's."""

import argparse
import json
import time
from pathlib import Path

import workload
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("epochs", type=int)
parser.add_argument(
    "source", type=Path, help="an npy directory for PyG, or a dataset or cluster file for bpb_gnn"
)
parser.add_argument("--fanouts", default="15,10,5")
parser.add_argument("--batch-size", type=int, default=1024)
args = parser.parse_args()

if (args.source / "edges.npy").exists():
    x = workload.load_array(args.source, "features").float()
    y = workload.load_array(args.source, "labels")
    graph = Data(x=x, y=y, edge_index=workload.load_array(args.source, "edges").long())
    loader_class = NeighborLoader
    seeds = workload.load_array(args.source, "train")
else:
    import bpb_gnn

    graph = bpb_gnn.open(args.source)
    loader_class = bpb_gnn.NeighborLoader
    seeds = "train"
fanouts = [int(fanout) for fanout in args.fanouts.split(",")]
loader = loader_class(graph, fanouts, input_nodes=seeds, batch_size=args.batch_size, shuffle=True)

# Time complete epochs after a warm-up epoch, so that every prefetched batch is counted.
rows_per_batch = sum(len(batch.x) for batch in loader) / len(loader)
start = time.perf_counter()
batch_count = sum(1 for _ in range(args.epochs) for _ in loader)
milliseconds = 1e3 * (time.perf_counter() - start) / batch_count
print(json.dumps({"ms_per_batch": milliseconds, "rows_per_batch": rows_per_batch}))
