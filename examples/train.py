"""Train PyG's GraphSAGE in one process: python examples/train.py SOURCE"""

import sys

import bpb_gnn
import torch
from torch_geometric.nn import GraphSAGE

graph = bpb_gnn.open(sys.argv[1])
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
train_loader = bpb_gnn.NeighborLoader(
    graph, [10, 5], "train", batch_size=128, shuffle=True, device=device
)
test_loader = bpb_gnn.NeighborLoader(graph, [20, 20], "test", batch_size=1024, device=device)
model = GraphSAGE(graph.num_features, 64, 2, graph.num_classes).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)

for _ in range(5):
    for batch in train_loader:
        logits = model(batch.x, batch.edge_index)[: batch.batch_size]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, batch.y[: batch.batch_size]).backward()
        optimizer.step()

with torch.no_grad():
    is_correct = [
        (model(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size]
        for batch in test_loader
    ]
print(f"test accuracy {torch.cat(is_correct).float().mean():.3f}")
