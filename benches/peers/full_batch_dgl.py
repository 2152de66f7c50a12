"""Time full-batch training of DGL's GCN in one process."""

from itertools import pairwise

import dgl
import torch
import workload
from dgl.nn import GraphConv

args = workload.create_parser(__doc__).parse_args()
x, y, train = (workload.load_array(args.graph, name) for name in ["features", "labels", "train"])
graph = dgl.graph(tuple(workload.load_array(args.graph, "edges")), num_nodes=len(y)).add_self_loop()
widths = [x.shape[1], workload.HIDDEN_WIDTH, workload.HIDDEN_WIDTH, int(y.max()) + 1]
layers = torch.nn.ModuleList(
    GraphConv(in_width, out_width) for in_width, out_width in pairwise(widths)
)
optimizer = torch.optim.Adam(layers.parameters(), workload.LEARNING_RATE)


def run_step(_: None) -> workload.StepResult:
    hidden = x
    for layer in layers[:-1]:
        hidden = torch.nn.functional.dropout(layer(graph, hidden).relu_(), args.dropout)
    return (
        len(train),
        len(x),
        workload.run_optimizer_step(optimizer, layers[-1](graph, hidden)[train], y[train]),
    )


workload.measure_steps(args, [None], run_step)
