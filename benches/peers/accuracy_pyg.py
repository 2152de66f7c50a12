"""Report PyG's mean test accuracy over seeds on an npy directory, at the best validation epoch."""

import argparse
import json
from pathlib import Path

import torch
import workload
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GCN, GraphSAGE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("graph", type=Path)
parser.add_argument("--model", choices=["sage", "gcn"], default="sage")
parser.add_argument(
    "--fanouts", default="10,10", help="if all are -1, every step uses the full graph"
)
parser.add_argument("--hidden", type=int, default=128)
parser.add_argument("--batch-size", type=int, default=512)
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--weight-decay", type=float, default=0.0)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--normalize", choices=["l1"])
parser.add_argument(
    "--dataset", help="BPB dataset of the same graph, to train with bpb_gnn's loader"
)
args = parser.parse_args()

fanouts = [int(fanout) for fanout in args.fanouts.split(",")]
x = workload.load_array(args.graph, "features").float()
y = workload.load_array(args.graph, "labels")
x = torch.nn.functional.normalize(x, p=1) if args.normalize else x
data = Data(x=x, y=y, edge_index=workload.load_array(args.graph, "edges").long())
train, valid, test = (workload.load_array(args.graph, name) for name in ["train", "valid", "test"])
graph = data
loader_class = NeighborLoader
if args.dataset:
    import bpb_gnn

    graph = bpb_gnn.open(args.dataset)
    loader_class = bpb_gnn.NeighborLoader


def train_and_evaluate(seed: int) -> float:
    torch.manual_seed(seed)
    model_class = GraphSAGE if args.model == "sage" else GCN
    model = model_class(x.shape[1], args.hidden, len(fanouts), int(y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), args.lr, weight_decay=args.weight_decay)
    loader = loader_class(
        graph, fanouts, input_nodes=train, batch_size=args.batch_size, shuffle=True
    )
    scores = []
    for _ in range(args.epochs):
        model.train()
        for batch in [data] if max(fanouts) < 0 else loader:
            seeds = train if batch is data else slice(batch.batch_size)
            workload.run_optimizer_step(
                optimizer, model(batch.x, batch.edge_index)[seeds], batch.y[seeds]
            )
        with torch.no_grad():
            is_correct = (model.eval()(x, data.edge_index).argmax(1) == y).float()
        scores.append((float(is_correct[valid].mean()), float(is_correct[test].mean())))
    return max(scores, key=lambda pair: pair[0])[1]


results = torch.tensor([train_and_evaluate(seed) for seed in range(args.runs)])
print(
    json.dumps(
        {"test_accuracy": round(float(results.mean()), 4), "std": round(float(results.std()), 4)}
    )
)
