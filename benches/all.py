"""Rerun every comparison with a peer, and rewrite the performance page's table and plot.

This builds BPB, installs the peers and generates the graphs. The `hosts` and `disk` jobs require
root.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import cluster
import full_batch
import speed
import tiers
import typed
from features import run_stores, time_command
from harness import (
    BPB,
    BPB_TRAIN,
    ROOT,
    WITH_MEMORY_LIMIT,
    Argument,
    build_peer_command,
    ensure_dataset,
    ensure_graph,
    run_command,
    run_for_report,
    time_externally,
)
from plot import Comparison, render_plot

PERFORMANCE_PAGE = ROOT / "docs" / "performance.md"
TABLE_PATTERN = re.compile(r"(<!-- benches/all.py -->\n).*?(<!-- end -->)", re.DOTALL)
# Maps each script that `--details` runs to whether it reads the public graphs.
DETAIL_SCRIPTS = {
    "features": False,
    "cluster": False,
    "batching": False,
    "ingest": False,
    "tiers": False,
}
DETAIL_SCRIPTS |= {"full_batch": True, "models": True, "typed": True}

# Each item is a label, the peer's name, the time unit, the peer's time and BPB's time.
Timings = Iterator[tuple[str, str, str, float, float]]


def read_ms_per_batch(*command: Argument) -> float:
    return float(run_for_report(*command)["ms_per_batch"])


def measure_ms_per_batch(command: list[Argument], source: Path, step_count: int) -> float:
    return float(time_externally(command, source, step_count)["ms_per_batch"])


def time_loading(directory: Path) -> Timings:
    npy_directory = ensure_graph(directory, "products")
    source = ensure_dataset(directory, "products")
    command, options, step_count = speed.JOBS["load"]
    pyg_time = read_ms_per_batch(*build_peer_command("pyg", "run_pyg.py"), npy_directory, *options)
    yield (
        "Load a batch of products",
        "PyG",
        "ms",
        pyg_time,
        measure_ms_per_batch(command, source, step_count),
    )
    with run_stores(source, 1) as cluster_file:
        yield (
            "the same, from a local store",
            "PyG",
            "ms",
            pyg_time,
            measure_ms_per_batch(command, Path(cluster_file), step_count),
        )
    yield (
        "the same, from Python",
        "PyG",
        "ms",
        pyg_time,
        read_ms_per_batch(*build_peer_command("pyg", "run_loaders.py"), 2, source),
    )


def time_training(directory: Path) -> Timings:
    npy_directory = ensure_graph(directory, "products")
    source = ensure_dataset(directory, "products")
    for job, name in ("train", "Train a GraphSAGE step"), ("train, no dropout", "without dropout"):
        command, options, step_count = speed.JOBS[job]
        pyg_time = read_ms_per_batch(
            *build_peer_command("pyg", "run_pyg.py"), npy_directory, *options
        )
        yield name, "PyG", "ms", pyg_time, measure_ms_per_batch(command, source, step_count // 2)


def time_models(directory: Path) -> Timings:
    npy_directory = ensure_graph(directory, "products")
    source = ensure_dataset(directory, "products")
    step_flags: list[Argument] = ["--no-eval", "--json", "--max-steps"]
    pyg_time = read_ms_per_batch(
        *build_peer_command("pyg", "run_pyg.py"), npy_directory, "--model", "gat", "--batches", 6
    )
    yield (
        "Train a GAT step",
        "PyG",
        "ms",
        pyg_time,
        measure_ms_per_batch([BPB_TRAIN, "--model=gat", *step_flags], source, 40),
    )
    graphbolt_time = read_ms_per_batch(
        *build_peer_command("dgl", "run_graphbolt.py"), npy_directory, "--sampler", "labor"
    )
    bpb_time = measure_ms_per_batch([BPB_TRAIN, "--sampler=labor", *step_flags], source, 70)
    yield "Train a step with LABOR", "GraphBolt", "ms", graphbolt_time, bpb_time
    output_directory = directory / "run"
    logits = directory / "logits.npy"
    run_command(BPB_TRAIN, source, *step_flags, 5, "--out", output_directory, "--overwrite")
    bpb_time = time_command(
        BPB_TRAIN,
        "predict",
        source,
        "--model-dir",
        output_directory,
        "--output",
        logits,
        "--logits",
    )
    pyg_time = run_for_report(
        *build_peer_command("pyg", "infer_pyg.py"),
        npy_directory,
        output_directory / "model.safetensors",
        logits,
    )["seconds"]
    yield "Predict for every node", "PyG", "s", pyg_time, bpb_time


def time_heterogeneous(directory: Path) -> Timings:
    script = build_peer_command("pyg", "typed_pyg.py")
    source = typed.ensure_shop_dataset(directory)
    for job in ("typed", "link", "temporal"):
        times = (
            read_ms_per_batch(*script, job),
            read_ms_per_batch(*script, job, "--dataset", source),
        )
        batch_kind = "heterogeneous" if job == "typed" else job
        yield f"Load a {batch_kind} batch from Python", "PyG", "ms", *times


def time_full_batch(directory: Path) -> Timings:
    dgl_time = read_ms_per_batch(
        *build_peer_command("dgl", "full_batch_dgl.py"),
        ensure_graph(directory, "small"),
        "--batches",
        4,
    )
    bpb_time = read_ms_per_batch(
        *full_batch.TRAIN_COMMAND, ensure_dataset(directory, "small"), "--epochs", 10, "--no-eval"
    )
    yield "Train a full-batch GCN epoch of small", "DGL", "ms", dgl_time, bpb_time


def time_ingestion(directory: Path) -> Timings:
    npy_directory = ensure_graph(directory, "medium")
    shutil.rmtree(npy_directory / "peer_dgl_4", ignore_errors=True)
    dgl_time = run_for_report(
        *build_peer_command("dgl", "partition_dgl.py"), npy_directory, "--parts", 4
    )["seconds"]
    bpb_time = time_command(
        BPB, "ingest", directory / "medium.bpb", "--from", npy_directory, "--overwrite"
    )
    yield "Ingest and partition medium", "DGL", "s", dgl_time, bpb_time


def time_cluster(directory: Path) -> Timings:
    for job, rate in ("train", "100mbit"), ("train", "1gbit"), ("load", "1gbit"):
        dgl_report = cluster.measure_distdgl(directory, job, rate)
        with cluster.run_cluster(ensure_dataset(directory, "medium"), rate) as running_cluster:
            bpb_report = running_cluster.measure_job(job)
        name = f"{job.title()} 1,024 seeds on four hosts at {cluster.RATE_LABELS[rate]}"
        yield (
            name,
            "DistDGL",
            "ms",
            1024e3 / dgl_report["seeds_per_s"],
            1024e3 / bpb_report["seeds_per_s"],
        )


def time_from_disk(directory: Path) -> Timings:
    command: list[Argument] = [
        WITH_MEMORY_LIMIT,
        "3G",
        BPB_TRAIN,
        "--dram=1536MiB",
        "--no-eval",
        "--json",
    ]
    bpb_time = measure_ms_per_batch(
        [*command, "--max-steps"], ensure_dataset(directory, "papers"), tiers.TWO_EPOCH_STEP_COUNT
    )
    graphbolt_time = tiers.measure_graphbolt(ensure_graph(directory, "papers"))["ms_per_batch"]
    yield (
        "Train a step of papers in 3 GiB; the peer has 4",
        "GraphBolt",
        "ms",
        graphbolt_time,
        bpb_time,
    )


JOBS: dict[str, Callable[[Path], Timings]] = {
    "load": time_loading,
    "train": time_training,
    "models": time_models,
    "types": time_heterogeneous,
    "whole": time_full_batch,
    "ingest": time_ingestion,
    "hosts": time_cluster,
    "disk": time_from_disk,
}


def describe_hardware() -> str:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["a processor"]
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model[0]}, with {gibibytes:.0f} GiB"


def format_median_and_range(values: list[float], unit: str) -> str:
    low, median, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
        for value in (min(values), statistics.median(values), max(values))
    )
    return f"{median}{unit}" + f" ({low} to {high})" * (len(values) > 1)


def format_table(comparisons: list[Comparison]) -> str:
    lines = [
        f"On {describe_hardware()}.\n",
        "| Job | Baseline | Baseline time | BPB time | Ratio | Runs | `--jobs` |",
    ]
    lines.append("|---" * 7 + "|")
    for comparison in comparisons:
        times = (
            format_median_and_range(values, f" {comparison.unit}")
            for values in (comparison.theirs, comparison.ours)
        )
        cells = [
            comparison.name,
            comparison.peer,
            *times,
            format_median_and_range(comparison.ratios, "x"),
            str(len(comparison.ours)),
        ]
        lines.append(f"| {' | '.join(cells)} | {comparison.job} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for graphs, datasets and results")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS), help="jobs to rerun")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--details", action="store_true", help="also write DIRECTORY/details.md")
    parser.add_argument("--data", type=Path, help="directory of the public graphs, for --details")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    run_command("make", "-C", ROOT, "build", "wheel")
    os.environ["PYTHONPATH"] = str(ROOT / "target" / "installed")
    for job in args.jobs:
        comparisons: dict[str, Comparison] = {}
        for _ in range(args.rounds):
            for name, peer_name, unit, peer_time, bpb_time in JOBS[job](args.directory):
                comparison = comparisons.setdefault(
                    name, Comparison(job, name, peer_name, unit, [], [])
                )
                comparison.theirs.append(peer_time)
                comparison.ours.append(bpb_time)
                print(f"{name}: {peer_name} {peer_time:.1f} {unit}, BPB {bpb_time:.1f}", flush=True)
        (args.directory / f"{job}.json").write_text(json.dumps([*map(vars, comparisons.values())]))

    result_paths = [path for job in JOBS if (path := args.directory / f"{job}.json").exists()]
    results = [
        Comparison(**fields) for path in result_paths for fields in json.loads(path.read_text())
    ]
    text = format_table(results)
    print(text)
    if len(result_paths) == len(JOBS):
        PERFORMANCE_PAGE.write_text(
            TABLE_PATTERN.sub(
                lambda match: match[1] + text + match[2], PERFORMANCE_PAGE.read_text()
            )
        )
        PERFORMANCE_PAGE.with_suffix(".svg").write_text(render_plot(results))
    if args.details:
        with (args.directory / "details.md").open("w") as details:
            for script, reads_data in DETAIL_SCRIPTS.items():
                if args.data or not reads_data:
                    paths = [args.directory, args.data][: 1 + reads_data]
                    tables = run_command(sys.executable, ROOT / "benches" / f"{script}.py", *paths)
                    print(f"## benches/{script}.py\n\n{tables}", file=details, flush=True)


if __name__ == "__main__":
    main()
