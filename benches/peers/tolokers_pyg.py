"""Train PyG's GraphSAGE with norm and residuals on the first split of a heterophilous npz graph."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import scipy.stats
import torch
import workload
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import pyg_model  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("npz", type=Path)
parser.add_argument("--layers", type=int, default=3)
parser.add_argument("--hidden", type=int, default=128)
parser.add_argument("--dropout", type=float, default=0.2)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=200)
parser.add_argument("--runs", type=int, default=5)
args = parser.parse_args()

data = {name: torch.from_numpy(array) for name, array in np.load(args.npz).items()}
x = data["node_features"].float()
y = data["node_labels"].long()
adjacency = to_torch_csr_tensor(to_undirected(data["edges"].long().T))
train, valid, test = (data[f"{name}_masks"][0] for name in ["train", "val", "test"])


def compute_auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    positive_scores = scores[labels == 1]
    negative_scores = scores[labels == 0]
    return (
        float(scipy.stats.mannwhitneyu(positive_scores, negative_scores).statistic)
        / len(positive_scores)
        / len(negative_scores)
    )


def train_and_evaluate(seed: int) -> float:
    torch.manual_seed(seed)
    config = {"model": "sage", "inputs": x.shape[1], "outputs": 2, "norm": True, "residual": True}
    model = pyg_model.build_model(
        config | {"hidden": args.hidden, "layers": args.layers}, args.dropout
    )
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    aucs = []
    for _ in range(args.epochs):
        workload.run_optimizer_step(optimizer, model.train()(x, adjacency)[train], y[train])
        with torch.no_grad():
            scores = model.eval()(x, adjacency).diff()[:, 0]
        aucs.append([compute_auc(scores[split], y[split]) for split in (valid, test)])
    return max(aucs)[1]


results = torch.tensor([train_and_evaluate(seed) for seed in range(args.runs)])
print(json.dumps({"test_auc": float(results.mean()), "std": float(results.std())}))
