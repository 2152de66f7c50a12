"""Convert the graph in an npy directory to CSV and Parquet, with sparse 64-bit ids.

With --all, also write it with string ids, with dates, as an npz and as a Matrix Market file.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

directory = Path(sys.argv[1])
features = np.load(directory / "features.npy")
labels = np.load(directory / "labels.npy")
ids = np.arange(len(labels)) * 7_919 + 5_000_000_000
split = np.full(len(labels), "", "U5")
for name in ["train", "valid", "test"]:
    split[np.load(directory / f"{name}.npy")] = name
source, target = ids[np.load(directory / "edges.npy")]

edges = pa.table({"source": source, "target": target})
nodes = {"id": ids, "label": labels, "split": split}
vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
pyarrow.parquet.write_table(edges, directory / "edges.parquet")
pyarrow.parquet.write_table(pa.table(nodes | {"features": vectors}), directory / "nodes.parquet")
pyarrow.csv.write_csv(edges, directory / "edges.csv")
columns = {f"f{index}": column for index, column in enumerate(features.T)}
pyarrow.csv.write_csv(pa.table(nodes | columns), directory / "nodes.csv")

if "--all" in sys.argv:
    pairs = np.load(directory / "edges.npy")
    names = pa.array([f"user-{id:x}" for id in ids])
    with gzip.open(directory / "named.csv.gz", "wb", 1) as file:
        pyarrow.csv.write_csv(
            pa.table([names.take(endpoints) for endpoints in pairs], edges.schema.names), file
        )
    days = np.arange("2001-01-01", "2020-01-01", dtype="M8[D]").tolist()
    dates = pa.array([day.strftime("%d %b %Y") for day in days]).take(pairs[0] % len(days))
    pyarrow.csv.write_csv(edges.append_column("date", dates), directory / "dated.csv")
    np.savez_compressed(directory / "graph.npz", edges=pairs, features=features, labels=labels)
    with (directory / "graph.mtx").open("wb") as matrix:
        sizes = f"{len(labels)} {len(labels)} {len(source)}"
        matrix.write(f"%%MatrixMarket matrix coordinate pattern general\n{sizes}\n".encode())
        write_options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
        pyarrow.csv.write_csv(pa.table(list(pairs + 1), edges.schema.names), matrix, write_options)
