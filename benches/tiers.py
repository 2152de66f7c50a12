"""Time training from disk on the papers graph: benches/tiers.py DIRECTORY

Runs with a memory limit start from a cold page cache, which requires root. Measuring the disk's raw
throughput requires fio.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import (
    BPB,
    BPB_TRAIN,
    WITH_MEMORY_LIMIT,
    Argument,
    build_peer_command,
    ensure_dataset,
    ensure_graph,
    print_header,
    print_row,
    run_command,
    run_for_report,
    time_externally,
)

TWO_EPOCH_STEP_COUNT = 168
RUNS: dict[str, tuple[list[Argument], list[Argument]]] = {
    # This run has a memory limit too, so that its short and long runs both start from a cold page
    # cache.
    "all in memory": ([WITH_MEMORY_LIMIT, "16G"], []),
    "capped at 3 GiB, --dram 1536MiB": ([WITH_MEMORY_LIMIT, "3G"], ["--dram", "1536MiB"]),
}


def measure_graphbolt(npy_directory: Path) -> dict[str, Any]:
    command = [
        *build_peer_command("dgl", "run_graphbolt.py"),
        npy_directory,
        "--features",
        "mmap",
        "--batches",
    ]
    # GraphBolt's first run converts the edges, which would exceed the memory limit.
    run_command(*command, 1)
    return run_for_report(WITH_MEMORY_LIMIT, "4G", *command, 25)


def time_training(npy_directory: Path, dataset: Path, round_count: int) -> None:
    reports = defaultdict(list)
    for _ in range(round_count):
        for name, (limit_prefix, options) in RUNS.items():
            command = [*limit_prefix, BPB_TRAIN, *options, "--no-eval", "--json", "--max-steps"]
            reports[name].append(time_externally(command, dataset, TWO_EPOCH_STEP_COUNT))
    command = [WITH_MEMORY_LIMIT, "2G", BPB_TRAIN, dataset, "--no-eval", "--json", "--epochs", 2]
    reports["capped at 2 GiB, default --dram"].append(run_for_report(*command))
    reports["GraphBolt, capped at 4 GiB"].append(measure_graphbolt(npy_directory))

    print_header("Training", "ms per batch", "Range", "By its own clock", "Ratio", "Peak MiB")
    in_memory_ms = statistics.median(report["ms_per_batch"] for report in reports["all in memory"])
    for name, runs in reports.items():
        times = [report["ms_per_batch"] for report in runs]
        median = statistics.median(times)
        time_range = f"{min(times):.0f} to {max(times):.0f}"
        reported_ms = statistics.median(
            report.get("reported_ms_per_batch", median) for report in runs
        )
        ratio = f"{median / in_memory_ms:.2f}x"
        peak_mib = runs[0]["peak_rss_mb"]
        print_row(name, f"{median:.0f}", time_range, f"{reported_ms:.0f}", ratio, peak_mib)


def time_reads(npy_directory: Path, dataset: Path) -> None:
    """Compare the read throughput of disk-bound loading with fio's at the same request size."""
    print_header("Loading", "Reads per second", "KiB each", "MiB per second", "fio's", "Share")
    for dram in ["1536MiB", "900MiB"]:
        command: list[Argument] = [
            BPB,
            "bench",
            dataset,
            "--batches",
            TWO_EPOCH_STEP_COUNT,
            "--dram",
            dram,
        ]
        stats = run_for_report(WITH_MEMORY_LIMIT, "3G", *command, "--json")["storage"]
        requests = stats["disk_requests"]
        seconds = stats["disk_busy_ms"] / 1e3
        read_kib = stats["disk_bytes"] / requests / 1024
        mib_per_s = stats["disk_bytes"] / seconds / 2**20
        fio_flags = (
            f"--name=reads --readonly --direct=1 --rw=randread --bs={4 * round(read_kib / 4)}k"
        )
        fio_flags += (
            " --ioengine=io_uring --iodepth=128 --runtime=10 --time_based --output-format=json"
        )
        fio_report = json.loads(
            run_command("fio", *fio_flags.split(), f"--filename={npy_directory / 'features.npy'}")
        )
        fio_mib_per_s = fio_report["jobs"][0]["read"]["bw_bytes"] / 2**20
        rates = [
            f"{value:,.0f}" for value in (requests / seconds, read_kib, mib_per_s, fio_mib_per_s)
        ]
        print_row(f"--dram {dram}", *rates, f"{mib_per_s / fio_mib_per_s:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for graphs and datasets")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    npy_directory = ensure_graph(args.directory, "papers")
    dataset = ensure_dataset(args.directory, "papers")
    time_training(npy_directory, dataset, args.rounds)
    print()
    time_reads(npy_directory, dataset)


if __name__ == "__main__":
    main()
