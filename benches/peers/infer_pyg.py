"""Time PyG's layer-wise inference for every node, with a model that bpb-train saved."""

import argparse
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import workload
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import pyg_model  # noqa: E402

CHUNK_NODE_COUNT = 1 << 15


def infer_with_loader(model: torch.nn.Module, x: torch.Tensor, directory: Path) -> torch.Tensor:
    """Run PyG's `inference` method, which gathers the neighbors of each batch."""
    offsets, sources = workload.load_incoming_edges(directory)
    data = Data(edge_index=torch.zeros(2, 0, dtype=torch.long), x=x)
    loader = NeighborLoader(data, [-1], batch_size=4096, is_sorted=True)
    loader.node_sampler.colptr = offsets
    loader.node_sampler.row = sources.long()
    return model.inference(loader)


def infer_with_spmm(model: torch.nn.Module, x: torch.Tensor, directory: Path) -> torch.Tensor:
    """Run GraphSAGE as sparse matrix products over chunks of nodes, without gathering rows."""
    offsets, sources = workload.load_incoming_edges(directory)
    for conv in model.convs:
        output = torch.empty(len(x), conv.out_channels)
        for start in range(0, len(x), CHUNK_NODE_COUNT):
            chunk_offsets = offsets[start : start + CHUNK_NODE_COUNT + 1]
            columns = sources[chunk_offsets[0] : chunk_offsets[-1]]
            shape = (len(chunk_offsets) - 1, len(x))
            ones = torch.ones(len(columns))
            adjacency = torch.sparse_csr_tensor(
                (chunk_offsets - chunk_offsets[0]).int(), columns, ones, shape
            )
            output[start : start + CHUNK_NODE_COUNT] = conv(
                (x, x[start : start + CHUNK_NODE_COUNT]), adjacency
            )
        x = output if conv is model.convs[-1] else output.relu_()
    return x


def infer_full_batch(model: torch.nn.Module, x: torch.Tensor, directory: Path) -> torch.Tensor:
    return model(x, workload.load_array(directory, "edges").long())


def main() -> None:
    methods = {"loader": infer_with_loader, "product": infer_with_spmm, "whole": infer_full_batch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    parser.add_argument("model")
    parser.add_argument("logits", type=Path, help="BPB's logits, for comparison")
    parser.add_argument("--way", choices=methods, default="product")
    args = parser.parse_args()
    model = pyg_model.load_model(args.model)
    x = workload.load_array(args.graph, "features").float()
    if args.way != "whole":
        workload.load_incoming_edges(args.graph)
    start = time.perf_counter()
    with torch.no_grad():
        output = methods[args.way](model, x, args.graph)
    report = {
        "seconds": round(time.perf_counter() - start, 1),
        "largest_difference": float(np.abs(output.numpy() - np.load(args.logits)).max()),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
