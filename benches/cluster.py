"""Compare four stores and four trainers with DistDGL on rate-limited test hosts. Requires root."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Any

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

HOST_COUNT = 4
PORT = 7700
# The group id of the stores, by which nftables distinguishes their packets from the trainers'.
STORE_GROUP = 7700
BPB_STORE = BPB.with_name("bpb-store")
COMMANDS: dict[str, list[Argument]] = {
    "train": [BPB_TRAIN, "--no-eval", "--json", "--max-steps"],
    "load": [BPB, "bench", "--json", "--batches"],
}
# The step counts of a short run and a long run. An epoch of the medium graph has 20 steps.
STEP_COUNTS = {"train": (20, 80), "load": (20, 220)}
SLOW_LINK_STEP_COUNTS = (10, 50)
RATE_LABELS = {"100mbit": "100 Mbit/s", "1gbit": "1 Gbit/s"}


def read_sent_bytes() -> int:
    """Return the total bytes that the test hosts have sent."""
    return int(run_command(PEERS_DIRECTORY / "hosts.sh", "sent", HOST_COUNT))


def build_host_command(host: int, *command: Argument) -> list[str]:
    """Return `command` wrapped to run in the network namespace of `host`."""
    return ["ip", "netns", "exec", f"host{host}", *map(str, command)]


@dataclass
class Cluster:
    """Running stores, with the time and the network bytes that their start-up copying took."""

    file: Path
    stores: list[subprocess.Popen[bytes]]
    copy_seconds: float
    copy_bytes: int

    def start_ranks(
        self, job: str, step_count: int, *options: Argument
    ) -> list[subprocess.Popen[str]]:
        """Start one rank of `job` on each host."""
        rendezvous = [f"WORLD_SIZE={HOST_COUNT}", "MASTER_ADDR=10.77.0.1", "MASTER_PORT=29500"]
        command = [*COMMANDS[job], step_count, self.file, *options]
        pipe = subprocess.PIPE
        return [
            subprocess.Popen(
                build_host_command(rank, "env", f"RANK={rank}", *rendezvous, *command),
                stdout=pipe,
                stderr=pipe,
                text=True,
            )
            for rank in range(HOST_COUNT)
        ]

    def measure_job(self, job: str, step_counts: tuple[int, int] | None = None) -> dict[str, float]:
        """Return the counters of a long run minus a short run, per batch, and `seeds_per_s`."""
        totals = []
        short_steps, long_steps = step_counts or STEP_COUNTS[job]
        before = self.read_counters()
        # The first run is a warm-up: the first access to long-unused memory can be much slower.
        for count in (2, short_steps, long_steps):
            start = time.perf_counter()
            wait_for_ranks(self.start_ranks(job, count))
            seconds = time.perf_counter() - start
            after = self.read_counters()
            totals.append({key: after[key] - before[key] for key in after} | {"seconds": seconds})
            before = after
        batch_count = HOST_COUNT * (long_steps - short_steps)
        per_batch = {key: (totals[2][key] - totals[1][key]) / batch_count for key in totals[2]}
        seed_count = run_for_report(*build_host_command(0, BPB, "inspect", self.file, "--json"))[
            "splits"
        ]["train"]
        epoch_steps = -(-seed_count // (HOST_COUNT * 1024))
        return per_batch | {
            "seeds_per_s": seed_count / (HOST_COUNT * epoch_steps) / per_batch["seconds"]
        }

    def read_counters(self) -> dict[str, float]:
        live = run_for_report(*build_host_command(0, BPB, "inspect", self.file, "--json"))["live"]
        traffic = {key: sum(store["traffic"][key] for store in live) for key in live[0]["traffic"]}
        return traffic | {"bytes": read_sent_bytes()}


def wait_for_ranks(ranks: list[subprocess.Popen[str]]) -> list[dict[str, Any]]:
    """Wait for `ranks`, and return each one's report with its stderr under "log"."""
    outputs = [rank.communicate(timeout=900) for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit("".join(errors for _, errors in outputs))
    return [json.loads(output.splitlines()[-1]) | {"log": log} for output, log in outputs]


@contextmanager
def run_cluster(source: Path, rate: str, *options: Argument, copies: int = 1) -> Iterator[Cluster]:
    """Start a store with `options` on each host, and yield once all have copied their replicas."""
    with ExitStack() as stack:
        cluster_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(dir=source.parent))
        )
        run_command(PEERS_DIRECTORY / "hosts.sh", "up", HOST_COUNT, rate)
        stack.callback(run_command, PEERS_DIRECTORY / "hosts.sh", "down", HOST_COUNT)
        addresses = ",".join(f"10.77.0.{host + 1}:{PORT}" for host in range(HOST_COUNT))
        placement: list[Argument] = ["--stores", addresses, "--copies", copies, "--replicas", 0.25]
        run_command(BPB, "cluster", "init", cluster_directory, "--dataset", source, *placement)
        dram_flags = [] if "--dram" in options else ["--dram", "1GiB"]
        stores = []
        start = time.perf_counter()
        for host in range(HOST_COUNT):
            log = stack.enter_context((cluster_directory / f"{host}.log").open("w"))
            store_arguments: list[Argument] = [
                cluster_directory / "cluster.toml",
                "--id",
                host,
                "--data",
                cluster_directory / f"data{host}",
            ]
            command = build_host_command(host, BPB_STORE, *store_arguments, *dram_flags, *options)
            store = subprocess.Popen(command, stdout=log, stderr=log, group=STORE_GROUP)
            stores.append(stack.enter_context(store))
            stack.callback(stores[-1].kill)
        for host, store in enumerate(stores):
            while "DRAM" not in (log_text := (cluster_directory / f"{host}.log").read_text()):
                if store.poll() is not None or time.perf_counter() - start > 600:
                    sys.exit(f"store {host} did not start:\n{log_text}")
                time.sleep(0.05)
        yield Cluster(
            cluster_directory / "cluster.toml",
            stores,
            time.perf_counter() - start,
            read_sent_bytes(),
        )


def measure_distdgl(directory: Path, job: str, rate: str) -> dict[str, float]:
    """Return DistDGL's throughput and traffic. It does not prefetch, so its own timing is valid."""
    source = ensure_graph(directory, "medium")
    batch_count = 20 if rate == "100mbit" else 38
    if not (source / f"peer_dgl_{HOST_COUNT}").exists():
        run_command(*build_peer_command("dgl", "partition_dgl.py"), source, "--parts", HOST_COUNT)
    output = run_command(
        PEERS_DIRECTORY / "distdgl.sh",
        source,
        HOST_COUNT,
        rate,
        "--mode",
        job,
        "--batches",
        batch_count,
    )
    *trainers, traffic = map(json.loads, output.splitlines())
    return {
        "seeds_per_s": sum(trainer["seeds_per_s"] for trainer in trainers),
        "bytes": traffic["bytes_sent"] / HOST_COUNT / (batch_count + 3),
    }


def measure_speed(directory: Path) -> None:
    """Compare training and loading with DistDGL, with f16 features, and with `bpb plan`."""
    source = ensure_dataset(directory, "medium")
    f16_source = directory / "medium-f16.bpb"
    if not f16_source.exists():
        run_command(
            BPB, "ingest", f16_source, "--from", ensure_graph(directory, "medium"), "--dtype", "f16"
        )
    print_header(
        "Job", "DistDGL", "BPB", "Ratio", "DistDGL MB", "BPB MB", "Ratio", "Planned MB", "Copy"
    )
    for job, rate, sources in (
        ("train", "100mbit", [source, f16_source]),
        ("train", "1gbit", [source]),
        ("load", "1gbit", [source]),
    ):
        peer_report = measure_distdgl(directory, job, rate)
        for dataset in sources:
            with run_cluster(dataset, rate) as cluster:
                bpb_report = cluster.measure_job(job)
            plan = run_for_report(
                BPB, "plan", dataset, "--stores", HOST_COUNT, "--dram", "1GiB", "--json"
            )
            planned_bytes = plan[
                "training_bytes_per_batch" if job == "train" else "bytes_per_batch"
            ]
            print_row(
                f"{job}, {rate}" + ", f16" * (dataset == f16_source),
                *(f"{report['seeds_per_s']:,.0f}" for report in (peer_report, bpb_report)),
                f"{bpb_report['seeds_per_s'] / peer_report['seeds_per_s']:.1f}x",
                *(f"{report['bytes'] / 1e6:.2f}" for report in (peer_report, bpb_report)),
                f"1/{peer_report['bytes'] / bpb_report['bytes']:.1f}",
                f"{planned_bytes / 1e6:.2f}",
                f"{cluster.copy_bytes / HOST_COUNT / 1e6:.0f} MB a store, ready in "
                f"{cluster.copy_seconds:.0f} s",
            )


def compare_variants(
    source: Path, rate: str, step_counts: tuple[int, int], variants: dict[str, str]
) -> None:
    print_header(
        "Stores", "Seeds/s", "MB", "Rows fetched", "Lists fetched", "Replica rows", "From disk"
    )
    for name, options in variants.items():
        with run_cluster(source, rate, *options.split()) as cluster:
            report = cluster.measure_job("load", step_counts)
        counts = ("fetched_rows", "fetched_lists", "replica_rows", "replica_rows_from_disk")
        cells = (f"{report[key]:,.0f}" for key in counts)
        print_row(name, f"{report['seeds_per_s']:,.0f}", f"{report['bytes'] / 1e6:.2f}", *cells)


def measure_mechanisms(directory: Path) -> None:
    """Measure loading at 1 Gbit/s with each traffic-saving mechanism disabled in turn."""
    variants = {
        "default": "",
        "no adjacency list replicas": "--replica-policy rows",
        "no replicas": "--replica-policy none",
        "no window": "--staging 0",
        "no window, degree replicas": "--staging 0 --replica-policy degree",
        "no window, halo replicas": "--staging 0 --replica-policy halo",
        "no window, no replicas": "--staging 0 --replica-policy none",
    }
    compare_variants(ensure_dataset(directory, "medium"), "1gbit", (20, 80), variants)


def measure_nvme(directory: Path) -> None:
    """Measure loading at 100 Mbit/s, with too little DRAM for the partitions and their replicas."""
    variants = {"replicas on NVMe": "--dram 640MiB", "none": "--dram 640MiB --nvme 0"}
    compare_variants(
        ensure_dataset(directory, "medium"), "100mbit", SLOW_LINK_STEP_COUNTS, variants
    )


def measure_longest_step(
    cluster: Cluster, fault: str, output_directory: Path
) -> tuple[float, dict[str, Any]]:
    """Inject `fault` into store 1 while training. Return the longest step and rank 0's report."""
    ranks = cluster.start_ranks("train", 40, "--out", output_directory, "--overwrite")
    metrics = output_directory / "metrics.jsonl"
    rule = {
        "cut off": f"output priority 0; meta skgid {STORE_GROUP} drop",
        "1% loss": "prerouting priority 0; ip protocol udp numgen random mod 100 0 drop",
    }.get(fault)
    steps = 0
    times = []
    is_injected = False
    while ranks[0].poll() is None:
        if metrics.exists() and (logged_steps := metrics.read_text().count('"steps"')) > steps:
            steps = logged_steps
            times.append(time.perf_counter())
        if steps >= 8 and not is_injected:
            is_injected = True
            if rule:
                chain = f"chain c {{ type filter hook {rule}; }}"
                run_command(*build_host_command(1, "nft", f"table ip fault {{ {chain}; }}"))
            elif fault != "none":
                cluster.stores[1].send_signal({"killed": SIGKILL, "paused": SIGSTOP}[fault])
        time.sleep(0.02)
    if rule:
        run_command(*build_host_command(1, "nft", "delete table ip fault"))
    cluster.stores[1].send_signal(SIGCONT)
    longest = max(later - earlier for earlier, later in zip(times, times[1:], strict=False))
    return longest, wait_for_ranks(ranks)[0]


def measure_faults(directory: Path) -> None:
    """Train at 1 Gbit/s with `--copies 2` through each fault of one store. Requires nftables."""
    print_header("Fault", "Longest step, s", "Rank 0 lost it", "Digest")
    with run_cluster(ensure_dataset(directory, "medium"), "1gbit", copies=2) as cluster:
        for fault in ("none", "1% loss", "cut off", "paused", "killed"):
            seconds, summary = measure_longest_step(
                cluster, fault, cluster.file.with_name(fault[-3:])
            )
            is_lost = "lost store 1" in summary["log"]
            print_row(
                fault, f"{seconds:.1f}", "yes" if is_lost else "no", summary["weights_digest"][:12]
            )


if __name__ == "__main__":
    run_sections(
        __doc__,
        {
            "speed": measure_speed,
            "mechanisms": measure_mechanisms,
            "nvme": measure_nvme,
            "faults": measure_faults,
        },
    )
