"""Convert an edge list to an npy directory with seeded random features and labels.

Every node is in the training split.
"""

import sys
from pathlib import Path

import numpy as np

edge_list, output_directory = map(Path, sys.argv[1:])
ids, endpoints = np.unique(np.loadtxt(edge_list, np.int64, usecols=(0, 1)), return_inverse=True)
rng = np.random.default_rng(0)
output_directory.mkdir(exist_ok=True)
np.save(output_directory / "edges.npy", endpoints.reshape(-1, 2).T.copy())
np.save(output_directory / "features.npy", rng.standard_normal((len(ids), 100), np.float32))
np.save(output_directory / "labels.npy", rng.integers(47, size=len(ids)))
np.save(output_directory / "train.npy", np.arange(len(ids)))
