"""Train on several ranks: torchrun --nproc-per-node 2 examples/train_ddp.py SOURCE"""

import os
import sys

import bpb_gnn
import torch
import torch.distributed as dist
from torch_geometric.nn import GraphSAGE

dist.init_process_group()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
graph = bpb_gnn.open(sys.argv[1])
# Each rank gets a shard of the training nodes, and all ranks run the same number of steps.
train_loader = bpb_gnn.NeighborLoader(
    graph, [10, 5], "train", batch_size=64, shuffle=True, batching="balanced", device=device
)
# Other seeds are sharded only with shard=True. The ranks' counts are summed below.
test_loader = bpb_gnn.NeighborLoader(
    graph, [20, 20], "test", batch_size=1024, shard=True, device=device
)
model = GraphSAGE(graph.num_features, 64, 2, graph.num_classes).to(device)
ddp_model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)

for _ in range(5):
    for batch in train_loader:
        logits = ddp_model(batch.x, batch.edge_index)
        labels = batch.y[: batch.batch_size]
        losses = torch.nn.functional.cross_entropy(logits[: len(labels)], labels, reduction="none")
        optimizer.zero_grad()
        losses.dot(batch.loss_weight).backward()
        optimizer.step()

with torch.no_grad():
    is_correct = torch.cat(
        [
            (model(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size]
            for batch in test_loader
        ]
    )
counts = torch.tensor([int(is_correct.sum()), len(is_correct)], device=device)
dist.all_reduce(counts)
if dist.get_rank() == 0:
    print(f"{counts[1]} nodes, test accuracy {counts[0] / counts[1]:.3f}")
# Gloo's threads run until the DDP wrapper is deleted, and can abort the process at interpreter
# exit.
del ddp_model
dist.destroy_process_group()
