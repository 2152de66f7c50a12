"""Shared benchmark code: running BPB and the peer systems, creating graphs, printing tables."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PEERS_DIRECTORY = ROOT / "benches" / "peers"
BPB = ROOT / "target" / "release" / "bpb"
BPB_TRAIN = BPB.with_name("bpb-train")
WITH_STORES = ROOT / "scripts" / "with-stores"
WITH_MEMORY_LIMIT = ROOT / "benches" / "with-memory-limit"
SHORT_RUN_STEP_COUNT = 10
# Maps each graph's name to its shape and to its fraction of the public graph's node count.
GRAPHS = {
    "small": ("products", 0.1),
    "medium": ("products", 0.4),
    "products": ("products", 1.0),
    "papers": ("papers", 0.07),
}

Argument = str | int | float | Path


def run_command(*command: Argument) -> str:
    """Run `command` and return its stdout. If it fails, exit with its stderr."""
    process = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True
    )
    if process.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stderr}")
    return process.stdout


def run_for_report(*command: Argument) -> dict[str, Any]:
    """Run `command` and return the JSON object on the last line of its stdout."""
    report: dict[str, Any] = json.loads(run_command(*command).splitlines()[-1])
    return report


def time_externally(command: list[Argument], source: Path, step_count: int) -> dict[str, Any]:
    """Time `step_count` steps as the wall time of a long run minus that of a short run.

    `command` must end with the flag that sets the number of steps. The result is the long run's
    report, with `ms_per_batch` replaced and its original value in `reported_ms_per_batch`.
    """
    seconds = []
    # The first run is a warm-up: the first access to long-unused memory can be much slower.
    for count in (1, SHORT_RUN_STEP_COUNT, SHORT_RUN_STEP_COUNT + step_count):
        start = time.perf_counter()
        report = run_for_report(*command, count, source)
        seconds.append(time.perf_counter() - start)
    external_ms = 1e3 * (seconds[2] - seconds[1]) / step_count
    return report | {"ms_per_batch": external_ms, "reported_ms_per_batch": report["ms_per_batch"]}


def build_peer_command(environment: str, script: str) -> list[Argument]:
    """Return the command that runs `script` in the peer `environment`, "pyg" or "dgl"."""
    return [PEERS_DIRECTORY / "peer", environment, PEERS_DIRECTORY / script]


def ensure_graph(directory: Path, name: str) -> Path:
    """Return the npy directory of the benchmark graph `name`, generating it on first use."""
    if not (directory / name / "test.npy").exists():
        shape, scale = GRAPHS[name]
        run_command(
            *build_peer_command("pyg", "make_graph.py"), shape, directory / name, "--scale", scale
        )
    return directory / name


def ensure_dataset(directory: Path, name: str) -> Path:
    """Return the dataset of the benchmark graph `name`, ingesting it on first use."""
    path = directory / f"{name}.bpb"
    if not path.exists():
        if name not in GRAPHS:
            sys.exit(f"{path} is missing: docs/performance.md explains how to create it")
        run_command(BPB, "ingest", path, "--from", ensure_graph(directory, name))
    return path


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    """Print `cells` as the header of a Markdown table."""
    print_row(*cells)
    print("|---" * len(cells) + "|")


def run_sections(
    description: str,
    sections: dict[str, Callable[..., None]],
    *path_names: str,
    with_scratch: bool = False,
) -> None:
    """Run the `sections` that the command line names, or all of them.

    Each section receives the benchmark directory, the command-line paths named by `path_names` and,
    if `with_scratch` is true, a temporary directory.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", type=Path, help="directory for graphs and datasets")
    for path_name in path_names:
        parser.add_argument(path_name, type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    args = parser.parse_args()
    for name in args.sections or sections:
        with tempfile.TemporaryDirectory(dir=args.directory) as scratch_directory:
            paths = [getattr(args, path_name) for path_name in ("directory", *path_names)]
            sections[name](*paths, *[Path(scratch_directory)] * with_scratch)
        print()
