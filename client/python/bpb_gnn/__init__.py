"""Train your own PyG models from a BPB dataset or cluster.

>>> graph = bpb_gnn.open("cluster/cluster.toml")
>>> loader = bpb_gnn.NeighborLoader(graph, [15, 10], input_nodes="train", batch_size=1024)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._arrays import ArrayLoader as ArrayLoader
    from ._graph import Graph as Graph
    from ._graph import NodeIndex as NodeIndex
    from ._graph import open as open
    from ._ingest import ingest as ingest
    from ._loader import LinkNeighborLoader as LinkNeighborLoader
    from ._loader import NeighborLoader as NeighborLoader
    from ._stores import FeatureStore as FeatureStore
    from ._stores import GraphStore as GraphStore
    from ._stores import NeighborSampler as NeighborSampler

# Each name is imported on first use, so the commands do not need NumPy and `ArrayLoader` does not
# need torch.
_MODULES = {
    "ArrayLoader": "._arrays",
    "FeatureStore": "._stores",
    "Graph": "._graph",
    "GraphStore": "._stores",
    "LinkNeighborLoader": "._loader",
    "NeighborLoader": "._loader",
    "NeighborSampler": "._stores",
    "NodeIndex": "._graph",
    "ingest": "._ingest",
    "open": "._graph",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("bpb-gnn")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)
