"""Compare the Python loader with PyG's and with `bpb bench`. Requires `make wheel`."""

import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import (
    BPB,
    ROOT,
    Argument,
    build_peer_command,
    ensure_dataset,
    ensure_graph,
    print_header,
    print_row,
    run_command,
    run_for_report,
    run_sections,
    time_externally,
)

ROUND_COUNT = 3
LOADER_COMMAND = build_peer_command("pyg", "run_loaders.py")
CORA_FLAGS = "--fanouts 10,10 --hidden 64 --batch-size 64 --epochs 50 --lr 0.01 --weight-decay 5e-4"


def print_comparison(job: str, times: dict[str, list[float]]) -> None:
    pyg_median = statistics.median(times["PyG"])
    for name, samples in times.items():
        median = statistics.median(samples)
        time_range = f"{min(samples):.3g} to {max(samples):.3g}"
        print_row(job, name, f"{median:.3g}", time_range, f"{pyg_median / median:.1f}x")


def measure_products(directory: Path, _: Path) -> None:
    npy_directory = ensure_graph(directory, "products")
    source = ensure_dataset(directory, "products")
    bench_command: list[Argument] = [BPB, "bench", "--json", "--batches"]
    runs: dict[str, Callable[[], dict[str, Any]]] = {
        "PyG": lambda: run_for_report(
            *build_peer_command("pyg", "run_pyg.py"), npy_directory, "--mode", "load"
        ),
        "bpb_gnn": lambda: run_for_report(*LOADER_COMMAND, 3, source),
        "bpb bench": lambda: time_externally(bench_command, source, 576),
    }
    rounds = [
        {name: run_once()["ms_per_batch"] for name, run_once in runs.items()}
        for _ in range(ROUND_COUNT)
    ]
    print_header("Job", "Run by", "ms per batch", "Range", "Against PyG")
    print_comparison(
        "products", {name: [round_times[name] for round_times in rounds] for name in runs}
    )


def measure_cora(directory: Path, npy_directory: Path) -> None:
    source = directory / "cora.bpb"
    run_command(BPB, "ingest", source, "--from", npy_directory, "--normalize", "l1", "--overwrite")
    print_header("Job", "Run by", "ms per batch", "Range", "Against PyG")
    for batch_size in (64, 1024):
        times: dict[str, list[float]] = {"PyG": [], "bpb_gnn": []}
        for _ in range(ROUND_COUNT):
            for name, path in zip(times, (npy_directory, source), strict=True):
                report = run_for_report(
                    *LOADER_COMMAND, 1000, path, "--fanouts", "10,10", "--batch-size", batch_size
                )
                times[name].append(report["ms_per_batch"])
        print_comparison(f"Cora, batches of {batch_size}", times)
    training_flags: list[Argument] = [*CORA_FLAGS.split(), "--normalize", "l1", "--runs", 10]
    for name, options in (("PyG", []), ("bpb_gnn", [f"--dataset={source}"])):
        report = run_for_report(
            *build_peer_command("pyg", "accuracy_pyg.py"), npy_directory, *training_flags, *options
        )
        print(f"{name}: accuracy {100 * report['test_accuracy']:.1f} ± {100 * report['std']:.1f}")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT / "target" / "installed")
    run_sections(__doc__, {"products": measure_products, "cora": measure_cora}, "cora_directory")
