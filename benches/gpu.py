"""Compare GPU training from `bpb-train` and from Python with plain PyTorch.

Requires torch, PyG, NumPy and `bpb_gnn`. The script generates its own graph.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import (
    BPB,
    BPB_TRAIN,
    GRAPHS,
    PEERS_DIRECTORY,
    ROOT,
    print_header,
    print_row,
    run_command,
    run_for_report,
)

PEER_STEP_COUNT = 600
ACCURACY_STEP_COUNT = 200
# The flags of each job. `{cache_size}` is a fifth of the graph's size, and `{limit}` is two thirds
# of the default job's step memory.
JOBS = [
    "",
    "--threads 2",
    "--precision f32",
    "--precision bf16",
    "--batch-memory {limit}",
    "--device-cache {cache_size}",
    "--device-cache {cache_size} --threads 2",
    "--device-cache 0",
]
OTHER_JOBS = [
    "--model gcn",
    "--norm --residual",
    "--sampler labor",
    "--model gat",
    "--device-cache {cache_size} --device-share 0",
    "--device-cache {cache_size} --device-share 1",
    "--device-cache {cache_size} --pinned false",
]
BANDWIDTH_SCRIPT = """
import time, torch
host = torch.ones(1 << 28, dtype=torch.uint8).pin_memory()
device = host.cuda()
torch.cuda.synchronize()
start = time.perf_counter()
for _ in range(10):
    device.copy_(host, non_blocking=True)
torch.cuda.synchronize()
print(10 * host.nbytes / (time.perf_counter() - start))
"""


def run_training(dataset: Path, step_count: int, flags: str) -> dict[str, Any]:
    """Return a run's report, with its wall time in seconds."""
    start = time.perf_counter()
    report = run_for_report(BPB_TRAIN, dataset, "--max-steps", step_count, "--json", *flags.split())
    return report | {"seconds": time.perf_counter() - start}


def time_training(directory: Path, jobs: list[str], step_count: int, cache_size: str) -> None:
    copy_bytes_per_s = float(run_command(sys.executable, "-c", BANDWIDTH_SCRIPT))
    print(f"pinned copies reach {copy_bytes_per_s / 1e9:.1f} GB/s")
    script = PEERS_DIRECTORY / "resident_torch.py"
    peer_report = run_for_report(
        sys.executable, script, directory, "--device", "cuda", "--batches", PEER_STEP_COUNT
    )
    print_header(
        "Job", "ms a step", "Speed", "Step MiB", "Row hits", "Device's share", "Bus floor, ms"
    )
    print_row(
        "plain PyTorch",
        f"{peer_report['ms_per_batch']:.2f}",
        "",
        f"{peer_report['peak_step_mb']:.0f}",
        "",
        "",
        "",
    )
    limit = ""
    for job in jobs:
        flags = job.format(cache_size=cache_size, limit=limit)
        report = run_training(directory / "dataset", step_count, f"--device cuda --no-eval {flags}")
        limit = limit or f"{2 * report['peak_step_mb'] / 3:.0f}MiB"
        step_ms = report["ms_per_batch"]
        loader_stats = report["feeding"]
        print_row(
            f"`{flags}`" if flags else "default",
            f"{step_ms:.3f}",
            f"{peer_report['ms_per_batch'] / step_ms:.2f}x",
            f"{report['peak_step_mb']:.0f}",
            f"{loader_stats['row_hit_rate']:.2f}",
            f"{loader_stats['device_share']:.2f}",
            f"{1e3 * 2**20 * loader_stats['staged_mb_per_step'] / copy_bytes_per_s:.2f}",
        )


def time_training_externally(dataset: Path, step_count: int) -> None:
    counts = [step_count, 10 * step_count]
    short_seconds, long_seconds = (
        run_training(dataset, count, "--device cuda --no-eval")["seconds"] for count in counts
    )
    step_ms = 1e3 * (long_seconds - short_seconds) / (counts[1] - counts[0])
    print(
        f"external timing: {step_ms:.3f} ms a step; "
        f"{counts[0]} steps take {short_seconds:.1f} s in all"
    )


def compare_accuracy(dataset: Path) -> None:
    for flags in ["--device cuda", "--device cuda --precision bf16", "--device cpu"]:
        accuracy = run_training(dataset, ACCURACY_STEP_COUNT, flags)["test_accuracy"]
        print(f"test accuracy with {flags}: {accuracy:.4f}", flush=True)


def time_python(dataset: Path, cache_size: str) -> None:
    print_header("Python loader", "Loading, ms", "Training, ms")
    output = run_command(sys.executable, ROOT / "benches" / "python_loader.py", dataset, cache_size)
    for report in map(json.loads, output.splitlines()):
        print_row(report["loader"], report.get("load_ms", ""), report["train_ms"])


def main() -> None:
    names = ["train", "python", "outside", "accuracy", "others"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(names))
    parser.add_argument("--graph", choices=GRAPHS, default="products")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument(
        "--directory", type=Path, help="directory that caches the graph between runs"
    )
    args = parser.parse_args()
    sections = args.sections or names
    print(run_command("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"), end="")
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory = args.directory or Path(scratch_directory)
        dataset = directory / "dataset"
        shape, scale = GRAPHS[args.graph]
        if not dataset.exists():
            run_command(
                sys.executable,
                PEERS_DIRECTORY / "make_graph.py",
                shape,
                directory,
                "--scale",
                scale,
            )
            run_command(BPB, "ingest", dataset, "--from", directory)
        # Stored sources take a 32-bit id each, which is half of the input's pairs.
        sizes = [(directory / f"{name}.npy").stat().st_size for name in ("features", "edges")]
        cache_size = f"{(sizes[0] + sizes[1] // 2) // 5 >> 20}MiB"
        jobs = JOBS * ("train" in sections) + OTHER_JOBS * ("others" in sections)
        if jobs:
            time_training(directory, jobs, args.steps, cache_size)
        if "python" in sections:
            time_python(dataset, cache_size)
        if "outside" in sections:
            time_training_externally(dataset, args.steps)
        if "accuracy" in sections:
            compare_accuracy(dataset)


if __name__ == "__main__":
    main()
