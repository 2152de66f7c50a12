"""Loaders that yield PyG `Data` or `HeteroData` batches."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from . import _native
from ._arrays import Fanouts, Loader
from ._bidirectional import make_bidirectional, pair_edge_types
from ._graph import Graph, Nodes, as_array, encode_selection

# PyG options that only configure its worker processes and sampler, and do not affect batches.
IGNORED_OPTIONS = {
    "filter_per_worker",
    "is_sorted",
    "multiprocessing_context",
    "num_workers",
    "prefetch_factor",
    "timeout",
}
# The type of the DLPack capsules that the native loader returns.
DLPACK_CAPSULE_TYPE = type(torch.utils.dlpack.to_dlpack(torch.empty(0)))
LINK_KEYS = ("edge_label_index", "edge_label_time", "input_id", "loss_weight")
# PyG options that are supported only at their default values, which are given here.
FIXED_OPTIONS = {
    "batch_sampler": None,
    "directed": True,
    "neighbor_sampler": None,
    "replace": False,
    "transform_sampler_output": None,
    "worker_init_fn": None,
}


def draw_random_seed(generator: torch.Generator | None = None) -> int:
    """Draw a non-negative 64-bit seed from `generator`, or from torch's default generator."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def to_tensor(value: Any) -> Any:
    """Wrap a NumPy array or a DLPack capsule as a tensor. Return any other value unchanged."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return torch.from_dlpack(value) if isinstance(value, DLPACK_CAPSULE_TYPE) else value


def to_tensors(arrays: dict[Any, Any]) -> dict[Any, Any]:
    """Apply `to_tensor` to each value of `arrays`."""
    return {name: to_tensor(value) for name, value in arrays.items()}


def is_cuda_usable() -> bool:
    """Return whether torch runs on NVIDIA's CUDA, and the native module can use it too."""
    return bool(torch.version.cuda and torch.cuda.is_available() and _native.is_cuda_available())


class NeighborLoader(Loader[Any]):
    """A replacement for `torch_geometric.loader.NeighborLoader` that reads a `bpb_gnn.Graph`.

    `input_nodes` is a split name, ids, a `NodeIndex`, a mask, or None for every node. Only the
    "train" split is sharded among ranks, unless `shard` is set. With `device="cuda"`, batches are
    built on the GPU, and `device_cache` sets the size of its graph cache: "auto", or a size such as
    "2GiB".

    The other options are PyG's (`batch_size`, `shuffle`, `drop_last`), `columns`, `edge_ids`,
    `user_ids`, `node_index`, `visible_edges`, `seed`, `shard`, `rank`, `world_size`, and the batch
    options of `bpb bench`.
    """

    def __init__(
        self,
        data: Graph,
        num_neighbors: Fanouts,
        input_nodes: Nodes = None,
        *,
        time_attr: str | None = None,
        temporal_strategy: str = "uniform",
        weight_attr: str | None = None,
        subgraph_type: str = "directional",
        transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        device_cache: str | int | None = None,
        pin_memory: bool = False,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        for name, default in FIXED_OPTIONS.items():
            if options.pop(name, default) is not default:
                raise NotImplementedError(f"bpb_gnn supports only {name}={default}")
        self._subgraph_type = getattr(subgraph_type, "value", subgraph_type)
        if self._subgraph_type not in ("directional", "bidirectional"):
            raise NotImplementedError(f"bpb_gnn does not support subgraph_type={subgraph_type!r}")
        options.setdefault("temporal", temporal_strategy)
        options.setdefault("weighted", weight_attr is not None)
        for role, attribute in ("time", time_attr), ("weight", weight_attr):
            if attribute is not None and isinstance(data, Graph):
                data._check_edge_attribute(role, attribute)
        has_times = options.get("input_time") is not None
        if time_attr is not None and not has_times and not self._has_stored_seed_times():
            raise ValueError("time_attr requires seed times: pass input_time or edge_label_time")
        if has_times and not any("edge_time" in shapes for shapes in data.type_shapes.values()):
            raise ValueError(
                "input_time and edge_label_time require edge times, and the graph has none\n"
                "  help: ingest the graph with edge times"
            )
        self.transform = transform
        self.device = None if device is None else torch.device(device)
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._device_settings = self._choose_device_settings(device_cache)
        if options.get("seed") is None:
            self._default_seed = draw_random_seed(generator)
        options = {name: value for name, value in options.items() if name not in IGNORED_OPTIONS}
        super().__init__(data, num_neighbors, input_nodes, **options)
        if self._subgraph_type == "bidirectional":
            self._reverse_types = pair_edge_types(data, self._settings["columns"])

    def _choose_device_settings(self, device_cache: str | int | None) -> dict[str, Any] | None:
        """Return the settings for building batches on `self.device`, or None for the host."""
        if self.device is None:
            if device_cache is not None:
                raise ValueError("device_cache requires a device, got device=None")
            return None
        cache_size = None if device_cache is None else str(device_cache)
        if self.device.type == "cuda" and is_cuda_usable():
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            # A transform may need host tensors, unless the caller has requested a device cache.
            if self.transform is None or cache_size is not None:
                return {"cuda_ordinal": self.device.index, "cache_size": cache_size}
        elif cache_size is not None:
            if self.device.type == "cpu":
                return {"cuda_ordinal": None, "cache_size": cache_size}
            warnings.warn(f"device_cache is ignored: {self.device} has no CUDA", stacklevel=3)
        return None

    @property
    def device_cache_bytes(self) -> int | None:
        """The size of the device cache in bytes, or None if batches are built on the host."""
        return self._native.device_cache_bytes

    def _has_stored_seed_times(self) -> bool:
        """Return whether the seeds' times come from the graph instead of from an argument."""
        return False

    def _add_link_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Add link labels or triplets to the `fields` of one type. Node batches have neither."""
        return fields

    def _assemble_homogeneous(self, arrays: dict[str, Any]) -> Data:
        fields = self._add_link_fields(to_tensors(arrays))
        if self._subgraph_type == "bidirectional":
            (edge_type,) = self.data.edge_types
            stores = {edge_type: fields, edge_type[0]: fields}
            make_bidirectional(stores, self._reverse_types)
            fields = stores[edge_type]
        return Data(**fields)

    def _assemble_heterogeneous(self, arrays: dict[Any, Any]) -> HeteroData:
        stores = {
            name: self._add_link_fields(to_tensors(fields)) if isinstance(fields, dict) else fields
            for name, fields in arrays.items()
        }
        if self._subgraph_type == "bidirectional":
            make_bidirectional(stores, self._reverse_types)
        batch = HeteroData()
        for name, fields in stores.items():
            if isinstance(fields, dict):
                batch[name].update(fields)
            else:
                batch[name] = fields
        return batch

    def _convert_batch(self, item: tuple[dict[Any, Any], int]) -> tuple[Any, int]:
        """Convert the native batch in `(batch, completed_steps)` for PyG, and transform it."""
        if self._is_heterogeneous:
            batch = self._assemble_heterogeneous(item[0])
        else:
            batch = self._assemble_homogeneous(item[0])
        if self.transform is not None:
            try:
                batch = self.transform(batch)
            except StopIteration as error:
                # The caller's `for` loop would treat it as the end of the epoch.
                raise RuntimeError("transform raised StopIteration") from error
        is_pinned = self._pin_memory and self.device_cache_bytes is None
        return batch.pin_memory() if is_pinned else batch, item[1]

    def _get_pinned_memory_device(self) -> int | None:
        """Return the GPU that host batches will be copied to, if CUDA is in use."""
        has_cuda_device = self.device is not None and self.device.type == "cuda"
        if not (has_cuda_device or self._pin_memory or torch.cuda.is_initialized()):
            return None
        if not is_cuda_usable():
            return None
        return int(
            self.device.index if self.device and has_cuda_device else torch.cuda.current_device()
        )

    def _start_epoch(self, epoch: int, step: int) -> Iterator[tuple[Any, int]]:
        native_epoch = self._native.epoch(epoch, step, self._get_pinned_memory_device())
        device = self.device
        is_cuda = device is not None and device.type == "cuda"

        def load_batch() -> tuple[dict[str, Any], int] | None:
            return native_epoch.load_batch(
                torch.cuda.current_stream(device).cuda_stream if is_cuda else 0
            )

        batches = map(self._convert_batch, iter(load_batch, None))
        if device is None or self.device_cache_bytes is not None:
            return batches
        if is_cuda:
            return _prefetch_to_device(batches, device)
        return ((batch.to(device), completed_steps) for batch, completed_steps in batches)


class LinkNeighborLoader(NeighborLoader):
    """A replacement for `torch_geometric.loader.LinkNeighborLoader` that reads a `bpb_gnn.Graph`.

    `edge_label_index` is a split name, pairs of ids, or None for every training edge. In a
    heterogeneous graph, pass `(edge_type, edge_label_index)`.

    Unlike in PyG, a batch excludes its target links, in both directions, unless
    `exclude_targets=False`. It also excludes held-out edges: `visible_edges` is "train", "valid"
    for training and validation edges, or "all".
    """

    def __init__(
        self,
        data: Graph,
        num_neighbors: Fanouts,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        *,
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        exclude_targets: bool = True,
        **options: Any,
    ) -> None:
        links = edge_label_index
        if isinstance(links, tuple) and len(links) == 3 and isinstance(links[0], str):
            links = links, None
        elif isinstance(links, tuple) and all(
            isinstance(name, str) and name in data.node_types for name in links
        ):
            links = links, None
        if isinstance(links, tuple) and isinstance(links[0], str | tuple | None):
            name, links = links
            if isinstance(name, tuple):
                name = ":".join(data._expand_edge_type(name))
            options["edge_type"] = name
        split = links if isinstance(links, str) else None
        self._link_arguments: dict[str, Any] = {"nodes": None, "pairs": None, "split": split}
        self._link_arguments["excludes"] = bool(exclude_targets)
        if links is not None and split is None:
            if len(links) != 2:
                raise ValueError(
                    "edge_label_index must have 2 rows (sources and destinations), "
                    f"got {len(links)}"
                )
            self._link_arguments["pairs"] = encode_selection(links[0]), encode_selection(links[1])
        elif edge_label is not None or edge_label_time is not None:
            raise ValueError(
                "edge_label and edge_label_time require explicit pairs in edge_label_index"
            )

        ratio_sampling = (
            NegativeSampling("binary", neg_sampling_ratio) if neg_sampling_ratio else None
        )
        negatives = ratio_sampling or NegativeSampling.cast(neg_sampling)
        self._negative_mode = negatives and negatives.mode.value
        if negatives and not (negatives.src_weight is None and negatives.dst_weight is None):
            raise NotImplementedError(
                "neg_sampling.src_weight and dst_weight are not supported: negatives are uniform"
            )
        self._labels = None if edge_label is None else torch.as_tensor(as_array(edge_label))
        if self._labels is not None:
            if self._negative_mode == "triplet":
                raise ValueError("edge_label must be None with triplet negative sampling")
            if len(self._labels) != len(links[0]):
                raise ValueError(
                    f"edge_label has length {len(self._labels)}, expected {len(links[0])}, "
                    "the number of links"
                )
            # As in PyG, label 0 is reserved for the negatives.
            if self._negative_mode == "binary" and len(self._labels) and self._labels.min() == 0:
                self._labels = self._labels + 1
        options |= {
            "negatives": negatives.amount if negatives else 0,
            "negative_mode": self._negative_mode,
        }
        super().__init__(data, num_neighbors, input_time=edge_label_time, **options)

    def _has_stored_seed_times(self) -> bool:
        return self._link_arguments["pairs"] is None

    def _build_seed_arguments(self, nodes: Any) -> dict[str, Any]:
        return self._link_arguments

    def _add_link_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "edge_label_index" not in fields:
            return fields
        pairs = fields["edge_label_index"]
        link_count = len(fields["input_id"])
        if self._negative_mode == "triplet":
            del fields["edge_label_index"]
            fields["src_index"], fields["dst_pos_index"] = pairs[:, :link_count]
            fields["dst_neg_index"] = (
                pairs[1, link_count:].view(link_count, -1 if link_count else 1).squeeze(-1)
            )
            if "edge_label_time" in fields:
                fields["seed_time"] = fields.pop("edge_label_time")[:link_count]
        elif self._labels is not None or self._negative_mode == "binary":
            labels = (
                torch.ones(link_count) if self._labels is None else self._labels[fields["input_id"]]
            )
            zeros = labels.new_zeros(pairs.size(1) - link_count, *labels.shape[1:])
            fields["edge_label"] = torch.cat([labels, zeros])
        return fields

    def _convert_batch(self, item: tuple[dict[Any, Any], int]) -> tuple[Any, int]:
        # As in PyG, a heterogeneous batch stores each triplet index on the node type it indexes.
        if self._negative_mode == "triplet" and self._is_heterogeneous:
            stores = item[0]
            name = next(name for name, fields in stores.items() if "input_id" in fields)
            link_fields = {key: stores[name].pop(key) for key in LINK_KEYS if key in stores[name]}
            for key, value in self._add_link_fields(to_tensors(link_fields)).items():
                stores[name[2] if key.startswith("dst") else name[0]][key] = value
        return super()._convert_batch(item)


def _prefetch_to_device(
    batches: Iterator[tuple[Any, int]], device: torch.device
) -> Iterator[tuple[Any, int]]:
    """Copy each batch to `device` on a separate stream while the previous batch is in use."""
    stream = torch.cuda.Stream(device)
    pending: list[tuple[Any, int]] = []
    for batch, completed_steps in batches:
        with torch.cuda.stream(stream):
            # The loader reuses a pinned slot only after the copies from it have ended.
            batch = batch.pin_memory().to(device, non_blocking=True)
        yield from pending
        torch.cuda.current_stream(device).wait_stream(stream)
        batch.record_stream(torch.cuda.current_stream(device))
        pending = [(batch, completed_steps)]
    yield from pending
