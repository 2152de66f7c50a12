"""Compare loading and training time with PyG's: benches/speed.py DIRECTORY

BPB prefetches batches, so it is timed externally, as a long run minus a short run.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from harness import (
    BPB,
    BPB_TRAIN,
    GRAPHS,
    WITH_STORES,
    Argument,
    build_peer_command,
    ensure_graph,
    print_header,
    print_row,
    run_command,
    run_for_report,
    time_externally,
)

# Each job has BPB's command, which ends with the flag for the step count, PyG's options, and the
# number of steps by which the long run exceeds the short run.
JOBS: dict[str, tuple[list[Argument], list[Argument], int]] = {
    "load": ([BPB, "bench", "--json", "--batches"], ["--mode", "load"], 600),
    "train": ([BPB_TRAIN, "--no-eval", "--json", "--max-steps"], [], 140),
    "train, no dropout": (
        [BPB_TRAIN, "--no-eval", "--json", "--dropout", 0, "--max-steps"],
        ["--dropout", 0],
        140,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for graphs and datasets")
    parser.add_argument("--graph", choices=GRAPHS, default="products")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        # This process runs under with-stores, which passed the cluster file as `directory`.
        command, _, step_count = JOBS[args.job]
        print(json.dumps(time_externally(command, args.directory, step_count)))
        return

    npy_directory = ensure_graph(args.directory, args.graph)
    dataset = args.directory / f"{args.graph}.bpb"
    run_command(BPB, "ingest", dataset, "--from", npy_directory, "--overwrite")
    print_header("Job", "Run by", "ms per batch", "Range", "Against PyG", "Rows", "Peak MiB")
    for job, (command, pyg_options, step_count) in JOBS.items():
        reports = defaultdict(list)
        for _ in range(args.rounds):
            reports["PyG"].append(
                run_for_report(
                    *build_peer_command("pyg", "run_pyg.py"), npy_directory, *pyg_options
                )
            )
            reports["embedded"].append(time_externally(command, dataset, step_count))
            job_command: list[Argument] = [sys.executable, __file__, "--job", job]
            reports["local store"].append(run_for_report(WITH_STORES, dataset, 1, *job_command))
        pyg_median = statistics.median(report["ms_per_batch"] for report in reports["PyG"])
        for name, rounds in reports.items():
            times = [report["ms_per_batch"] for report in rounds]
            median = statistics.median(times)
            time_range = f"{min(times):.1f} to {max(times):.1f}"
            row_count = rounds[0]["rows_per_batch"]
            peak_mib = max(report["peak_rss_mb"] for report in rounds)
            print_row(
                job,
                name,
                f"{median:.1f}",
                time_range,
                f"{pyg_median / median:.1f}x",
                f"{row_count:,.0f}",
                peak_mib,
            )


if __name__ == "__main__":
    main()
