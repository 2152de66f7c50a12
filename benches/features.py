"""Time every feature on graph shapes that BPB was not tuned for. Requires `make wheel`."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import (
    BPB,
    BPB_TRAIN,
    ROOT,
    WITH_STORES,
    Argument,
    build_peer_command,
    print_header,
    print_row,
    run_command,
    run_for_report,
    run_sections,
)

# Maps each shape's name to its "kind nodes mean_degree width" and its batch size.
SHAPES = {
    "default": ("random 100000 20 64", 1024),
    "10x the nodes": ("random 1000000 20 64", 1024),
    "Cora-sized": ("random 2708 4 1433", 1024),
    "4 features": ("random 100000 20 4", 1024),
    "4,096 features": ("random 20000 20 4096", 1024),
    "batch size 1": ("random 100000 20 64", 1),
    "batch size 65,536": ("random 100000 20 64", 65536),
    "star": ("star 1000000 0 64", 1024),
    "chain": ("chain 1000000 0 64", 1024),
    "99% isolated": ("isolated 1000000 20 64", 1024),
}
DEFAULT_SHAPE = SHAPES["default"][0]
LOAD_COMMAND: list[Argument] = [BPB, "bench", "--json", "--batches"]
TRAIN_COMMAND: list[Argument] = [BPB_TRAIN, "--no-eval", "--json", "--max-steps"]
TARGET_DURATION_MS = 1500
MAX_STEP_COUNT = 20_000


def time_command(*command: Argument) -> float:
    start = time.perf_counter()
    run_command(*command)
    return time.perf_counter() - start


def format_ms(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"


def ensure_shape(directory: Path, specification: str) -> Path:
    """Return the npy directory of the graph `specification`, generating it on first use."""
    npy_directory = directory / specification.replace(" ", "-")
    if not (npy_directory / "test.npy").exists():
        run_command(
            *build_peer_command("pyg", "make_shape.py"), npy_directory, *specification.split()
        )
    return npy_directory


def measure_step_ms(command: list[Argument], *options: Argument) -> float:
    """Return the reported ms per step, over enough steps that prefetching has little effect."""
    step_count = 6
    min_step_count = 24 if command is LOAD_COMMAND else 6
    while True:
        ms = float(run_for_report(*command, step_count, *options)["ms_per_batch"])
        if step_count >= min_step_count and (
            step_count * ms >= TARGET_DURATION_MS / 2 or step_count == MAX_STEP_COUNT
        ):
            return ms
        step_count = max(
            min_step_count, min(int(TARGET_DURATION_MS / max(ms, 0.01)), MAX_STEP_COUNT)
        )


@contextmanager
def run_stores(source: Path, store_count: int) -> Iterator[str]:
    """Start `store_count` stores for `source`, and yield the path of their cluster file."""
    wait_command = ["sh", "-c", 'echo "$0"; read -r _']
    pipe = subprocess.PIPE
    arguments = [str(WITH_STORES), str(source), str(store_count), *wait_command]
    devnull = subprocess.DEVNULL
    with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=devnull, text=True) as process:
        assert process.stdout is not None
        yield process.stdout.readline().strip()


def measure_shapes(directory: Path, scratch_directory: Path) -> None:
    """Time each job on each shape, in milliseconds.

    The prediction time covers BPB's entire command, but only PyG's layers.
    """
    jobs = "Load: PyG|`bpb bench`|local store|remote|Python|Train: PyG|BPB|Predict: PyG|BPB"
    print_header("Shape", "Ingest", *jobs.split("|"))
    source = scratch_directory / "dataset"
    output_directory = scratch_directory / "run"
    requested = os.environ.get("SHAPES", "|".join(SHAPES)).split("|")
    for name, (specification, batch_size) in ((name, SHAPES[name]) for name in requested):
        npy_directory = ensure_shape(directory, specification)
        batch_flag = f"--batch-size={batch_size}"
        times = [1e3 * time_command(BPB, "ingest", source, "--from", npy_directory, "--overwrite")]
        pyg_report = run_for_report(
            *build_peer_command("pyg", "time_shape.py"), npy_directory, source, batch_size
        )
        times += [pyg_report["load"], measure_step_ms(LOAD_COMMAND, source, batch_flag)]
        with run_stores(source, 1) as cluster_file:
            times += [
                measure_step_ms(LOAD_COMMAND, cluster_file, batch_flag, "--store", store)
                for store in (0, "none")
            ]
        times += [
            pyg_report["python"],
            pyg_report["train"],
            measure_step_ms(TRAIN_COMMAND, source, batch_flag),
            pyg_report["predict"],
        ]
        run_command(*TRAIN_COMMAND, 1, source, "--out", output_directory, "--overwrite")
        predict: list[Argument] = [
            "--model-dir",
            output_directory,
            "--output",
            scratch_directory / "classes.npy",
            "--json",
        ]
        times.append(1e3 * run_for_report(BPB_TRAIN, "predict", source, *predict)["seconds"])
        print_row(name, *map(format_ms, times))


def measure_options(directory: Path, scratch_directory: Path) -> None:
    """Time each model, sampler and dtype on the default shape."""
    print_header("Options", "Load, ms", "Train, ms")
    for dtype in ("f16", "bf16", "int8", "f32"):
        source = scratch_directory / dtype
        run_command(
            BPB,
            "ingest",
            source,
            "--from",
            ensure_shape(directory, DEFAULT_SHAPE),
            "--dtype",
            dtype,
        )
        print_row(
            f"`--dtype {dtype}`",
            *(format_ms(measure_step_ms(job, source)) for job in (LOAD_COMMAND, TRAIN_COMMAND)),
        )
    loading = "--sampler labor|--sampler block|--order proximity|--batching balanced"
    for flags in f"{loading}|--dram 208MiB|--batch-memory 128MiB|--task link".split("|"):
        times = (
            measure_step_ms(job, source, *flags.split()) for job in (LOAD_COMMAND, TRAIN_COMMAND)
        )
        print_row(f"`{flags}`", *map(format_ms, times))
    training = "--model gcn|--model gat|--norm --residual|--precision bf16|--full-batch --layers 3"
    for flags in training.split("|"):
        print_row(
            f"`{flags}`", "", format_ms(measure_step_ms(TRAIN_COMMAND, source, *flags.split()))
        )


def measure_commands(directory: Path, scratch_directory: Path) -> None:
    """Time each reader and command end to end, on the default shape and on ten times its nodes."""
    print_header("Command", "Seconds", "Ten times the nodes", "Growth")
    times: dict[str, list[float]] = {}
    for name in ("default", "10x the nodes"):
        npy_directory = ensure_shape(directory, SHAPES[name][0])
        work_directory = scratch_directory / "work"
        if not (npy_directory / "graph.mtx").exists():
            run_command(*build_peer_command("pyg", "make_tables.py"), npy_directory, "--all")
        work_directory.mkdir()
        (work_directory / "in").symlink_to(npy_directory.absolute())
        ingest = "bpb ingest graph --overwrite"
        train = "bpb-train graph --no-eval --out run"
        predict = "bpb-train predict graph --model-dir run --output"
        for label, line in {
            "ingest CSV": f"{ingest} --edges in/edges.csv --nodes in/nodes.csv",
            "ingest Parquet": f"{ingest} --edges in/edges.parquet --nodes in/nodes.parquet",
            "ingest gzip, string ids": f"{ingest} --edges in/named.csv.gz",
            "ingest with dates": f"{ingest} --edges in/dated.csv",
            "ingest Matrix Market": f"{ingest} --from in/graph.mtx",
            "ingest npz": f"{ingest} --from in/graph.npz",
            "ingest npy": f"{ingest} --from in",
            "verify": "bpb verify graph",
            "inspect --stores": "bpb inspect graph --stores 4",
            "inspect --node": "bpb inspect graph --node 5",
            "cluster init": "bpb cluster init cluster --dataset graph --stores 127.0.0.1:7700",
            "plan": "bpb plan graph --stores 4",
            "policies": "bpb policies graph --cache 16MiB --epochs 2 --fanouts 5,5",
            "first batch": "bpb bench graph --batches 1",
            "first step": f"{train} --max-steps 1",
            "resume for a step": f"{train} --max-steps 2 --resume",
            "predict to CSV": f"{predict} scores.csv --scores",
            "predict to Parquet": f"{predict} scores.parquet --scores",
        }.items():
            binary, *arguments = line.split()
            elapsed_seconds = time_command(
                "env", "--chdir", work_directory, BPB.with_name(binary), *arguments
            )
            times.setdefault(label, []).append(elapsed_seconds)
        start = time.perf_counter()
        with run_stores(work_directory / "graph", 1):
            times.setdefault("start a store", []).append(time.perf_counter() - start)
        shutil.rmtree(work_directory)
    for label, (small, large) in times.items():
        print_row(label, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}x")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT / "target" / "installed")
    sections = {"shapes": measure_shapes, "options": measure_options, "commands": measure_commands}
    run_sections(__doc__, sections, with_scratch=True)
