"""Check that two builds give the same datasets, batches, weights and predictions.

Weights depend on the processor's instruction set, so they are compared between builds on one
machine instead of with recorded values. tests/tests/digests.rs has the recorded batch digests.
"""

import argparse
import hashlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

TIMEOUT_SECONDS = 300
TRAIN_FLAGS = "--device cpu --threads 2 --hidden 32 --batch-size 128 --epochs 2 --seed 3 --json"
SCHEMA = """
[nodes.user]
file = "users.csv"
[nodes.item]
file = "items.csv"
[edges."user:buys:item"]
file = "buys.csv"
undirected = true
[edges."user:follows:user"]
file = "follows.csv"
"""
LINK_FLAGS = "--task link --edge-type buys --fanouts 4,3"

# Each case's dataset and the flags of `bpb bench`.
BATCH_CASES = {
    "uniform": ("homogeneous", "--fanouts 10,5"),
    "labor": ("homogeneous", "--fanouts 10,5 --sampler labor"),
    "proximity": ("homogeneous", "--fanouts 10,5 --order proximity"),
    "disk": ("homogeneous", "--fanouts 10,5 --batch-size 32 --dram 24MiB"),
    "links": ("homogeneous", "--fanouts 5,5 --task link"),
    "heterogeneous": ("heterogeneous", "--fanouts 4,3 --temporal off"),
    "weighted": ("heterogeneous", "--fanouts 4,3 --temporal off --weighted"),
    "temporal": ("heterogeneous", f"{LINK_FLAGS} --temporal latest"),
}

# Each case's dataset, rank count, flags of `bpb-train` and flags of `bpb-train predict`.
MODEL_CASES = {
    "sage": ("homogeneous", 1, "--fanouts 8,4", "--logits"),
    "gcn": ("homogeneous", 1, "--fanouts 8,4 --model gcn --norm --residual", "--embeddings"),
    "gat": ("homogeneous", 1, "--fanouts 8,4 --model gat --attention-dropout 0.1", "--logits"),
    "micro-batches": ("homogeneous", 1, "--fanouts 8,4 --batch-memory 1MiB", "--logits"),
    "inference-memory": ("homogeneous", 1, "--fanouts 4,4", "--logits --inference-memory 1MiB"),
    "torch-sage": ("homogeneous", 1, "--fanouts 8,4 --kernels portable", "--logits"),
    "torch-gat": ("homogeneous", 1, "--fanouts 8,4 --kernels portable --model gat", "--logits"),
    "ranks": ("homogeneous", 2, "--fanouts 8,4", "--logits"),
    "full-batch-sage": ("homogeneous", 1, "--full-batch --layers 2", "--logits"),
    "full-batch-gcn-ranks": ("homogeneous", 2, "--full-batch --model gcn --balance false", ""),
    "full-batch-gat-ranks": ("homogeneous", 2, "--full-batch --model gat --balance false", ""),
    "links-sage": ("homogeneous", 1, "--task link --fanouts 3,3 --max-steps 20", "--split test"),
    "links-gcn": (
        "homogeneous",
        1,
        "--task link --fanouts 3,3 --max-steps 20 --model gcn",
        "--embeddings",
    ),
    "heterogeneous-nodes": ("heterogeneous", 1, "--fanouts 4,3 --temporal off", "--logits"),
    "heterogeneous-links": ("heterogeneous", 1, f"{LINK_FLAGS} --max-steps 20", "--split test"),
}


def write_heterogeneous_tables(directory: Path) -> None:
    """Write a seeded graph of users and items, with times and weights, and its schema."""
    rng = random.Random(0)
    user_count = 600
    item_count = 300
    splits = ["train", "train", "train", "valid", "test"]
    users = [f"{user},{user % 2},{splits[user % 5]},{user % 3}" for user in range(user_count)]
    items = [f"{item},{item % 2},{item % 5}" for item in range(item_count)]
    tables = {"users": ["id,label,split,a", *users], "items": ["id,a,b", *items]}
    for name, target_count in (("buys", item_count), ("follows", user_count)):
        tables[name] = ["source,target,time,weight"]
        for _ in range(4 * user_count):
            bounds = (user_count, target_count, 200, 4)
            tables[name].append(",".join(str(rng.randrange(bound)) for bound in bounds))
    for name, rows in tables.items():
        (directory / f"{name}.csv").write_text("\n".join(rows) + "\n")
    (directory / "schema.toml").write_text(SCHEMA)


def run_ranks(binary: Path, arguments: str, directory: Path, rank_count: int = 1) -> str:
    """Run `binary` as `rank_count` ranks in `directory`, and return the output of rank 0."""
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    processes = []
    for rank in range(rank_count):
        environment = dict(os.environ)
        if rank_count > 1:
            environment |= {"RANK": str(rank), "WORLD_SIZE": str(rank_count)}
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        command = [str(binary), *arguments.split()]
        pipe = subprocess.PIPE
        processes.append(
            subprocess.Popen(
                command, cwd=directory, env=environment, stdout=pipe, stderr=pipe, text=True
            )
        )
    try:
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        if process.returncode != 0:
            sys.exit(f"{binary} {arguments} failed:\n{errors}")
    return outputs[0][0]


def read_report_value(output: str, key: str) -> str:
    """Return the value of `key` in the JSON object on the last line of `output`."""
    return str(json.loads(output.splitlines()[-1])[key])


def compute_digests(binaries: Path, name_filter: str) -> Iterator[tuple[str, str]]:
    """Yield the name and digest of each case whose name contains `name_filter`."""
    bpb = binaries.resolve() / "bpb"
    trainer = bpb.with_name("bpb-train")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_heterogeneous_tables(directory)
        run_ranks(bpb, "generate homogeneous --nodes 6000", directory)
        run_ranks(bpb, "ingest heterogeneous --from schema.toml", directory)
        for dataset in ("homogeneous", "heterogeneous"):
            manifest = (directory / dataset / "manifest.json").read_bytes()
            yield f"dataset {dataset}", hashlib.sha256(manifest).hexdigest()
        for name, (dataset, flags) in BATCH_CASES.items():
            if name_filter in f"batches {name}":
                output = run_ranks(bpb, f"bench {dataset} {flags} --digest --json", directory)
                yield f"batches {name}", read_report_value(output, "batch_digest")
        for name, (dataset, rank_count, flags, predict_flags) in MODEL_CASES.items():
            if name_filter not in f"weights {name}":
                continue
            arguments = f"{dataset} {TRAIN_FLAGS} {flags} --out {name}"
            if "--full-batch" in flags:
                arguments = arguments.replace("--batch-size 128", "")
            output = run_ranks(trainer, arguments, directory, rank_count)
            yield f"weights {name}", read_report_value(output, "weights_digest")
            arguments = f"predict {dataset} --model-dir {name} --output {name}.csv {predict_flags}"
            run_ranks(trainer, arguments, directory)
            predictions = (directory / f"{name}.csv").read_bytes()
            yield f"predictions {name}", hashlib.sha256(predictions).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("expected", type=Path, help="directory of the reference build's binaries")
    parser.add_argument("actual", type=Path, help="directory of the binaries to check")
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--cache", type=Path, help="file that keeps the reference's digests")
    args = parser.parse_args()
    if args.cache and args.cache.exists():
        expected = json.loads(args.cache.read_text())
    else:
        expected = dict(compute_digests(args.expected, "" if args.cache else args.only))
        if args.cache:
            args.cache.write_text(json.dumps(expected, indent=1))
    mismatch_count = 0
    for name, digest in compute_digests(args.actual, args.only):
        is_equal = digest == expected[name]
        mismatch_count += not is_equal
        print(f"{name}: {'equal' if is_equal else 'DIFFERENT'}", flush=True)
    sys.exit(f"{mismatch_count} digests differ" if mismatch_count else 0)


if __name__ == "__main__":
    main()
