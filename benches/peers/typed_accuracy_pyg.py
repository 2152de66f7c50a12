"""Train PyG's relational GraphSAGE to classify ACM papers, or GraphSAGE to predict Cora links."""

import argparse
import json
from pathlib import Path
from typing import Any

import bpb_gnn
import numpy as np
import scipy.sparse
import scipy.stats
import torch
import workload
from torch.nn.functional import softplus
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import to_undirected

FANOUTS = [10, 10]
HIDDEN_WIDTH = 64
DROPOUT = 0.5
LEARNING_RATE = 0.003


def compute_degree_features(batch: HeteroData) -> torch.Tensor:
    """Return the degree features of the subject nodes, as docs/training.md defines them."""
    degrees = (
        batch["paper", "about", "subject"]
        .edge_index[1]
        .bincount(minlength=batch["subject"].num_nodes)
    )
    log_degrees = (1.0 + degrees[:, None]).log2()
    return torch.cat(
        [log_degrees / 8, (1 - (log_degrees.clamp(max=14) - torch.arange(15)).abs()).relu()], 1
    )


def train_acm(directory: Path, _: Path, epochs: int) -> float:
    data = HeteroData()
    for name in "paper", "author":
        data[name].x = torch.from_numpy(
            scipy.sparse.load_npz(directory / f"{name[0]}_feat.npz").toarray()
        ).float()
    data["paper"].y = workload.load_array(directory, "labels").long()
    data["subject"].num_nodes = 60
    for name, node_type in ("by", "author"), ("about", "subject"):
        data["paper", name, node_type].edge_index = torch.from_numpy(
            np.loadtxt(directory / f"p{node_type[0]}.txt", dtype=int).T.copy()
        )
    data = ToUndirected()(data)
    train, *held_out = (
        NeighborLoader(
            data,
            FANOUTS,
            ("paper", workload.load_array(directory, f"{name}_60")),
            batch_size=64,
            shuffle=name == "train",
        )
        for name in ("train", "val", "test")
    )
    model = to_hetero(GraphSAGE(-1, HIDDEN_WIDTH, 2, 3, dropout=DROPOUT), data.metadata())

    def compute_outputs(batch: HeteroData) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(
            batch.x_dict | {"subject": compute_degree_features(batch)}, batch.edge_index_dict
        )["paper"]
        return logits[: batch["paper"].batch_size], batch["paper"].y[: batch["paper"].batch_size]

    def compute_accuracy(loader: NeighborLoader) -> float:
        return float(
            torch.cat([logits.argmax(1) == y for logits, y in map(compute_outputs, loader)])
            .float()
            .mean()
        )

    compute_outputs(next(iter(train)))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    results = []
    for _epoch in range(epochs):
        model.train()
        for batch in train:
            workload.run_optimizer_step(optimizer, *compute_outputs(batch))
        model.eval()
        with torch.no_grad():
            results.append([compute_accuracy(loader) for loader in held_out])
    return max(results, key=lambda result: result[0])[1]


def train_cora(directory: Path, dataset: Path, epochs: int) -> float:
    """Return the test AUC. The splits come from `dataset`, so BPB and PyG use the same links."""

    graph = bpb_gnn.open(dataset, edge_split=[0.85, 0.05, 0.1])

    def load_links(split: str) -> Any:
        (batch,) = bpb_gnn.LinkNeighborLoader(graph, [0], split, batch_size=10**5)
        return batch.n_id[batch.edge_label_index]

    x = workload.load_array(directory, "features").float()
    splits = [load_links(name) for name in ("train", "valid", "test")]
    train, *held_out = (
        LinkNeighborLoader(
            Data(x, to_undirected(torch.cat(splits[: max(index, 1)], 1))),
            FANOUTS,
            split_links,
            neg_sampling="triplet",
            batch_size=1024,
            shuffle=True,
        )
        for index, split_links in enumerate(splits)
    )
    model = GraphSAGE(x.size(1), HIDDEN_WIDTH, 2, dropout=DROPOUT)

    def compute_scores(batch: Data) -> torch.Tensor:
        edges = batch.edge_index
        links = torch.stack([batch.src_index, batch.dst_pos_index])
        if args.hide:
            pair_encoding = torch.tensor([[len(batch.x)], [1]])
            edges = edges[
                :,
                ~torch.isin(
                    (edges * pair_encoding).sum(0), (to_undirected(links) * pair_encoding).sum(0)
                ),
            ]
        embeddings = model(batch.x, edges)
        return torch.stack(
            [
                (embeddings[batch.src_index] * embeddings[destinations]).sum(1)
                for destinations in (batch.dst_pos_index, batch.dst_neg_index)
            ]
        )

    def compute_auc(loader: LinkNeighborLoader) -> float:
        positive_scores, negative_scores = torch.cat(list(map(compute_scores, loader)), 1)
        return (
            float(scipy.stats.mannwhitneyu(positive_scores, negative_scores).statistic)
            / len(positive_scores) ** 2
        )

    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    results = []
    for _epoch in range(epochs):
        model.train()
        for positive_scores, negative_scores in map(compute_scores, train):
            optimizer.zero_grad()
            ((softplus(-positive_scores) + softplus(negative_scores)).mean() / 2).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            results.append([compute_auc(loader) for loader in held_out])
    return max(results, key=lambda result: result[0])[1]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="the acm or cora directory")
parser.add_argument("dataset", type=Path)
parser.add_argument("--epochs", type=int, required=True)
parser.add_argument("--runs", type=int, default=10)
parser.add_argument(
    "--hide", action="store_true", help="exclude a batch's target links from its edges"
)
args = parser.parse_args()
results = []
for seed in range(args.runs):
    torch.manual_seed(seed)
    results.append(
        {"acm": train_acm, "cora": train_cora}[args.directory.name](
            args.directory, args.dataset, args.epochs
        )
    )
print(json.dumps({"results": results}))
