"""Ingestion of in-memory objects, through temporary files that `bpb ingest` reads."""

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ._graph import as_array, format_options

# Maps each input of `bpb ingest` to the attributes of a `Data` that can supply it.
INPUT_ATTRIBUTES = {
    "edges": ["edge_index"],
    "features": ["x"],
    "labels": ["y"],
    "train": ["train_mask", "train_idx"],
    "valid": ["val_mask", "valid_mask", "val_idx", "valid_idx"],
    "test": ["test_mask", "test_idx"],
    "edge_features": ["edge_attr"],
    "edge_weights": ["edge_weight"],
    "edge_times": ["edge_time"],
    "nodes": [],
    "assignment": [],
}
EDGE_INPUTS = {name for name in INPUT_ATTRIBUTES if name.startswith("edge")}
NODE_INPUTS = INPUT_ATTRIBUTES.keys() - EDGE_INPUTS
BOOLEAN_FLAGS = {"directed", "drop_dangling", "overwrite", "undirected"}
# Matches the start of a warning or of a WARN log record on the stderr of `bpb ingest`.
WARNING_PREFIX = re.compile(r"warning: |\[[^]]* WARN *\] ")


@dataclass
class IngestWarnings:
    """Collects the warnings of one call of `ingest`."""

    # The attributes that are not ingested.
    skipped: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)

    def emit(self) -> None:
        """Issue each collected message as a `UserWarning` attributed to the caller of `ingest`."""
        if self.skipped:
            names = ", ".join(self.skipped)
            self.messages.append(f"not ingested: {names}; index them by each batch's n_id or e_id")
        for message in self.messages:
            warnings.warn(message, stacklevel=3)


@dataclass
class NamedArray:
    """An array saved under the file name `name`, which `bpb ingest` records as its column name."""

    name: str
    values: Any


def _inspect_labels(labels: Any, name: str, ingest_warnings: IngestWarnings) -> dict[str, Any]:
    """Return the options that preserve the values of `labels`, and warn if their dtype changes."""
    dtype = str(getattr(labels, "dtype", "")).removeprefix("torch.")
    if not dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
        return {}
    is_float = "float" in dtype
    is_scalar = all(size == 1 for size in labels.shape[1:])
    batch_dtype = "int64" if is_scalar and not is_float else "float32"
    if dtype != batch_dtype:
        ingest_warnings.messages.append(
            f"{name} has dtype {dtype}, and batches give it as {batch_dtype}"
        )
    # Float labels must not become classes, even if all are integral. In a matrix of classes, -1
    # would mean an unknown label.
    is_dense = str(getattr(labels, "layout", "torch.strided")) == "torch.strided"
    if is_float and (is_scalar or (is_dense and (labels == -1).sum().any())):
        return {"label_kind": "value"}
    return {}


def _extract_inputs(
    data: Any, ingest_warnings: IngestWarnings, inputs: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Return the attributes of a `Data` or a mapping as options of `ingest`, limited to `inputs`.

    Every other attribute is added to `ingest_warnings.skipped`, with `prefix` before its name.
    """
    if not isinstance(data, Mapping) and not hasattr(data, "to_dict"):
        raise TypeError(f"data must be a torch_geometric Data or a dict, got {type(data).__name__}")
    remaining = dict(data if isinstance(data, Mapping) else data.to_dict())
    # As in PyG, `time` is an edge attribute if its length fits the edges and not the nodes.
    if "time" in remaining and getattr(data, "is_edge_attr", lambda _: False)("time"):
        remaining["edge_time"] = remaining.pop("time")
    extracted = {}
    for input_name, names in INPUT_ATTRIBUTES.items():
        present = [name for name in (input_name, *names) if remaining.get(name) is not None]
        if present and input_name in inputs:
            extracted[input_name] = remaining.pop(present[-1])
    for input_name, name in ("edge_times", "time"), ("edge_weights", "weight"):
        if input_name in extracted and name in remaining:
            # Record the column as `edge_{name}`, so that `name` is not an alias of it.
            extracted[input_name] = NamedArray(f"edge_{name}", extracted[input_name])
    if "edges" in extracted and "edge_index" in data:
        extracted["edge_layout"] = "columns"
    extracted |= _inspect_labels(extracted.get("labels"), prefix + "y", ingest_warnings)
    node_count = remaining.get("num_nodes")
    if (
        node_count is not None
        and "nodes" in inputs
        and not extracted.keys() & {"features", "nodes"}
    ):
        extracted["nodes"] = np.arange(node_count)
    if node_count is not None and np.shape(extracted.get("nodes", extracted.get("features")))[
        :1
    ] == (node_count,):
        del remaining["num_nodes"]
    ingest_warnings.skipped += [
        prefix + name for name, value in remaining.items() if value is not None
    ]
    return extracted


def _keep_series_index(series: Any, input_name: str) -> Any:
    """Return a pandas `Series` in a form that keeps its index, if that may hold node ids."""
    index = series.index
    has_ids = index.name is not None or index.dtype.kind not in "iu"
    if input_name in ("train", "valid", "test"):
        return index[series.to_numpy()] if has_ids and series.dtype.kind == "b" else series
    if input_name in ("labels", "features", "assignment"):
        if has_ids or not np.array_equal(index, np.arange(len(index))):
            return series.to_frame(input_name.rstrip("s") if series.name is None else series.name)
    return series


def _save_input(value: Any, stem: Path) -> Path:
    """Write `value` to `stem` plus a suffix for its format, and return the path.

    A `value` that is already a path is returned without being copied.
    """
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, NamedArray):
        return _save_input(value.values, stem.with_name(value.name))
    if hasattr(value, "to_frame") and hasattr(value, "index"):
        value = _keep_series_index(value, stem.name)
    if hasattr(value, "columns"):
        import pyarrow
        import pyarrow.parquet

        # The table's pandas metadata tells `bpb ingest` which columns are the index.
        pyarrow.parquet.write_table(pyarrow.table(value), path := stem.with_suffix(".parquet"))
        return path
    if hasattr(value, "tocsr"):
        import scipy.sparse

        scipy.sparse.save_npz(path := stem.with_suffix(".npz"), value.tocsr(), compressed=False)
        return path
    if hasattr(value, "to_dense"):
        # NumPy has neither torch's sparse layouts nor its bfloat16.
        value = value.to_dense()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    array = as_array(value)
    if array.dtype.kind in "OUT":
        import pyarrow

        names = ["source", "target"] if stem.name == "edges" else [stem.name.rstrip("s")]
        rows = array.T if array.shape[0] == len(names) != array.shape[-1] else array
        columns = rows.reshape(len(rows), len(names)).T.tolist()
        return _save_input(pyarrow.table(columns, names=names), stem)
    np.save(path := stem.with_suffix(".npy"), array)
    return path


def _save_inputs(options: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Write the inputs among `options` to `directory`, and return `options` with their paths."""
    directory.mkdir(exist_ok=True)
    present = {name: value for name, value in options.items() if value is not None}
    return present | {
        name: _save_input(present[name], directory / name)
        for name in INPUT_ATTRIBUTES
        if name in present
    }


def _save_heterogeneous(data: Any, directory: Path, ingest_warnings: IngestWarnings) -> Path:
    """Write a `HeteroData` to `directory` as input files and a schema. Return the schema's path."""
    ingest_warnings.skipped += data._global_store.keys()
    lines = []
    for index, (name, store) in enumerate(data.node_items() + data.edge_items()):
        inputs = NODE_INPUTS if isinstance(name, str) else EDGE_INPUTS
        extracted = _extract_inputs(store, ingest_warnings, inputs, f"data[{name!r}].")
        if isinstance(name, str) and not extracted.keys() & {"features", "nodes"}:
            extracted["count"] = store.num_nodes
        kind, name = ("nodes", name) if isinstance(name, str) else ("edges", ":".join(name))
        lines.append(f"[{kind}.{json.dumps(name, ensure_ascii=False)}]")
        # Messages of `bpb ingest` contain the path, so the directory name identifies the type.
        type_directory = directory / f"{index}-{''.join(filter(str.isalnum, name))[:80]}"
        for key, value in _save_inputs(extracted, type_directory).items():
            lines.append(f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}")
    (path := directory / "schema.toml").write_text("\n".join(lines), encoding="utf-8")
    return path


def _format_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _forward_stderr(text: str, ingest_warnings: IngestWarnings) -> None:
    """Add the warnings in `text` to `ingest_warnings`, and print its other lines to stderr."""
    # An indented line continues the message before it.
    for message in re.findall(r"^\S.*(?:\n[ \t].*)*", text, re.MULTILINE):
        if prefix := WARNING_PREFIX.match(message):
            ingest_warnings.messages.append(message[prefix.end() :])
        else:
            print(message, file=sys.stderr)


def ingest(data: Any = None, out: str | os.PathLike[str] | None = None, **options: Any) -> Path:
    """Write a dataset to the directory `out`, print the ingestion summary, and return `out`.

    `data` is a PyG `Data` or `HeteroData`, or a dict with the attribute names of a `Data`.
    `options` are those of `bpb ingest`. Options that take files, such as `edges`, `nodes` and
    `features`, also take arrays, tensors, SciPy matrices and data frames. Raises `ValueError` if
    `bpb ingest` fails.
    """
    if out is None:
        raise TypeError("ingest requires out, the output directory: ingest(data, out)")
    is_heterogeneous = hasattr(data, "edge_types")
    ingest_warnings = IngestWarnings()
    if data is not None and not is_heterogeneous:
        # A keyword replaces the attribute for the same input, which is then listed as skipped.
        inputs = [name for name in INPUT_ATTRIBUTES if name not in options]
        options = _extract_inputs(data, ingest_warnings, inputs) | options
    if options.get("edges") is None and not (is_heterogeneous and data.edge_types):
        raise TypeError("ingest requires edges: pass a Data with an edge_index, or edges=")
    parent = Path(out).absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    # The files go next to the dataset, because /tmp may be small or backed by memory.
    with tempfile.TemporaryDirectory(prefix=".bpb-input-", dir=parent) as scratch_directory:
        options = _save_inputs(options, Path(scratch_directory))
        if is_heterogeneous:
            options["from"] = _save_heterogeneous(data, Path(scratch_directory), ingest_warnings)
        flags = [_format_flag(name) for name in BOOLEAN_FLAGS if options.pop(name, False)]
        flags += [f"{_format_flag(name)}={value}" for name, value in format_options(options)]
        # A child process stays within its memory budget and can be interrupted immediately.
        command = [sys.executable, "-m", __package__, "ingest", *flags, "--", os.fspath(out)]
        process = subprocess.run(command, capture_output=True, text=True)
    stderr = process.stderr.replace(scratch_directory + os.sep, "")
    if process.returncode != 0:
        cause = stderr.split("\n\nUsage:")[0].strip()
        fallback = f"bpb ingest exited with status {process.returncode}"
        raise ValueError(cause.removeprefix("error: ") or fallback)
    print(process.stdout.replace(scratch_directory + os.sep, ""), end="", flush=True)
    _forward_stderr(stderr, ingest_warnings)
    ingest_warnings.emit()
    return Path(out)
