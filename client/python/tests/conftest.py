"""Fixtures and helpers shared by the Python tests."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import bpb_gnn
import pytest
import torch
from torch_geometric.data import Data

ROOT = Path(__file__).resolve().parents[3]
# The directory of the `bpb` and `bpb-store` scripts that the wheel installs.
SCRIPTS_DIRECTORY = Path(bpb_gnn.__file__).parents[1] / "bin"
if not SCRIPTS_DIRECTORY.exists():
    SCRIPTS_DIRECTORY = Path(sys.executable).parent
NODE_COUNT = 900

torch.set_num_threads(1)


def run_bpb(*arguments):
    """Run the wheel's `bpb` command with `arguments`, and return its stdout."""
    command = [SCRIPTS_DIRECTORY / "bpb", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


def start_python(code, *arguments):
    """Start a Python process that runs `code` and has not imported torch."""
    command = [sys.executable, "-c", "import bpb_gnn, os, sys\n" + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def find_free_port(socket_type):
    with socket.socket(type=socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def run_stores(dataset, directory, store_count, *options):
    """Serve `dataset` from `store_count` loopback stores, and yield their processes once ready."""
    addresses = ",".join(
        f"127.2.0.{i + 1}:{find_free_port(socket.SOCK_DGRAM)}" for i in range(store_count)
    )
    run_bpb(
        "cluster", "init", directory, "--dataset", dataset, "--stores", addresses, "--replicas", 1
    )
    with contextlib.ExitStack() as stack:
        stores = []
        for index in range(store_count):
            log = stack.enter_context((directory / f"{index}.log").open("w"))
            arguments = [
                directory / "cluster.toml",
                "--id",
                str(index),
                "--data",
                directory / f"data{index}",
            ]
            command = [SCRIPTS_DIRECTORY / "bpb-store", *arguments, *options]
            stores.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(stores[-1].kill)
        deadline = time.monotonic() + 60
        for index, store in enumerate(stores):
            while "in DRAM" not in (log_text := (directory / f"{index}.log").read_text()):
                assert store.poll() is None and time.monotonic() < deadline, log_text
                time.sleep(0.01)
        yield stores


@pytest.fixture(scope="session")
def data():
    """A directed graph with a hub, an isolated node, self-loops and repeated edges."""
    rng = torch.Generator().manual_seed(0)
    edges = torch.randint(2, NODE_COUNT, (2, 4 * NODE_COUNT), generator=rng)
    hub_edges = torch.stack(
        [torch.arange(2, NODE_COUNT, 3), torch.zeros(NODE_COUNT // 3, dtype=torch.long)]
    )
    split_ids = torch.randint(4, (NODE_COUNT,), generator=rng)
    return Data(
        x=torch.randn(NODE_COUNT, 7, generator=rng),
        y=torch.randint(5, (NODE_COUNT,), generator=rng),
        edge_index=torch.cat(
            [edges, hub_edges, torch.tensor([[2, 2, 4, 4, 0], [2, 2, 5, 5, 3]])], 1
        ),
        train_mask=split_ids < 2,
        val_mask=split_ids == 2,
        test_mask=split_ids == 3,
    )


@pytest.fixture(scope="session")
def dataset(data, tmp_path_factory):
    return bpb_gnn.ingest(data, tmp_path_factory.mktemp("graph") / "dataset")


@pytest.fixture(scope="session")
def cluster_file(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with run_stores(dataset, directory, 3):
        yield directory / "cluster.toml"


@pytest.fixture(scope="session")
def embedded_graph(dataset):
    return bpb_gnn.open(dataset)


@pytest.fixture(scope="session", params=["embedded", "local store", "no local store"])
def graph(request, embedded_graph, cluster_file):
    if request.param == "embedded":
        return embedded_graph
    return bpb_gnn.open(cluster_file, store=1 if request.param == "local store" else "none")


@pytest.fixture(scope="session")
def generated_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated") / "dataset"
    run_bpb("generate", directory, "--nodes", 20_000)
    return directory


@pytest.fixture
def cora_directory():
    directory = Path(os.environ.get("BPB_TEST_DATA", ROOT.parent / "shared" / "data")) / "cora"
    return directory if directory.exists() else pytest.skip(f"no {directory}")


@pytest.fixture
def open_ingested(tmp_path):
    """Return a function that takes the arguments of `ingest`, and opens the new dataset."""

    def ingest_and_open(data=None, **options):
        graph = bpb_gnn.open(bpb_gnn.ingest(data, tmp_path / "out", overwrite=True, **options))
        assert [path.name for path in tmp_path.iterdir()] == ["out"]
        return graph

    return ingest_and_open


def assert_batch_matches(data, batch):
    """Assert that each row and edge of `batch` equals the one in `data` with the same id."""
    assert torch.equal(batch.x, data.x[batch.n_id]) and torch.equal(batch.y, data.y[batch.n_id])
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    distinct_edges = set(zip(batch.edge_index[1].tolist(), batch.e_id.tolist(), strict=True))
    assert len(distinct_edges) == len(batch.e_id) == sum(batch.num_sampled_edges)
    assert batch.num_nodes == len(batch.n_id) == sum(batch.num_sampled_nodes)


def get_batch_ids(batch):
    """Return the node, edge and input ids of `batch`, for comparing batches."""
    return batch["n_id"].tolist(), batch["e_id"].tolist(), batch["input_id"].tolist()
