"""The loaders' base class, which tracks the epoch, step and shard, and the NumPy loader."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from . import _native
from ._graph import STORAGE_OPTIONS, EdgeType, Graph, Nodes, format_options, normalize_options
from ._ranks import UNSHARDED, Shard, detect_shard
from ._times import encode_times

Batch = TypeVar("Batch")
Fanouts: TypeAlias = Sequence[int] | Mapping[EdgeType, Sequence[int]]
TRAIN_SPLIT_NAMES = ("train", "training")


def build_fanout_options(graph: Graph, num_neighbors: Fanouts) -> dict[str, Any]:
    """Convert PyG's `num_neighbors` to the batch options `fanouts` and `type_fanouts`."""
    if isinstance(num_neighbors, str | int) or not len(num_neighbors):
        raise ValueError(f"num_neighbors must have one fanout per hop, got {num_neighbors!r}")
    if not isinstance(num_neighbors, Mapping):
        return {"fanouts": num_neighbors}
    fanouts_by_type = {
        graph._expand_edge_type(name): fanouts for name, fanouts in num_neighbors.items()
    }
    if missing := [name for name in graph.edge_types if name not in fanouts_by_type]:
        raise ValueError(f"num_neighbors has no fanouts for edge type {missing[0]}")
    formatted = format_options(
        {":".join(name): fanouts for name, fanouts in fanouts_by_type.items()}
    )
    return {"fanouts": formatted[0][1], "type_fanouts": ";".join(map("=".join, formatted))}


def is_train_split(seed_arguments: dict[str, Any]) -> bool:
    """Return whether `seed_arguments` selects the training split of the nodes or of the links."""
    split = (
        seed_arguments["split"]
        if seed_arguments["nodes"] is None
        else seed_arguments["nodes"][1].get("split")
    )
    return split is not None and split.lower() in TRAIN_SPLIT_NAMES


class Loader(Generic[Batch]):
    """Base class of the loaders. It holds the options, the shard and the iteration position.

    Each iteration yields the next epoch. A loader can be pickled and used after a fork, but a
    running iterator cannot.
    """

    # The CUDA ordinal and the cache size if batches are built on a device, and otherwise None.
    _device_settings: dict[str, Any] | None = None
    # The random seed of a loader that has no `seed` and is not sharded.
    _default_seed = 0

    def __init__(
        self,
        data: Graph,
        num_neighbors: Fanouts,
        input_nodes: Nodes = None,
        *,
        input_time: Any = None,
        disjoint: bool = False,
        visible_edges: str | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        columns: Iterable[str] | None = None,
        edge_ids: bool | None = None,
        user_ids: bool = False,
        node_index: bool = True,
        seed: int | None = None,
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        persistent_workers: bool | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(data, Graph):
            raise TypeError(
                f"data must be a Graph from bpb_gnn.open, got {type(data).__name__}\n"
                "  help: pass bpb_gnn.open(bpb_gnn.ingest(data, DIRECTORY))"
            )
        if storage_options := STORAGE_OPTIONS.intersection(options):
            names = " and ".join(sorted(storage_options))
            raise TypeError(f"{names} must be passed to bpb_gnn.open, not to a loader")
        if (rank is None) != (world_size is None) and world_size != 1:
            raise TypeError(
                f"rank and world_size must be passed together, got rank={rank}, "
                f"world_size={world_size}"
            )
        self.data = data
        self.batch_size = batch_size
        self._explicit_seed = seed
        self._options = (
            options | build_fanout_options(data, num_neighbors) | {"batch_size": batch_size}
        )
        has_edge_ids = data.edge_ids if edge_ids is None else edge_ids
        seed_arguments: dict[str, Any] = self._build_seed_arguments(input_nodes) | {
            "times": encode_times(input_time),
            "disjoint": bool(disjoint),
            "visible": visible_edges,
            "edge_split": data.edge_split,
        }
        # A HeteroData with one node type and one edge type is stored like a Data, but its seeds
        # name their type.
        seed_type = (
            options.get("edge_type")
            if seed_arguments["nodes"] is None
            else seed_arguments["nodes"][0]
        )
        self._is_heterogeneous = data.is_typed or (data._has_type_names and seed_type is not None)
        self._settings: dict[str, Any] = {
            "seed_arguments": seed_arguments,
            "columns": data._resolve_columns(columns) + (["e_id"] if has_edge_ids else []),
            "user_ids": bool(user_ids),
            "node_index": bool(node_index),
            "heterogeneous": self._is_heterogeneous,
            "shuffle": bool(shuffle),
            "drop_last": bool(drop_last),
            "persistent": persistent_workers,
            "device": self._device_settings,
        }
        if shard is None:
            shard = world_size is not None or is_train_split(seed_arguments)
        self._detects_shard = shard and world_size is None
        self._shard = (
            Shard(rank or 0, world_size) if shard and world_size is not None else UNSHARDED
        )
        self._native_loader: _native.Loader | None = None
        if self._detects_shard:
            # A launcher may set the rank later. If it never does, `__iter__` raises.
            with contextlib.suppress(ValueError):
                self._shard = detect_shard()
        self._step_count = self._native.steps
        # The (epoch, step) at which the next iteration starts.
        self._next_position = (0, 0)
        # The (epoch, step) that the latest iteration has reached.
        self._position = (0, 0)

    @property
    def _seed(self) -> int:
        if self._explicit_seed is not None:
            return self._explicit_seed
        # All ranks must use the same seed, and they may have seeded torch differently.
        return self._default_seed if self._shard.world_size == 1 else 0

    def _update_shard(self) -> None:
        """Rebuild the native loader if the rank has changed, as when Lightning starts its ranks."""
        if self._detects_shard and (shard := detect_shard()) != self._shard:
            self._shard = shard
            self._native_loader = None
            self._step_count = self._native.steps

    @property
    def world_size(self) -> int:
        """The number of ranks that the seeds are sharded among."""
        self._update_shard()
        return self._shard.world_size

    def _build_seed_arguments(self, nodes: Any) -> dict[str, Any]:
        """Return the native loader's arguments for seeds that are `nodes`."""
        link_defaults = {"pairs": None, "split": None, "excludes": False}
        return link_defaults | {"nodes": self.data._select_nodes(nodes)}

    @property
    def _native(self) -> _native.Loader:
        """The native loader. It is rebuilt after a fork, unpickling, or a new shard or seed."""
        if self._native_loader is None or self._native_loader.is_inherited:
            options = normalize_options(self._options | {"seed": self._seed})
            self._native_loader = _native.Loader(
                self.data._native, self._settings | {"rank": self._shard}, options
            )
        return self._native_loader

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_native_loader": None}

    def __len__(self) -> int:
        """Return the number of steps in an epoch, which is the same on every rank."""
        self._update_shard()
        return self._step_count

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r}, steps={self._step_count})"

    def _start_epoch(self, epoch: int, step: int) -> Iterator[tuple[Any, int]]:
        """Return an iterator of `(batch, completed_steps)` over `epoch`, starting at `step`."""
        return iter(partial(self._native.epoch(epoch, step, None).load_batch, 0), None)

    def __iter__(self) -> Iterator[Batch]:
        """Start the next epoch, or resume from the position that `load_state_dict` restored."""
        self._update_shard()
        epoch, step = self._position = self._next_position
        self._next_position = (epoch + 1, 0)

        def record_position(item: tuple[Batch, int]) -> Batch:
            batch, completed_steps = item
            self._position = (
                (epoch, completed_steps) if completed_steps < self._step_count else (epoch + 1, 0)
            )
            return batch

        return map(record_position, self._start_epoch(epoch, step))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration. By default, each iteration advances it by one."""
        if epoch != self._next_position[0]:
            self._next_position = self._position = (epoch, 0)

    def _build_fingerprint(self) -> dict[str, Any]:
        """Return the values that must match between a saved state and this loader."""
        return {
            "dataset": self.data.identity,
            "steps": self._step_count,
            "world_size": self._shard.world_size,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last completed step, for `load_state_dict`."""
        # Any other position belongs to the shard that reached it, even if the process group has
        # since been destroyed.
        if self._position == (0, 0):
            self._update_shard()
        epoch, step = self._position
        return self._build_fingerprint() | {"seed": self._seed, "epoch": epoch, "step": step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration resume at the position in `state`, with the seed in `state`.

        Raises `ValueError` if the dataset, the step count or the world size differs.
        """
        self._update_shard()
        for name, expected in self._build_fingerprint().items():
            if state[name] != expected:
                raise ValueError(f"state[{name!r}] is {state[name]}, expected {expected}")
        if state["seed"] != self._seed:
            self._explicit_seed = state["seed"]
            self._native_loader = None
        self._next_position = self._position = (state["epoch"], state["step"])


class ArrayLoader(Loader[dict[str, Any]]):
    """Yields the batches of `NeighborLoader` as dictionaries of NumPy arrays, without torch."""
