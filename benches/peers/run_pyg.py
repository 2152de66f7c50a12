"""Time PyG's NeighborLoader with pyg-lib. Layers are trimmed, and aggregate with SpMM."""

import mmap
from itertools import pairwise

import numpy as np
import torch
import workload
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GATConv, SAGEConv

HEAD_COUNT = 4


class Sage(torch.nn.Module):
    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            SAGEConv(in_width, out_width) for in_width, out_width in pairwise(widths)
        )
        self.dropout = dropout

    def forward(self, x: torch.Tensor, batch: Data) -> torch.Tensor:
        src, dst = batch.edge_index
        for hop_count, layer in zip(range(len(self.layers), 0, -1), self.layers, strict=True):
            target_count = sum(batch.num_sampled_nodes[:hop_count])
            edge_count = sum(batch.num_sampled_edges[:hop_count])
            offsets = torch._convert_indices_from_coo_to_csr(dst[:edge_count], target_count)
            ones = torch.ones(edge_count, device=x.device)
            adjacency = torch.sparse_csr_tensor(
                offsets, src[:edge_count], ones, (target_count, len(x))
            )
            x = layer((x, x[:target_count]), adjacency)
            if hop_count > 1:
                x = torch.nn.functional.dropout(x.relu_(), self.dropout)
        return x


class Gat(torch.nn.Module):
    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        hidden = [
            GATConv(in_width, out_width // HEAD_COUNT, HEAD_COUNT, dropout=dropout)
            for in_width, out_width in pairwise(widths[:-1])
        ]
        last = GATConv(*widths[-2:], HEAD_COUNT, concat=False, dropout=dropout)
        self.layers = torch.nn.ModuleList([*hidden, last])
        self.dropout = dropout

    def forward(self, x: torch.Tensor, batch: Data) -> torch.Tensor:
        for hop_count, layer in zip(range(len(self.layers), 0, -1), self.layers, strict=True):
            target_count = sum(batch.num_sampled_nodes[:hop_count])
            x = layer(
                (x, x[:target_count]),
                batch.edge_index[:, : sum(batch.num_sampled_edges[:hop_count])],
            )
            if hop_count > 1:
                x = torch.nn.functional.dropout(x.relu_(), self.dropout)
        return x


def main() -> None:
    parser = workload.create_parser(__doc__)
    parser.add_argument("--features", choices=["memory", "mmap"], default="memory")
    parser.add_argument("--model", choices=["sage", "gat"], default="sage")
    args = parser.parse_args()
    offsets, sources = workload.load_incoming_edges(args.graph)
    labels = workload.load_array(args.graph, "labels")
    rows = np.load(args.graph / "features.npy", mmap_mode="r+" if args.features == "mmap" else None)
    if args.features == "mmap":
        rows._mmap.madvise(mmap.MADV_RANDOM)
    features = torch.from_numpy(rows)
    # Set the sampler's arrays directly, so that it holds no second copy of the edges.
    data = Data(edge_index=torch.zeros(2, 0, dtype=torch.long), x=features, y=labels)
    loader = NeighborLoader(
        data,
        workload.FANOUTS,
        input_nodes=workload.load_array(args.graph, "train"),
        batch_size=args.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=args.workers,
        is_sorted=True,
        persistent_workers=args.workers > 0,
        pin_memory=args.device != "cpu",
    )
    loader.node_sampler.colptr = offsets
    loader.node_sampler.row = sources.long()
    del sources
    widths = [
        features.shape[1],
        workload.HIDDEN_WIDTH,
        workload.HIDDEN_WIDTH,
        int(labels.max()) + 1,
    ]
    model = (Sage if args.model == "sage" else Gat)(widths, args.dropout).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), workload.LEARNING_RATE)

    def run_step(batch: Data) -> workload.StepResult:
        batch = batch.to(args.device, non_blocking=True)
        loss = None
        if args.mode == "train":
            loss = workload.run_optimizer_step(
                optimizer, model(batch.x, batch), batch.y[: batch.batch_size]
            )
        return batch.batch_size, len(batch.x), loss

    workload.measure_steps(args, loader, run_step)


if __name__ == "__main__":
    main()
