"""Compare the models and inference with PyG's: benches/models.py DIRECTORY DATA [SECTION...]

DATA contains the npy directories cora/ and citeseer/, and npz/tolokers.npz.
"""

import statistics
from pathlib import Path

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
    run_sections,
    time_externally,
)

GAT_FLAGS = "--model gat --hidden 64 --heads 8 --fanouts=-1,-1 --dropout 0.6 --input-dropout 0.6"
GAT_FLAGS += " --lr 0.005 --weight-decay 5e-4 --epochs 200"
TOLOKERS_FLAGS = "--norm --residual --fanouts=-1,-1,-1 --batch-size 8192 --hidden 128 --dropout 0.2"
TOLOKERS_FLAGS += " --lr 0.01 --epochs 200"


def summarize_seeds(seed_count: int, metric: str, *command: Argument) -> str:
    scores = [
        100 * run_for_report(*command, "--json", "--seed", seed)[metric]
        for seed in range(seed_count)
    ]
    return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"


def measure_accuracy(directory: Path, data_directory: Path, scratch_directory: Path) -> None:
    print_header("Graph", "Model", "BPB", "Reference")
    for name, published in [("cora", 82.1), ("citeseer", 71.0)]:
        run_command(
            BPB,
            "ingest",
            scratch_directory / name,
            "--from",
            data_directory / name,
            "--normalize",
            "l1",
        )
        bpb_result = summarize_seeds(
            10, "test_accuracy", BPB_TRAIN, scratch_directory / name, *GAT_FLAGS.split()
        )
        print_row(name, "GAT, accuracy", bpb_result, f"{published}, published")
    npz = data_directory / "npz" / "tolokers.npz"
    run_command(BPB, "ingest", scratch_directory / "tolokers", "--from", npz, "--undirected")
    bpb_result = summarize_seeds(
        3, "test_auc", BPB_TRAIN, scratch_directory / "tolokers", *TOLOKERS_FLAGS.split()
    )
    pyg_report = run_for_report(*build_peer_command("pyg", "tolokers_pyg.py"), npz, "--runs", 3)
    peer_result = f"{100 * pyg_report['test_auc']:.1f} ± {100 * pyg_report['std']:.1f}, PyG"
    print_row("tolokers", "GraphSAGE, ROC-AUC", bpb_result, peer_result)


def measure_export(directory: Path, data_directory: Path, scratch_directory: Path) -> None:
    print_header("Model", "Largest difference from PyG's outputs")
    source = scratch_directory / "cora"
    output_directory = scratch_directory / "run"
    logits = scratch_directory / "logits.npy"
    run_command(BPB, "ingest", source, "--from", data_directory / "cora")
    for model in ["sage", "gcn", "gat"]:
        for extra_flags in [[], ["--norm", "--residual"]]:
            run_command(
                BPB_TRAIN,
                source,
                "--model",
                model,
                *extra_flags,
                "--hidden",
                64,
                "--out",
                output_directory,
                "--overwrite",
            )
            run_command(
                BPB_TRAIN,
                "predict",
                source,
                "--model-dir",
                output_directory,
                "--output",
                logits,
                "--logits",
            )
            script = [
                *build_peer_command("pyg", "infer_pyg.py"),
                data_directory / "cora",
                output_directory / "model.safetensors",
            ]
            difference = run_for_report(*script, logits, "--way", "whole")["largest_difference"]
            print_row(" ".join([model, *extra_flags]), f"{difference:.1e}")


def measure_inference(directory: Path, data_directory: Path, scratch_directory: Path) -> None:
    print_header(
        "Inference on products", "Seconds", "Peak MiB", "Spilled MiB", "Largest difference"
    )
    source = ensure_dataset(directory, "products")
    output_directory = scratch_directory / "run"
    logits = scratch_directory / "logits.npy"
    run_command(BPB_TRAIN, source, "--max-steps", 20, "--no-eval", "--out", output_directory)
    command: list[Argument] = [
        BPB_TRAIN,
        "predict",
        source,
        "--model-dir",
        output_directory,
        "--output",
        logits,
    ]
    limit_prefixes: dict[str, list[Argument]] = {
        "BPB": [],
        "BPB, capped at 3 GiB": [WITH_MEMORY_LIMIT, "3G"],
    }
    for name, limit_prefix in limit_prefixes.items():
        bpb_result = run_for_report(*limit_prefix, *command, "--logits", "--json")
        print_row(
            name,
            f"{bpb_result['seconds']:.1f}",
            bpb_result["peak_rss_mb"],
            bpb_result["spilled_mb"],
            "",
        )
    script = [
        *build_peer_command("pyg", "infer_pyg.py"),
        ensure_graph(directory, "products"),
        output_directory / "model.safetensors",
    ]
    pyg_report = run_for_report(*script, logits)
    print_row(
        "PyG",
        pyg_report["seconds"],
        pyg_report["peak_rss_mb"],
        "",
        f"{pyg_report['largest_difference']:.1e}",
    )


def measure_attention(directory: Path, data_directory: Path, scratch_directory: Path) -> None:
    print_header("GAT on products", "ms per step", "Peak MiB")
    script = [*build_peer_command("pyg", "run_pyg.py"), ensure_graph(directory, "products")]
    command: list[Argument] = [BPB_TRAIN, "--model", "gat", "--no-eval", "--json", "--max-steps"]
    for name, report in [
        ("PyG", run_for_report(*script, "--model", "gat", "--batches", 6)),
        ("BPB", time_externally(command, ensure_dataset(directory, "products"), 60)),
    ]:
        print_row(name, f"{report['ms_per_batch']:.0f}", report["peak_rss_mb"])


if __name__ == "__main__":
    run_sections(
        __doc__,
        {
            "accuracy": measure_accuracy,
            "export": measure_export,
            "inference": measure_inference,
            "attention": measure_attention,
        },
        "data",
        with_scratch=True,
    )
