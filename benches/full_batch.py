"""Measure full-batch training against DGL, and without pipelining or balancing. Requires root."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accuracy import OPTIMIZER_FLAGS, summarize_seeds
from cluster import build_host_command, wait_for_ranks
from harness import (
    BPB,
    BPB_TRAIN,
    PEERS_DIRECTORY,
    Argument,
    build_peer_command,
    ensure_dataset,
    ensure_graph,
    print_header,
    print_row,
    run_command,
    run_for_report,
    run_sections,
)

TRAIN_COMMAND: list[Argument] = [
    BPB_TRAIN,
    *"--full-batch --model gcn --layers 3 --hidden 256 --dropout 0.5 --json".split(),
]
# A cgroup limits each rank to this fraction of a core in each period.
RANK_CPU_FRACTION = 0.45
CPU_PERIOD_US = 5000


def run_ranks(
    prefixes: list[list[str]], address: str, *command: Argument, isolate_network: bool = False
) -> dict[str, Any]:
    """Run `command` as one rank per item of `prefixes`, and return rank 0's report.

    With `isolate_network`, network threads are pinned to core 1 and all other threads to core 0.
    """
    rendezvous = [f"WORLD_SIZE={len(prefixes)}", f"MASTER_ADDR={address}", "MASTER_PORT=29500"]
    arguments = ["BPB_SECRET=bench", *rendezvous, *map(str, command), "--threads", "1", "--no-eval"]
    pipe = subprocess.PIPE
    ranks = [
        subprocess.Popen(
            [*prefix, "env", f"RANK={rank}", *arguments], stdout=pipe, stderr=pipe, text=True
        )
        for rank, prefix in enumerate(prefixes)
    ]
    if isolate_network:
        time.sleep(2)
        for thread in (path for rank in ranks for path in Path(f"/proc/{rank.pid}/task").iterdir()):
            os.sched_setaffinity(
                int(thread.name), [int("network" in (thread / "comm").read_text())]
            )
    return wait_for_ranks(ranks)[0]


def measure_speed(directory: Path, _: Path) -> None:
    """Compare epoch times with DGL's. Neither side prefetches, so the reported times are valid."""
    npy_directory = ensure_graph(directory, "small")
    source = ensure_dataset(directory, "small")
    dgl_command: list[Argument] = [
        *build_peer_command("dgl", "full_batch_dgl.py"),
        npy_directory,
        "--batches",
        4,
    ]
    commands: dict[str, list[Argument]] = {
        "DGL": dgl_command,
        "BPB": [*TRAIN_COMMAND, source, "--epochs", 13, "--no-eval"],
        "BPB, evaluating too": [*TRAIN_COMMAND, source, "--epochs", 7],
        "BPB, GraphSAGE": [*TRAIN_COMMAND, source, "--epochs", 7, "--no-eval", "--model", "sage"],
        "BPB, GAT": [*TRAIN_COMMAND, source, "--epochs", 5, "--no-eval", "--model", "gat"],
    }
    reports = {name: run_for_report(*command) for name, command in commands.items()}
    print_header("Run by", "ms an epoch", "Against DGL", "Peak MiB")
    for name, report in reports.items():
        ratio = reports["DGL"]["ms_per_batch"] / report["ms_per_batch"]
        print_row(name, f"{report['ms_per_batch']:,.0f}", f"{ratio:.1f}x", report["peak_rss_mb"])


def measure_accuracy(directory: Path, data_directory: Path) -> None:
    print_header("Graph", "GCN")
    for name in ("cora", "citeseer"):
        source = directory / f"{name}.bpb"
        run_command(
            BPB,
            "ingest",
            source,
            "--from",
            data_directory / name,
            "--normalize",
            "l1",
            "--overwrite",
        )
        training_flags = f"--full-batch --model gcn --hidden 16 {OPTIMIZER_FLAGS} --json".split()
        print_row(name, summarize_seeds(BPB_TRAIN, source, *training_flags, "--seed", "SEED"))


def measure_pipeline(directory: Path, _: Path) -> None:
    """Measure pipelining on two hosts, at a rate where communication takes as long as compute."""
    source = ensure_dataset(directory, "small")

    def run_training(rate: str, is_pipelined: bool, isolate_network: bool) -> dict[str, Any]:
        hosts = [build_host_command(host, "taskset", "-c", host) for host in range(2)]
        options: list[Argument] = [
            "--epochs",
            7,
            "--balance=false",
            f"--pipeline={is_pipelined}".lower(),
        ]
        run_command(PEERS_DIRECTORY / "hosts.sh", "up", len(hosts), rate)
        try:
            return run_ranks(
                hosts,
                "10.77.0.1",
                *TRAIN_COMMAND,
                source,
                *options,
                isolate_network=isolate_network,
            )
        finally:
            run_command(PEERS_DIRECTORY / "hosts.sh", "down", len(hosts))

    print_header("Packets' core", "Mbit/s", "Pipeline", "ms a step", "Compute", "Waiting", "Hidden")
    for cores, isolate_network in (("their own", True), ("the rank's", False)):
        unlimited = run_training("100gbit", False, isolate_network)
        rate = round(
            8389 * unlimited["sent_mb_per_step"] / 2 / max(unlimited["compute_ms_by_rank"])
        )
        sequential, pipelined = (
            run_training(f"{rate}mbit", is_pipelined, isolate_network)
            for is_pipelined in (False, True)
        )
        hidden_fraction = (
            sequential["ms_per_batch"] - pipelined["ms_per_batch"]
        ) / statistics.mean(sequential["waiting_ms_by_rank"])
        print_row(
            cores,
            rate,
            "off",
            f"{sequential['ms_per_batch']:.0f}",
            *format_mean_times(sequential),
            "",
        )
        print_row(
            cores,
            rate,
            "on",
            f"{pipelined['ms_per_batch']:.0f}",
            *format_mean_times(pipelined),
            f"{hidden_fraction:.0%}",
        )


def format_mean_times(report: dict[str, Any]) -> list[str]:
    return [
        f"{statistics.mean(report[f'{kind}_ms_by_rank']):.0f}" for kind in ("compute", "waiting")
    ]


@contextmanager
def limit_cpu(cpu_fractions: list[float]) -> Iterator[list[list[str]]]:
    """Yield, for each of `cpu_fractions`, a command prefix that applies that CPU limit."""
    root = Path("/sys/fs/cgroup")
    with ExitStack() as stack:
        prefixes = []
        for rank, cpu_fraction in enumerate(cpu_fractions):
            cgroup = (root / "cpu" if (root / "cpu").is_dir() else root) / f"bpb-rank-{rank}"
            cgroup.mkdir()
            stack.callback(cgroup.rmdir)
            if (cgroup / "cpu.max").exists():
                (cgroup / "cpu.max").write_text(
                    f"{cpu_fraction * CPU_PERIOD_US:.0f} {CPU_PERIOD_US}"
                )
            else:
                (cgroup / "cpu.cfs_period_us").write_text(str(CPU_PERIOD_US))
                (cgroup / "cpu.cfs_quota_us").write_text(f"{cpu_fraction * CPU_PERIOD_US:.0f}")
            prefixes.append(["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(cgroup)])
        yield prefixes


def measure_balance(directory: Path, data_directory: Path) -> None:
    """Measure load balancing on four ranks, each limited to a fraction of a core."""
    print_header(
        "Graph", "Ranks", "Balancing", "Pieces", "Compute, ms", "Furthest from the mean", "Step"
    )
    for name, edges in (("dblp", "dblp-2010.tsv.gz"), ("epinions", "soc-Epinions1.txt.gz")):
        source = directory / f"{name}.bpb"
        if not source.exists():
            run_command(
                *build_peer_command("pyg", "label_edges.py"),
                data_directory / "snap" / edges,
                directory / name,
            )
            run_command(BPB, "ingest", source, "--from", directory / name, "--undirected")
        for label, first_rank_speed in (("alike", 1.0), ("one at half speed", 0.5)):
            for balance_flag, epochs in (("false", 4), ("true", 20)):
                with limit_cpu(
                    [first_rank_speed * RANK_CPU_FRACTION] + [RANK_CPU_FRACTION] * 3
                ) as prefixes:
                    limits: list[Argument] = ["--epochs", epochs, f"--balance={balance_flag}"]
                    report = run_ranks(prefixes, "127.0.0.1", *TRAIN_COMMAND, source, *limits)
                times = report["compute_ms_by_rank"]
                max_deviation = max(abs(time / statistics.mean(times) - 1) for time in times)
                step_ms = max(map(sum, zip(times, report["waiting_ms_by_rank"], strict=True)))
                cells = [report["pieces_by_rank"], [round(time) for time in times]]
                print_row(
                    name, label, balance_flag, *cells, f"{max_deviation:.1%}", f"{step_ms:.0f}"
                )


if __name__ == "__main__":
    run_sections(
        __doc__,
        {
            "speed": measure_speed,
            "accuracy": measure_accuracy,
            "pipeline": measure_pipeline,
            "balance": measure_balance,
        },
        "data",
    )
