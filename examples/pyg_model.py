"""Load a model saved by bpb-train into PyG: `model = load_model("run/model.safetensors")`.

Without --residual, the model is PyG's GraphSAGE, GCN or GAT. `model(x, edge_index)` returns the
same logits as `bpb-train predict --logits`.
"""

import json
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch_geometric.nn import GAT, GCN, GraphSAGE


class Residual(torch.nn.Module):
    """Adds each hidden layer's input to its output, if their widths are equal."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.convs = model.convs
        self.norms = model.norms
        self.dropout = model.dropout

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        for conv, norm in zip(self.convs[:-1], self.norms, strict=False):
            output = self.dropout(norm(conv(x, edge_index)).relu())
            x = output + x if output.shape == x.shape else output
        return self.convs[-1](x, edge_index)


def build_model(config: dict[str, Any], dropout: float = 0.0) -> torch.nn.Module:
    """Build an untrained model from `config`, the metadata of a checkpoint."""
    model_class = {"sage": GraphSAGE, "gcn": GCN, "gat": GAT}[config["model"]]
    options: dict[str, Any] = {"heads": config["heads"]} if model_class is GAT else {}
    if config["norm"]:
        options |= {"norm": "LayerNorm", "norm_kwargs": {"mode": "node"}}
    dimensions = (config[name] for name in ["inputs", "hidden", "layers", "outputs"])
    model = model_class(*dimensions, dropout=dropout, **options)
    return Residual(model) if config["residual"] else model


def load_model(path: str) -> torch.nn.Module:
    """Load the safetensors checkpoint at `path`, and return its model in evaluation mode."""
    with safe_open(path, "pt") as file:
        model = build_model(json.loads(file.metadata()["bpb"]))
    model.load_state_dict(load_file(path))
    return model.eval()
