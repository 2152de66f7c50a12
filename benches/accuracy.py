"""Compare mean test accuracy over ten seeds with PyG's: benches/accuracy.py NPY_DIRECTORY..."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import (
    BPB,
    BPB_TRAIN,
    WITH_STORES,
    Argument,
    build_peer_command,
    print_header,
    print_row,
    run_command,
    run_for_report,
)

SEED_COUNT = 10
OPTIMIZER_FLAGS = "--lr 0.01 --weight-decay 5e-4"
TRAINING_FLAGS = {
    "GCN": f"--model gcn --fanouts=-1,-1 --hidden 16 --epochs 200 {OPTIMIZER_FLAGS}",
    "GraphSAGE": (
        f"--model sage --fanouts 10,10 --hidden 64 --batch-size 64 --epochs 50 {OPTIMIZER_FLAGS}"
    ),
}


def summarize_seeds(*command: Argument) -> str:
    """Run `command` with each seed in place of "SEED", and format the accuracy's mean and stdev."""
    commands = [
        [seed if argument == "SEED" else argument for argument in command]
        for seed in range(SEED_COUNT)
    ]
    scores = [100 * run_for_report(*arguments)["test_accuracy"] for arguments in commands]
    return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, nargs="+")
    print_header("Graph", "Model", "PyG", "Embedded", "Two stores")
    for npy_directory in parser.parse_args().graphs:
        with tempfile.TemporaryDirectory() as directory:
            dataset = Path(directory, "dataset")
            run_command(BPB, "ingest", dataset, "--from", npy_directory, "--normalize", "l1")
            for model, training_flags in TRAINING_FLAGS.items():
                options: list[Argument] = [
                    *training_flags.split(),
                    "--normalize",
                    "l1",
                    "--runs",
                    SEED_COUNT,
                ]
                pyg_report = run_for_report(
                    *build_peer_command("pyg", "accuracy_pyg.py"), npy_directory, *options
                )
                train_command: list[Argument] = [
                    BPB_TRAIN,
                    *training_flags.split(),
                    "--seed",
                    "SEED",
                    "--json",
                ]
                print_row(
                    npy_directory.name,
                    model,
                    f"{100 * pyg_report['test_accuracy']:.1f} ± {100 * pyg_report['std']:.1f}",
                    summarize_seeds(*train_command, dataset),
                    summarize_seeds(WITH_STORES, dataset, 2, *train_command),
                )


if __name__ == "__main__":
    main()
