"""Read-only implementations of PyG's remote backend interfaces, for PyG's `NodeLoader`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch_geometric import data, sampler
from torch_geometric.index import index2ptr

from ._graph import Graph, NodeIndex, Nodes, as_array, normalize_options
from ._loader import draw_random_seed, to_tensors

READ_ONLY_MESSAGE = "a BPB dataset is read-only\n  help: ingest a new dataset"
# The number of nodes whose incoming edges are fetched in one request.
CHUNK_NODE_COUNT = 1 << 16
# PyG's sampling operators, and the position of the sampled nodes among the outputs of each.
SAMPLED_NODE_POSITIONS = {"pyg.neighbor_sample": 2, "torch_sparse.neighbor_sample": 0}


def _require_homogeneous(graph: Graph) -> Graph:
    if graph.is_typed:
        raise NotImplementedError(
            "PyG's store interfaces support only homogeneous graphs\n"
            "  help: use bpb_gnn.NeighborLoader or bpb_gnn.LinkNeighborLoader"
        )
    return graph


class NodeSelector:
    """Turns the integers that PyG passes, which are `n_id` values, into a selection of nodes."""

    def __init__(self, graph: Graph, node_index: bool) -> None:
        self._has_text_ids = bool(graph._text_id_types)
        if node_index and not self._has_text_ids:
            raise ValueError("node_index=True applies only to a graph whose ids are text")
        self._is_ambiguous = not node_index and graph._native.has_numeric_text_ids()

    def select_nodes(self, index: Any) -> Nodes:
        """Return the selection for `index`. Raise `ValueError` if integers would be ambiguous."""
        if isinstance(index, NodeIndex):
            return index
        array = np.atleast_1d(as_array(index))
        if not (self._has_text_ids and array.dtype.kind in "iu" and array.size):
            return array
        if self._is_ambiguous:
            raise ValueError(
                "the node ids are text and some of them are numerals, so an integer could mean "
                "an id or a node_index\n  help: pass node_index=True to bpb_gnn.FeatureStore and "
                "bpb_gnn.NeighborSampler, and convert ids with graph.nodes(ids)"
            )
        return NodeIndex(array)


class IndexPointer(torch.Tensor):
    """A CSC or CSR pointer over `graph.nodes()`, which lets PyG's sampler work with `n_id`.

    PyG passes the seeds and this pointer to a native operator, which indexes the pointer by the
    seeds without a bounds check. Through `__torch_function__`, the seeds are checked and converted
    to positions before that operator runs, and the sampled nodes are converted back.
    """

    # The `n_id` of each node, in ascending order.
    sorted_ids: torch.Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            output_position = SAMPLED_NODE_POSITIONS.get(str(function))
            if output_position is None:
                return function(*args, **(kwargs or {}))
            pointer, neighbors, seeds, *options = args
            ids = pointer.sorted_ids
            indices = torch.searchsorted(ids, seeds.contiguous()).clamp_(max=len(ids) - 1)
            if len(unknown := seeds[ids[indices] != seeds]):
                raise ValueError(
                    f"there is no node {int(unknown[0])} in the graph\n  help: seeds are values of "
                    "graph.nodes(...); for negative sampling, use bpb_gnn.LinkNeighborLoader"
                )
            outputs = list(function(pointer, neighbors, indices, *options, **(kwargs or {})))
            # With `disjoint`, each row is a seed's position and a node.
            nodes = outputs[output_position]
            nodes = nodes[:, 1] if nodes.dim() == 2 else nodes
            nodes.copy_(ids[nodes])
            return tuple(outputs)


class FeatureStore(data.FeatureStore):
    """A read-only PyG `FeatureStore` whose rows are indexed by `n_id`.

    Loaders fetch all of `columns`, which defaults to `x` and `y`. If the ids are text and some are
    numerals, integer indices raise `ValueError` unless `node_index` is true.
    """

    def __init__(
        self, graph: Graph, columns: Iterable[str] | None = None, *, node_index: bool = False
    ) -> None:
        super().__init__()
        self.graph = _require_homogeneous(graph)
        self._selector = NodeSelector(graph, node_index)
        default_columns: list[str] = [name for name in ("x", "y") if name in graph.shapes]
        self.columns = default_columns if columns is None else graph._resolve_columns(columns)
        # This validates the column names, and builds the id table so that forked workers share it.
        graph._native.rows(self.columns, graph._select_nodes([]))

    def _resolve_index(self, index: Any) -> Nodes:
        if index is None or (isinstance(index, slice) and index == slice(None)):
            return None
        if isinstance(index, slice):
            index = np.arange(*index.indices(self.graph.num_nodes))
        return self._selector.select_nodes(index)

    def _has_column(self, attr: data.TensorAttr) -> bool:
        return attr.group_name is None and attr.attr_name in self.graph.shapes

    def _get_tensor(self, attr: data.TensorAttr) -> torch.Tensor:
        if not self._has_column(attr):
            raise KeyError(f"there is no column {attr.attr_name!r} in group {attr.group_name!r}")
        rows = torch.from_numpy(self.graph.rows(attr.attr_name, self._resolve_index(attr.index)))
        return rows[0] if isinstance(attr.index, int | np.integer | str) else rows

    def _get_tensor_size(self, attr: data.TensorAttr) -> tuple[int, ...] | None:
        if not self._has_column(attr):
            return None
        row_count, *row_shape = self.graph.shapes[attr.attr_name]
        if isinstance(attr.index, int | np.integer | str):
            return tuple(row_shape)
        nodes = self._resolve_index(attr.index)
        return (row_count if nodes is None else len(self.graph.nodes(nodes)), *row_shape)

    def get_all_tensor_attrs(self) -> list[data.TensorAttr]:
        """Return a `TensorAttr` for each of `columns`."""
        return [data.TensorAttr(None, name) for name in self.columns]

    def _put_tensor(self, tensor: Any, attr: data.TensorAttr) -> bool:
        raise TypeError(READ_ONLY_MESSAGE)

    def _remove_tensor(self, attr: data.TensorAttr) -> bool:
        raise TypeError(READ_ONLY_MESSAGE)


class GraphStore(data.GraphStore):
    """A read-only PyG `GraphStore`.

    Only `get_edge_index` and the layout conversions download the edges; PyG's own sampler calls
    them. The COO layout holds `n_id` values. The compressed layouts hold positions in
    `graph.nodes()`.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = _require_homogeneous(graph)

    def get_all_edge_attrs(self) -> list[data.EdgeAttr]:
        """Return the `EdgeAttr` of the graph's only edge type, in the COO layout."""
        return [data.EdgeAttr(None, "coo", size=(self.graph.num_nodes,) * 2)]

    def _get_edge_index(self, edge_attr: data.EdgeAttr) -> tuple[torch.Tensor, ...] | None:
        """Return the edges in input order, or sorted by destination if `edge_attr.is_sorted`."""
        if edge_attr.edge_type is not None or edge_attr.layout.value != "coo":
            return None
        full_sampler = NeighborSampler(self.graph, [-1], node_index=bool(self.graph._text_id_types))
        nodes = self.graph.nodes()
        starts = range(0, len(nodes), CHUNK_NODE_COUNT)
        chunks = [full_sampler._sample(nodes[start : start + CHUNK_NODE_COUNT]) for start in starts]
        edges = torch.cat([chunk["n_id"][chunk["edge_index"]] for chunk in chunks], dim=1)
        if self.graph.edge_ids and not edge_attr.is_sorted:
            edges = edges[:, torch.cat([chunk["e_id"] for chunk in chunks]).argsort(stable=True)]
        return tuple(edges)

    def _compress_edges(self, major_axis: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a pointer over `edge_index[major_axis]`, the other row, and the permutation."""
        ids = torch.from_numpy(self.graph.nodes())
        edges = list(self.get_edge_index(None, "coo"))
        has_sparse_ids = not torch.equal(ids, torch.arange(len(ids)))
        if has_sparse_ids:
            edges = [torch.searchsorted(ids, endpoints) for endpoints in edges]
        major, permutation = edges[major_axis].sort(stable=True)
        pointer = index2ptr(major, len(ids)).as_subclass(IndexPointer)
        pointer.sorted_ids = ids
        return pointer, edges[1 - major_axis][permutation], permutation

    def csr(self, edge_types: Any = None, store: bool = False) -> tuple[torch.Tensor, ...]:
        """Return the row pointer, the destinations and the permutation. `store` must be false."""
        if store:
            raise TypeError(READ_ONLY_MESSAGE)
        return self._compress_edges(0)

    def csc(self, edge_types: Any = None, store: bool = False) -> tuple[torch.Tensor, ...]:
        """Return the sources, the column pointer and the permutation. `store` must be false."""
        if store:
            raise TypeError(READ_ONLY_MESSAGE)
        pointer, sources, permutation = self._compress_edges(1)
        return sources, pointer, permutation

    def _put_edge_index(self, edge_index: Any, edge_attr: data.EdgeAttr) -> bool:
        raise TypeError(READ_ONLY_MESSAGE)

    def _remove_edge_index(self, edge_attr: data.EdgeAttr) -> bool:
        raise TypeError(READ_ONLY_MESSAGE)


class NeighborSampler(sampler.BaseSampler):
    """A PyG sampler that runs in BPB's engine, so the edges are not downloaded.

    Its random seeds come from torch's default generator. `node_index` has the same meaning as in
    `FeatureStore`.
    """

    def __init__(
        self, graph: Graph, num_neighbors: Sequence[int], *, node_index: bool = False
    ) -> None:
        self.graph = _require_homogeneous(graph)
        self._options = normalize_options({"fanouts": num_neighbors})
        self._selector = NodeSelector(graph, node_index)
        self._sample([], rng_key=0)

    def _sample(self, seeds: Nodes, rng_key: int | None = None) -> dict[str, Any]:
        graph = self.graph
        rng_key = draw_random_seed() if rng_key is None else rng_key
        columns = ["e_id"] if graph.edge_ids else []
        return to_tensors(
            graph._native.sample(graph._select_nodes(seeds), rng_key, columns, self._options)
        )

    def sample_from_nodes(
        self, index: sampler.NodeSamplerInput, **kwargs: Any
    ) -> sampler.SamplerOutput:
        """Sample the neighborhood of the seeds `index.node`, which are `n_id` values."""
        if index.time is not None or index.input_type is not None:
            raise NotImplementedError(
                "NeighborSampler supports neither seed times nor node types\n"
                "  help: use bpb_gnn.NeighborLoader"
            )
        batch = self._sample(self._selector.select_nodes(index.node))
        return sampler.SamplerOutput(
            batch["n_id"],
            *batch["edge_index"],
            edge=batch.get("e_id"),
            num_sampled_nodes=batch["num_sampled_nodes"],
            num_sampled_edges=batch["num_sampled_edges"],
            metadata=(index.input_id, None),
        )

    def sample_from_edges(self, index: sampler.EdgeSamplerInput, neg_sampling: Any = None) -> Any:
        """Raise `NotImplementedError`: `LinkNeighborLoader` samples from links."""
        raise NotImplementedError(
            "NeighborSampler does not sample from edges\n  help: use bpb_gnn.LinkNeighborLoader"
        )
