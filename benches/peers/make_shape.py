"""Write a random, star, chain or mostly isolated graph as an npy directory."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("kind", choices=["random", "star", "chain", "isolated"])
parser.add_argument("nodes", type=int)
parser.add_argument("degree", type=int, help="mean degree of a random graph")
parser.add_argument("width", type=int)
args = parser.parse_args()

rng = np.random.default_rng(0)
ids = np.arange(args.nodes, dtype=np.int32)
if args.kind == "star":
    pairs = np.stack([ids[1:], np.zeros_like(ids[1:])])
elif args.kind == "chain":
    pairs = np.stack([ids[1:], ids[:-1]])
else:
    connected_count = args.nodes // (100 if args.kind == "isolated" else 1)
    pairs = rng.integers(
        connected_count, size=(2, connected_count * args.degree // 2), dtype=np.int32
    )
pairs = rng.permutation(ids)[pairs]
pairs = np.unique(pairs.min(0).astype(np.int64) * args.nodes + pairs.max(0))
pairs = np.stack(np.divmod(pairs, args.nodes)).astype(np.int32)
pairs = pairs[:, pairs[0] != pairs[1]]
train, valid, test = np.split(ids, [args.nodes * 8 // 10, args.nodes * 9 // 10])
arrays = {
    "edges": np.concatenate([pairs, pairs[::-1]], 1),
    "features": rng.random((args.nodes, args.width), np.float32),
    "labels": rng.integers(10, size=args.nodes),
    "train": train.astype(np.int64),
    "valid": valid,
    "test": test,
}
args.out.mkdir(parents=True, exist_ok=True)
for name, array in arrays.items():
    np.save(args.out / f"{name}.npy", np.ascontiguousarray(array))
