"""Measure the batching modes, orders and samplers: benches/batching.py DIRECTORY [SECTION...]

The datasets are DIRECTORY/NAME.bpb; docs/performance.md explains how to create the public ones. A
missing dataset is skipped.
"""

import statistics
from pathlib import Path

from harness import (
    BPB,
    BPB_TRAIN,
    GRAPHS,
    Argument,
    build_peer_command,
    ensure_dataset,
    ensure_graph,
    print_header,
    print_row,
    run_for_report,
    run_sections,
    time_externally,
)

VARIANTS = {
    "plain": "--batching count",
    "balanced": "",
    "proximity": "--order proximity",
    "labor": "--sampler labor",
    "block": "--sampler block",
}


def is_available(directory: Path, name: str) -> bool:
    return name in GRAPHS or (directory / f"{name}.bpb").exists()


def measure_balance(directory: Path) -> None:
    print_header("Graph", "Fanouts", "Batching", "rows_cv", "Peak step MiB", "Planning's share")
    sampled = [(name, "15,10,5") for name in ["medium", "dblp", "epinions"]]
    for name, fanouts in [*sampled, ("epinions", "-1,-1")]:
        if not is_available(directory, name):
            continue
        for batching in ["count", "balanced"]:
            options = f"--fanouts={fanouts} --batch-size 256 --batching {batching} --json".split()
            # Stop before the end of the epoch: the short last batch of `count` would inflate its
            # rows_cv.
            bench_report = run_for_report(
                BPB, "bench", ensure_dataset(directory, name), *options, "--batches", 280
            )
            report = run_for_report(
                BPB_TRAIN, ensure_dataset(directory, name), *options, "--no-eval", "--epochs", 1
            )
            planning_fraction = f"{report['stages']['planning_ms'] / report['ms_per_batch']:.1%}"
            print_row(
                name,
                fanouts,
                batching,
                f"{bench_report['rows_cv']:.2%}",
                report["peak_step_mb"],
                planning_fraction,
            )


def measure_memory(directory: Path) -> None:
    print_header(
        "--batch-memory", "ms per step", "Parts", "Peak step MiB", "Peak resident MiB", "Loss"
    )
    command: list[Argument] = [
        BPB_TRAIN,
        ensure_dataset(directory, "products"),
        "--no-eval",
        "--json",
    ]
    limit_flags: list[Argument] = []
    for _ in range(2):
        report = run_for_report(*command, "--max-steps", 70, *limit_flags)
        cells = [report[key] for key in ["parts_per_batch", "peak_step_mb", "peak_rss_mb"]]
        print_row(
            limit_flags[1] if limit_flags else "none",
            f"{report['ms_per_batch']:.0f}",
            *cells,
            f"{report['last_loss']:.4f}",
        )
        limit_flags = ["--batch-memory", f"{report['peak_step_mb'] / 2:.0f}MiB"]


def measure_labor(directory: Path) -> None:
    print_header("Job", "GraphBolt, ms", "BPB, ms", "Ratio", "GraphBolt's rows", "BPB's")
    options: list[Argument] = ["--sampler", "labor", "--json"]
    jobs: list[tuple[str, list[Argument], int]] = [
        ("load", [BPB, "bench", *options, "--batches"], 400),
        ("train", [BPB_TRAIN, *options, "--no-eval", "--max-steps"], 80),
    ]
    for mode, command, step_count in jobs:
        script = [
            *build_peer_command("dgl", "run_graphbolt.py"),
            ensure_graph(directory, "products"),
        ]
        peer_report = run_for_report(*script, "--sampler", "labor", "--mode", mode)
        bpb_report = time_externally(command, ensure_dataset(directory, "products"), step_count)
        times = [report["ms_per_batch"] for report in (peer_report, bpb_report)]
        rows = [f"{report['rows_per_batch']:,.0f}" for report in (peer_report, bpb_report)]
        print_row(mode, times[0], f"{times[1]:.1f}", f"{times[0] / times[1]:.1f}x", *rows)


def measure_disk(directory: Path) -> None:
    """Measure disk reads in the second and third epochs, with about 10% of the row bytes cached."""
    print_header("Options", "Units per seed", "Reads per seed", "KiB per seed", "Cache MiB")
    for options in ["", *list(VARIANTS.values())[2:], "--order proximity --sequences 1"]:
        command: list[Argument] = [
            BPB,
            "bench",
            ensure_dataset(directory, "papers"),
            "--dram",
            "1400MiB",
        ]
        command += options.split()
        short_run, long_run = (
            run_for_report(*command, "--json", "--batches", batch_count)["storage"]
            for batch_count in (84, 252)
        )
        keys = {"disk_units": 1, "disk_requests": 1, "disk_bytes": 1024}
        cells = [
            f"{(long_run[key] - short_run[key]) / unit / 168 / 1024:.1f}"
            for key, unit in keys.items()
        ]
        print_row(options or "none", *cells, long_run["memory_bytes"]["cache"] >> 20)


def measure_block(directory: Path) -> None:
    print_header("Sampler", "Epochs", "Training seconds", "Validation accuracy")
    for sampler, epochs in [("neighbor", 10), ("block", 5)]:
        options: list[Argument] = ["--sampler", sampler, "--epochs", epochs, "--json"]
        report = run_for_report(BPB_TRAIN, ensure_dataset(directory, "medium"), *options)
        seconds = report["steps"] * report["ms_per_batch"] / 1e3
        print_row(sampler, epochs, f"{seconds:.0f}", f"{report['valid_accuracy']:.2%}")


def measure_accuracy(directory: Path) -> None:
    print_header("Graph", *VARIANTS)
    # At a learning rate of 0.01, amazon_photo's unscaled features make some runs diverge with any
    # batching.
    for name, epochs, learning_rate in [
        ("amazon_photo", 30, 0.003),
        ("coauthor_cs", 4, 0.01),
        ("small", 15, 0.01),
    ]:
        if not is_available(directory, name):
            continue
        training_flags = (
            f"--fanouts 10,10 --hidden 64 --epochs {epochs} --lr {learning_rate} --json"
        )
        command: list[Argument] = [
            BPB_TRAIN,
            ensure_dataset(directory, name),
            *training_flags.split(),
        ]
        cells = []
        for options in VARIANTS.values():
            reports = [
                run_for_report(*command, *options.split(), "--seed", seed) for seed in range(5)
            ]
            cells.append(
                f"{100 * statistics.mean(report['test_accuracy'] for report in reports):.1f}"
            )
        print_row(name, *cells)


if __name__ == "__main__":
    run_sections(
        __doc__,
        {
            "balance": measure_balance,
            "memory": measure_memory,
            "labor": measure_labor,
            "disk": measure_disk,
            "block": measure_block,
            "accuracy": measure_accuracy,
        },
    )
