#!/usr/bin/env python3
"""Write a synthetic node-classification graph with the shape of a public one.

The graph has nested communities, heavy-tailed degrees, shuffled ids and labels that
follow the communities, so partitioners, caches and models all have structure to exploit.
Output: edges.npy [2, E] (both directions), features.npy, labels.npy, train/valid/test.npy.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Shape:
    nodes: int
    pairs_per_node: float  # undirected pairs drawn; duplicates are dropped afterwards
    width: int
    classes: int
    train_fraction: float
    train_pool_fraction: float  # fraction of adjacent communities that hold the training nodes


SHAPES = {
    "products": Shape(2_449_029, 30.0, 100, 47, 0.08, 1.0),
    "papers": Shape(111_059_956, 15.5, 128, 172, 0.011, 0.04),
}
# (community size, fraction of pairs within such a community); the last level is the entire graph.
LEVELS = [(250, 0.40), (2_500, 0.28), (25_000, 0.19), (250_000, 0.085), (None, 0.045)]
PARTNER_COUNT = 2  # per level, most edges that leave a community go to this many others
CHUNK_NODE_COUNT = 1 << 18


def draw_pairs(weight: np.ndarray, pairs_per_node: float, rng: np.random.Generator) -> np.ndarray:
    """Return distinct undirected pairs, each packed as low * node_count + high."""
    node_count = len(weight)
    cumulative = np.concatenate([[0.0], np.cumsum(weight)])
    sizes = np.array([min(size or node_count, node_count) for size, _ in LEVELS])
    probabilities = [probability for _, probability in LEVELS]
    community_size, region_size = sizes[:2]
    partner_uniform = rng.random((node_count // community_size + 1, len(LEVELS), PARTNER_COUNT))

    def sample_nodes(anchors: np.ndarray, size: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Sample a node by weight from the block of `size` nodes that contains each anchor."""
        first = anchors // size * size
        low = cumulative[first]
        high = cumulative[np.minimum(first + size, node_count)]
        return (np.searchsorted(cumulative, low + uniform * (high - low), "right") - 1).clip(
            0, node_count - 1
        )

    packed = []
    for start in range(0, node_count, CHUNK_NODE_COUNT):
        ids = np.arange(start, min(start + CHUNK_NODE_COUNT, node_count))
        src = np.repeat(ids, rng.poisson(weight[ids] * pairs_per_node))
        level = rng.choice(len(LEVELS), len(src), p=probabilities)
        uniform = partner_uniform[
            src // community_size, level, rng.integers(PARTNER_COUNT, size=len(src))
        ]
        is_random = rng.random(len(src)) < 0.05
        uniform[is_random] = rng.random(is_random.sum())
        partner = sample_nodes(src, sizes[level], uniform)
        size = np.where(level == 1, region_size, community_size)
        dst = sample_nodes(partner, size, rng.random(len(src)))
        packed.append((np.minimum(src, dst) * node_count + np.maximum(src, dst))[src != dst])
    pairs = np.concatenate(packed)
    pairs.sort()
    return pairs[np.concatenate([[True], pairs[1:] != pairs[:-1]])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="fraction of the public node count"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    rng = np.random.default_rng(args.seed)
    node_count = int(shape.nodes * args.scale)
    args.out.mkdir(parents=True, exist_ok=True)

    community = np.arange(node_count) // LEVELS[0][0]
    weight = (
        rng.lognormal(0.0, 1.15, node_count) * rng.lognormal(0.0, 0.4, community[-1] + 1)[community]
    )
    weight /= weight.mean()
    public_id = rng.permutation(node_count).astype(np.int32)
    pairs = draw_pairs(weight, shape.pairs_per_node, rng)
    low = public_id[pairs // node_count]
    high = public_id[pairs % node_count]
    del pairs
    order = rng.permutation(len(low))
    low = low[order]
    high = high[order]
    edges = np.stack([np.concatenate([low, high]), np.concatenate([high, low])])
    np.save(args.out / "edges.npy", edges)

    hidden_label = rng.integers(shape.classes, size=community[-1] + 1)[community]
    is_noisy = rng.random(node_count) < 0.15
    hidden_label[is_noisy] = rng.integers(shape.classes, size=is_noisy.sum())
    labels = np.empty(node_count, np.int64)
    labels[public_id] = hidden_label
    np.save(args.out / "labels.npy", labels)

    centroids = 0.2 * rng.standard_normal((shape.classes, shape.width), dtype=np.float32)
    features = np.lib.format.open_memmap(
        args.out / "features.npy", "w+", np.float32, (node_count, shape.width)
    )
    for start in range(0, node_count, CHUNK_NODE_COUNT):
        rows = centroids[labels[start : start + CHUNK_NODE_COUNT]]
        features[start : start + CHUNK_NODE_COUNT] = rows + rng.standard_normal(
            rows.shape, dtype=np.float32
        )
    features.flush()

    in_pool = np.arange(node_count) < shape.train_pool_fraction * node_count
    ranked = np.argsort(-(weight * rng.lognormal(0.0, 1.0, node_count)) * in_pool, kind="stable")
    train_count = int(node_count * shape.train_fraction)
    split_ranges = {
        "train": (0, train_count),
        "valid": (train_count, train_count * 6 // 5),
        "test": (train_count * 6 // 5, train_count * 2),
    }
    for name, (start, stop) in split_ranges.items():
        np.save(args.out / f"{name}.npy", np.sort(public_id[ranked[start:stop]]).astype(np.int64))
    degree = np.bincount(edges[1], minlength=node_count)
    print(
        f"{node_count} nodes, {edges.shape[1]} edges, max degree {degree.max()}, "
        f"{train_count} training nodes"
    )


if __name__ == "__main__":
    main()
