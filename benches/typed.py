"""Compare heterogeneous, link and temporal workloads with PyG. Requires `make wheel`."""

import os
import statistics
from pathlib import Path

from harness import (
    BPB,
    BPB_TRAIN,
    ROOT,
    Argument,
    build_peer_command,
    print_header,
    print_row,
    run_command,
    run_for_report,
    run_sections,
    time_externally,
)

SEED_COUNT = 10
ACM_SCHEMA = """
[nodes.paper]
features = "DATA/p_feat.npz"
labels = "DATA/labels.npy"
train = "DATA/train_60.npy"
valid = "DATA/val_60.npy"
test = "DATA/test_60.npy"
[nodes]
author = { features = "DATA/a_feat.npz" }
subject = { count = 60 }
[edges]
"paper:by:author" = { file = "DATA/pa.txt", undirected = true }
"paper:about:subject" = { file = "DATA/ps.txt", undirected = true }
"""
LINK_FLAGS = "--task link --edge-type buys --negative-mode binary"


def ensure_shop_dataset(directory: Path) -> Path:
    """Return the heterogeneous dataset, generating it on first use."""
    if not (source := directory / "shop.bpb").exists():
        run_command(*build_peer_command("pyg", "typed_pyg.py"), "ingest", "--dataset", source)
    return source


def measure_loading(directory: Path, _: Path) -> None:
    script = build_peer_command("pyg", "typed_pyg.py")
    source = ensure_shop_dataset(directory)
    print_header(
        "Job",
        "PyG, ms",
        "With 2 workers",
        "`bpb_gnn`",
        "Ratio",
        "`bpb bench`",
        "Rows, PyG",
        "`bpb_gnn`",
    )
    for job, flags in (
        ("typed", ""),
        ("link", f"{LINK_FLAGS} --temporal off"),
        ("temporal", LINK_FLAGS),
    ):
        variants: list[list[Argument]] = [[], ["--workers", 2], ["--dataset", source]]
        reports = [run_for_report(*script, job, *variant) for variant in variants]
        bench_command: list[Argument] = [
            BPB,
            "bench",
            "--json",
            "--fanouts",
            "10,10",
            *flags.split(),
            "--batches",
        ]
        *pyg_times, python_ms, bench_ms = (
            report["ms_per_batch"]
            for report in [*reports, time_externally(bench_command, source, 400)]
        )
        rows = (f"{report['rows_per_batch']:,.0f}" for report in reports[::2])
        print_row(
            job,
            *(f"{ms:.1f}" for ms in [*pyg_times, python_ms]),
            f"{min(pyg_times) / python_ms:.1f}x",
            f"{bench_ms:.1f}",
            *rows,
        )


def measure_accuracy(directory: Path, data_directory: Path) -> None:
    (directory / "acm.toml").write_text(
        ACM_SCHEMA.replace("DATA", str(data_directory.absolute() / "acm"))
    )
    print_header("Graph", "Metric", "PyG", "BPB")
    for name, input_path, metric, epochs, flags, peer_flags in [
        ("acm", directory / "acm.toml", "accuracy", 10, "--batch-size 64", []),
        ("cora", data_directory / "cora", "auc", 30, "--task link", ["--hide"]),
        ("cora", data_directory / "cora", "auc", 30, "--task link", []),
    ]:
        source = directory / f"{name}-typed.bpb"
        run_command(BPB, "ingest", source, "--from", input_path, "--overwrite")
        pyg_scores = run_for_report(
            *build_peer_command("pyg", "typed_accuracy_pyg.py"),
            data_directory / name,
            source,
            "--epochs",
            epochs,
            "--runs",
            SEED_COUNT,
            *peer_flags,
        )["results"]
        training_flags = f"--fanouts 10,10 --hidden 64 --epochs {epochs} --json {flags}".split()
        bpb_scores = [
            run_for_report(BPB_TRAIN, source, *training_flags, "--seed", seed)[f"test_{metric}"]
            for seed in range(SEED_COUNT)
        ]
        print_row(
            " ".join([name, *peer_flags]),
            metric,
            *(
                f"{100 * statistics.mean(scores):.1f} ± {100 * statistics.stdev(scores):.1f}"
                for scores in (pyg_scores, bpb_scores)
            ),
        )


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT / "target" / "installed")
    run_sections(__doc__, {"loading": measure_loading, "accuracy": measure_accuracy}, "data")
