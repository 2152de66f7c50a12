"""Adds the reverse of each sampled edge, for `subgraph_type="bidirectional"`."""

import warnings
from typing import Any

import torch
from torch_geometric.utils import coalesce

from ._graph import EdgeType, Graph

EDGE_COLUMNS = ("edge_attr", "edge_weight", "edge_time")


def find_reverse_type(graph: Graph, edge_type: EdgeType) -> EdgeType | None:
    """Return the edge type whose edges are reversed into `edge_type`, by PyG's rules."""
    source, name, destination = edge_type
    candidates = [
        candidate for candidate in graph.edge_types if candidate[::2] == (destination, source)
    ]
    for candidate in candidates:
        if candidate[1] == f"rev_{name}" or name == f"rev_{candidate[1]}":
            return candidate
    if source == destination:
        return edge_type
    return candidates[0] if len(candidates) == 1 else None


def pair_edge_types(graph: Graph, columns: list[str]) -> dict[EdgeType, EdgeType]:
    """Return the reverse type of each edge type.

    Warns about an edge type that has no reverse. Raises `ValueError` if one of `columns` has
    different row shapes in an edge type and its reverse.
    """
    reverse_types = {}
    for edge_type in graph.edge_types:
        reverse_type = find_reverse_type(graph, edge_type)
        if reverse_type is None:
            message = f"{edge_type} has no reverse edge type, so its edges stay directional"
            warnings.warn(message, stacklevel=3)
            continue
        for column in set(columns).intersection(EDGE_COLUMNS):
            shapes = [graph.type_shapes[name].get(column) for name in (edge_type, reverse_type)]
            if len({shape and shape[1:] for shape in shapes}) > 1:
                raise ValueError(
                    f"bidirectional batches merge {edge_type} and {reverse_type}, whose {column} "
                    f"shapes are {shapes[0]} and {shapes[1]}\n"
                    f"  help: ingest {column} for both, or omit it from columns"
                )
        reverse_types[edge_type] = reverse_type
    return reverse_types


def merge_edges(
    forward: dict[str, Any], reverse: dict[str, Any], node_count: int
) -> dict[str, Any]:
    """Return `forward` with the flipped edges of `reverse` added, and duplicates removed.

    An edge has the columns of the first sampled edge in its direction or, if there is none, of the
    edge that it reverses. `node_count` exceeds every value in both `edge_index` arrays.
    """
    edge_index = torch.cat([forward["edge_index"], reverse["edge_index"].flip(0)], dim=1)
    positions = torch.arange(edge_index.size(1), device=edge_index.device)
    merged = dict(forward)
    merged["edge_index"], positions = coalesce(
        edge_index, positions, node_count, reduce="min", sort_by_row=False
    )
    if reverse is not forward:
        # As in PyG: another edge type's ids would refer to the wrong input.
        merged.pop("e_id", None)
    for column in merged.keys() & {"e_id", *EDGE_COLUMNS}:
        merged[column] = torch.cat([forward[column], reverse[column]])[positions]
    return merged


def make_bidirectional(stores: dict[Any, Any], reverse_types: dict[EdgeType, EdgeType]) -> None:
    """Add reverse edges to `stores`, which maps each node type and edge type to its attributes."""
    sampled = dict(stores)
    for edge_type, reverse_type in reverse_types.items():
        node_count = max(sampled[node_type]["num_nodes"] for node_type in edge_type[::2])
        stores[edge_type] = merge_edges(sampled[edge_type], sampled[reverse_type], node_count)
    # The merged edges are not in hop order, so the counts per hop do not apply.
    for store in stores.values():
        if isinstance(store, dict):
            store.pop("num_sampled_nodes", None)
            store.pop("num_sampled_edges", None)
