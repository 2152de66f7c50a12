"""`Graph`, a handle to an open dataset or cluster, and the selection of its nodes."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native

# A split name, ids, a NodeIndex, a mask, or None for every node. It may be paired with a node type,
# as in `(node_type, nodes)`.
Nodes: TypeAlias = str | ArrayLike | None | tuple[str, Any]
EdgeType: TypeAlias = tuple[str, str, str]
# The edge type of a graph that was ingested without types.
UNNAMED_EDGE_TYPE = ("node", "edge", "node")
DEFAULT_COLUMNS = ("x", "y", "edge_attr", "edge_weight", "edge_time")
# These options say where the data is stored, so `open` takes them and a loader rejects them.
STORAGE_OPTIONS = {"dram", "io", "policy", "staging", "store"}

os.register_at_fork(before=_native.before_fork)


def as_array(values: Any) -> NDArray[Any]:
    """Convert `values` to a NumPy array, even if it is a device tensor or requires a gradient."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


class NodeIndex(np.ndarray[Any, np.dtype[np.int64]]):
    """Selects nodes by `node_index` instead of by id: `graph.rows("x", NodeIndex([0, 5]))`.

    `values` are indices, or a mask in that order. The result is a NumPy array,
    and its slices are `NodeIndex` arrays too.
    """

    def __new__(cls, values: ArrayLike) -> "NodeIndex":
        array = as_array(values)
        if array.ndim != 1:
            raise ValueError(f"NodeIndex values must be one-dimensional, got shape {array.shape}")
        if array.dtype == bool:
            array = np.flatnonzero(array)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"NodeIndex values must be integers or a mask, got {array.dtype}")
        indices: NodeIndex = array.astype(np.int64, copy=False).view(cls)
        return indices

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Return the result of arithmetic or of a reduction as an ordinary array or scalar."""
        return np.asarray(array)[()]


def encode_selection(nodes: Nodes) -> dict[str, Any]:
    """Encode `nodes`, without a node type, as the dictionary that the native module takes."""
    if nodes is None:
        return {"all": True}
    if isinstance(nodes, str):
        return {"split": nodes}
    array = as_array(nodes)
    if array.ndim != 1:
        raise ValueError(f"nodes must be one-dimensional ids or a mask, got shape {array.shape}")
    if array.dtype == bool:
        return {"mask": array.tobytes()}
    if array.dtype.kind in "OUT":
        return {"texts": [str(node) for node in array.tolist()]}
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"nodes must be integers, strings or a mask, got {array.dtype}")
    key = "node_index" if isinstance(nodes, NodeIndex) else "ids"
    return {key: array.astype(np.int64, copy=False).tobytes()}


def normalize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are not None, with each sequence, array or tensor as a list."""

    def normalize_value(value: Any) -> Any:
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        return as_array(value).tolist() if is_list else value

    return {name: normalize_value(value) for name, value in options.items() if value is not None}


def format_options(options: dict[str, Any]) -> list[tuple[str, str]]:
    """Return `(name, value)` for each option that is not None, with values in command-line form."""
    return [
        (name, ",".join(map(str, value)) if isinstance(value, list) else str(value))
        for name, value in normalize_options(options).items()
    ]


def expand_feature_names(inputs: list[tuple[str, int]]) -> list[str]:
    """Return a name for each feature, given the name and width of each input column."""
    names: list[str] = []
    for name, width in inputs:
        if not name:
            names += [f"x[{len(names) + offset}]" for offset in range(width)]
        elif width == 1:
            names.append(name)
        else:
            names += [f"{name}[{offset}]" for offset in range(width)]
    return names


def validate_edge_split(edge_split: Sequence[float]) -> tuple[float, ...]:
    """Return the train, valid and test fractions as floats, or raise `ValueError`."""
    fractions = tuple(map(float, edge_split))
    if len(fractions) != 3 or not (min(fractions) >= 0 and sum(fractions) <= 1 + 1e-9):
        raise ValueError(
            "edge_split must be three fractions that are non-negative and sum to at most 1, "
            f"got {edge_split}"
        )
    return fractions


class Graph:
    """An open dataset or cluster, as returned by `open`. It can be pickled and used after a fork.

    A `nodes` parameter takes a split name, ids, a `NodeIndex`, a mask, or None for every node. In a
    heterogeneous graph it takes `(node_type, nodes)`, or a node type's name for all of its nodes.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        edge_ids: bool = True,
        edge_split: Sequence[float] | None = None,
        **options: Any,
    ):
        self.edge_split = None if edge_split is None else validate_edge_split(edge_split)
        self.source = os.path.abspath(source)
        self.edge_ids = edge_ids
        self._options = normalize_options(options)
        self._native_graph: _native.Graph | None = self._open_native()
        description = self._native_graph.describe()
        self.identity: str = description["identity"]
        self.num_nodes: int = description["nodes"]
        self.num_edges: int = description["edges"]
        self.num_classes: int = description["classes"]
        self.class_names: list[str] = description["class_names"]
        self.node_types: list[str] = [name for name, _ in description["node_types"]]
        self.edge_types: list[EdgeType] = [name for name, _ in description["edge_types"]]
        self.is_typed = len(self.node_types) > 1 or len(self.edge_types) > 1
        self._has_type_names = self.edge_types != [UNNAMED_EDGE_TYPE]
        self.type_shapes: dict[str | EdgeType, dict[str, tuple[int, ...]]] = {
            type_name: {name: tuple(shape) for name, shape in shapes}
            for type_name, shapes in description["node_types"] + description["edge_types"]
        }
        self.shapes = {} if self.is_typed else self.type_shapes[self.node_types[0]]
        self.num_features = self.num_node_features = self.shapes.get("x", (0, 0))[1]
        # The name of each column of `x`, by node type. A list is empty if the input had no names.
        self.type_feature_names: dict[str, list[str]] = {
            node_type: expand_feature_names(inputs)
            for node_type, inputs in zip(
                self.node_types, description["feature_inputs"], strict=True
            )
        }
        self.feature_names = [] if self.is_typed else self.type_feature_names[self.node_types[0]]
        self._text_id_types: list[str] = description["text_id_types"]
        # NumPy's symbol for the unit of `edge_time`, or None if the times were not dates.
        self.time_unit: str | None = description["time_unit"]
        self._edge_input_names = {
            "time": description["time_inputs"],
            "weight": description["weight_inputs"],
        }
        if edge_split is not None and description["are_all_edges_split"]:
            raise ValueError("edge_split cannot apply: the edges were ingested with a split")

    def _open_native(self) -> _native.Graph:
        return _native.Graph(self.source, self.edge_ids, self._options)

    @property
    def _native(self) -> _native.Graph:
        """The native graph. A fork adopts or reopens it, and unpickling reopens it."""
        if self._native_graph is not None and self._native_graph.is_inherited:
            self._native_graph = self._native_graph.adopt()
        if self._native_graph is None:
            native_graph = self._open_native()
            if native_graph.describe()["identity"] != self.identity:
                raise ValueError(f"{self.source} has been replaced since it was first opened")
            self._native_graph = native_graph
        return self._native_graph

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_native_graph": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        """Return `self`: a graph is immutable, and a copy would load the dataset again."""
        return self

    def __repr__(self) -> str:
        return f"Graph({self.source!r}, num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def metadata(self) -> tuple[list[str], list[EdgeType]]:
        """Return the node types and the edge types, in the form that PyG's `to_hetero` takes."""
        return self.node_types, self.edge_types

    def _select_nodes(self, nodes: Nodes) -> tuple[str | None, dict[str, Any]]:
        """Return the node type that `nodes` names, if any, and the encoded selection."""
        if self._has_type_names and isinstance(nodes, str) and nodes in self.node_types:
            return nodes, encode_selection(None)
        if self._has_type_names and isinstance(nodes, tuple) and len(nodes) == 2:
            if self.is_typed or (isinstance(nodes[0], str) and nodes[0] in self.node_types):
                return str(nodes[0]), encode_selection(nodes[1])
        return None, encode_selection(nodes)

    def _expand_edge_type(self, name: tuple[str, ...]) -> tuple[str, ...]:
        """Expand a `(source, destination)` pair to its only edge type. Return a triple as it is."""
        if len(name) != 2:
            return name
        matches = [edge_type for edge_type in self.edge_types if edge_type[::2] == name]
        if len(matches) != 1:
            raise ValueError(
                f"{len(matches)} edge types lead from {name[0]!r} to {name[1]!r}, expected 1\n"
                f"  help: name one of {matches or self.edge_types}"
            )
        return matches[0]

    def _check_edge_attribute(self, role: str, name: str) -> None:
        """Raise `ValueError` unless `name` names the stored edge attribute for `role`.

        `role` is "time" or "weight".
        """
        input_names = set(self._edge_input_names[role])
        # If the input column was named `edge_{role}`, `role` alone may name a different attribute.
        valid_names = input_names - {""} | {f"edge_{role}"}
        valid_names |= set() if f"edge_{role}" in input_names else {role}
        if not input_names or name not in valid_names:
            suggestion = f"use {' or '.join(map(repr, sorted(valid_names)))}" if input_names else ""
            raise ValueError(
                f"{role}_attr={name!r} names no stored column of edge {role}s\n"
                f"  help: {suggestion or f'ingest the graph with edge {role}s'}"
            )

    def _resolve_columns(self, columns: Iterable[str] | None) -> list[str]:
        """Return the distinct names in `columns`, or the graph's default columns if it is None."""
        if columns is None:
            available = {name for shapes in self.type_shapes.values() for name in shapes}
            available -= set() if self.edge_ids else {"edge_attr"}
            return [name for name in DEFAULT_COLUMNS if name in available]
        return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))

    def nodes(self, nodes: Nodes = None) -> NDArray[np.int64]:
        """Return the `n_id` of each node, as a `NodeIndex` if the ids are text.

        All nodes, and the nodes of a split, are sorted by `n_id`.
        """
        ids, has_text_ids = self._native.ids(self._select_nodes(nodes))
        return NodeIndex(ids) if has_text_ids else ids

    def user_ids(self, nodes: Nodes = None) -> list[int | str]:
        """Return the id that each node was ingested with."""
        return self._native.user_ids(self._select_nodes(nodes))

    def rows(self, column: str, nodes: Nodes = None) -> NDArray[Any]:
        """Return the rows of `column` for `nodes`. `column` is a key of `shapes`."""
        return self._native.rows([column], self._select_nodes(nodes))[0]


def open(
    source: str | os.PathLike[str],
    *,
    edge_ids: bool = True,
    edge_split: Sequence[float] | None = None,
    **options: Any,
) -> Graph:
    """Open `source`, which is a dataset directory or a cluster.toml, and return its `Graph`.

    `options` are those of `bpb bench`, such as `dram`, `store` and `threads`. `fanouts` and
    `batch_size` describe the workload for which DRAM is budgeted. With `edge_ids=False`, a dataset
    uses less memory and has no `e_id` or `edge_attr`. `edge_split` gives the train, valid and test
    fractions of each edge type that was ingested without a split.
    """
    return Graph(source, edge_ids, edge_split, **options)
