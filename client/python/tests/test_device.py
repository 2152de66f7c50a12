"""Tests of batches built on a device: the emulator, or a GPU under `make test-gpu`."""

import gc
import os

import bpb_gnn
import pytest
import torch
from conftest import NODE_COUNT, run_bpb
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.transforms import NormalizeFeatures

USE_GPU = "BPB_TEST_GPU" in os.environ
DEVICE = "cuda" if USE_GPU else "cpu"
requires_gpu = pytest.mark.skipif(not USE_GPU, reason="requires a GPU")


def assert_same_batch(actual, expected, tolerance=0):
    assert sorted(actual.keys()) == sorted(expected.keys())
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert actual[key].device.type == DEVICE, key
            torch.testing.assert_close(
                actual[key].cpu(), value, rtol=tolerance, atol=tolerance, equal_nan=True
            )
        else:
            assert actual[key] == value, key


def create_loaders(graph, cache_size, fanouts=(5, 3), nodes="train", **options):
    options = {"batch_size": 100, "shuffle": True, "seed": 3} | options
    device_loader = bpb_gnn.NeighborLoader(
        graph, fanouts, nodes, device=DEVICE, device_cache=cache_size, **options
    )
    return device_loader, bpb_gnn.NeighborLoader(graph, fanouts, nodes, **options)


def assert_same_epochs(actual, expected):
    for _ in range(2):
        # Every batch is kept, so none may share memory with a later one.
        pairs = list(zip(actual, expected, strict=True))
        assert len(pairs) >= len(expected) > 0
        for pair in pairs:
            assert_same_batch(*pair)


@pytest.mark.parametrize("cache_size", [0, "12KiB", "auto"])
def test_device_batches_match_host_for_every_cache_size(graph, cache_size):
    actual, expected = create_loaders(graph, cache_size)
    assert_same_epochs(actual, expected)
    limits = {0: (0, 0), "12KiB": (11_000, 12_288), "auto": (NODE_COUNT * 28, NODE_COUNT * 200)}
    assert limits[cache_size][0] <= actual.device_cache_bytes <= limits[cache_size][1]
    assert expected.device_cache_bytes is None


@pytest.mark.parametrize(
    "options",
    [
        {"fanouts": [-1, -1], "nodes": [0, 1, 2, 0, 2, 5], "shuffle": False, "batch_size": 5},
        {"columns": ["val_mask", "degree", "y"], "edge_ids": False, "user_ids": True},
        {"columns": []},
        {"batching": "balanced", "batch_size": 30},
        {"sampler": "labor"},
        {"rank": 1, "world_size": 2, "drop_last": True},
        {"subgraph_type": "bidirectional"},
    ],
    ids=str,
)
def test_device_batches_match_host_for_loader_options(embedded_graph, options):
    assert_same_epochs(*create_loaders(embedded_graph, "12KiB", **options))


def test_device_batches_match_host_with_edge_columns_text_ids_and_multilabels(data, tmp_path):
    edge_count = data.num_edges
    data_with_columns = Data(
        x=data.x,
        y=(data.x[:, :3] > 0).long(),
        edge_index=data.edge_index,
        edge_attr=torch.randn(edge_count, 3),
        edge_weight=torch.rand(edge_count),
        edge_time=torch.arange(edge_count),
        train_mask=data.train_mask,
    )
    graph = bpb_gnn.open(bpb_gnn.ingest(data_with_columns, tmp_path / "columns", dtype="int8"))
    (tmp_path / "edges.csv").write_text("a,b\nb,c\nc,a\nd,a\n")
    text_id_graph = bpb_gnn.open(
        bpb_gnn.ingest(out=tmp_path / "text", edges=tmp_path / "edges.csv")
    )
    for cache_size in [0, "auto"]:
        actual, expected = create_loaders(graph, cache_size)
        assert {"edge_attr", "edge_weight", "edge_time"} <= set(next(iter(actual)).keys())
        next(iter(expected))
        assert_same_epochs(actual, expected)
        assert_same_epochs(*create_loaders(text_id_graph, cache_size, nodes=None))


def test_device_loader_supports_micro_batches_transforms_and_resume(embedded_graph):
    loader, _ = create_loaders(embedded_graph, "auto", batch_memory="16KiB")
    micro_batches = list(loader)
    assert (
        len(micro_batches)
        > len(loader)
        == sum(micro_batch.ends_step for micro_batch in micro_batches)
    )
    assert (
        max(micro_batch.x.nbytes + micro_batch.n_id.nbytes for micro_batch in micro_batches)
        <= 16 << 10
    )

    actual, expected = create_loaders(embedded_graph, "auto", transform=NormalizeFeatures())
    next(iter(actual))
    restored, _ = create_loaders(embedded_graph, 0, transform=NormalizeFeatures())
    restored.load_state_dict(actual.state_dict())
    for pair in zip(restored, list(expected)[1:], strict=True):
        assert_same_batch(*pair, tolerance=1e-6)


def test_device_batches_outlive_their_loader(embedded_graph):
    actual, expected = create_loaders(embedded_graph, "auto")
    batch = next(iter(actual))
    del actual
    gc.collect()
    assert_same_batch(batch, next(iter(expected)))


def test_invalid_device_cache_raises_descriptive_errors(embedded_graph):
    with pytest.raises(ValueError, match="not .auto. or a size"):
        create_loaders(embedded_graph, "plenty")
    with pytest.raises(ValueError, match="needs node seeds without times"):
        bpb_gnn.LinkNeighborLoader(embedded_graph, [2], device=DEVICE, device_cache=0)
    with pytest.raises(ValueError, match="requires a device"):
        bpb_gnn.NeighborLoader(embedded_graph, [2], device_cache=0)


def test_pyg_model_learns_cora_from_device_batches(cora_directory, tmp_path):
    cora_dataset = tmp_path / "cora"
    run_bpb("ingest", cora_dataset, "--from", cora_directory)
    graph = bpb_gnn.open(cora_dataset)
    torch.manual_seed(0)
    model = GraphSAGE(graph.num_features, 32, 2, graph.num_classes, dropout=0.5).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader, _ = create_loaders(graph, "auto", [5, 5], batch_size=70)
    for _ in range(8):
        for batch in loader:
            optimizer.zero_grad()
            logits = model(batch.x, batch.edge_index)[: batch.batch_size]
            torch.nn.functional.cross_entropy(logits, batch.y[: batch.batch_size]).backward()
            optimizer.step()
    batch = next(iter(create_loaders(graph, "auto", [-1, -1], "test", batch_size=1000)[0]))
    is_correct = model.eval()(batch.x, batch.edge_index).argmax(1) == batch.y
    assert is_correct[: batch.batch_size].float().mean() > 0.74


@requires_gpu
def test_loaders_share_a_complete_cache_and_use_the_current_stream(generated_dataset):
    graph = bpb_gnn.open(generated_dataset)
    actual, expected = create_loaders(graph, None, batch_size=500)
    next(iter(actual))
    actual.set_epoch(0)
    torch.cuda.synchronize()
    free_bytes = torch.cuda.mem_get_info()[0]
    second_loader, _ = create_loaders(graph, None, nodes="test")
    assert free_bytes - torch.cuda.mem_get_info()[0] < second_loader.device_cache_bytes / 2
    with torch.cuda.stream(torch.cuda.Stream()):
        sums = []
        for batch in actual:
            torch.cuda._sleep(20_000_000)
            sums.append(batch.n_id.sum())
        assert [int(value) for value in sums] == [int(batch.n_id.sum()) for batch in expected]


@requires_gpu
def test_pinned_host_batches_survive_asynchronous_copies_and_forks(generated_dataset):
    torch.zeros(1, device="cuda")
    options = {"batch_size": 500, "seed": 0, "threads": 1}
    loader = bpb_gnn.NeighborLoader(bpb_gnn.open(generated_dataset), [10, 10], None, **options)
    copies = []
    for batch in loader:
        assert batch.x.is_pinned() and batch.edge_index.is_pinned()
        # The copy is still queued when the batch's slot is released.
        torch.cuda._sleep(20_000_000)
        copies.append(batch.to("cuda", non_blocking=True))
    for copy, batch in zip(copies, loader, strict=True):
        assert torch.equal(copy.n_id[:500].cpu(), batch.n_id[:500])
    loader.set_epoch(0)
    for pair in zip(copies, loader, strict=True):
        assert_same_batch(*pair)
    expected_sum = pair[1].x.numpy().sum()
    if (child_pid := os.fork()) == 0:
        os._exit(int(pair[1].x.numpy().sum() != expected_sum))
    assert os.waitpid(child_pid, 0)[1] == 0


@requires_gpu
def test_link_batches_are_copied_to_the_gpu(embedded_graph):
    options = {"batch_size": 500, "seed": 0, "neg_sampling": "binary"}
    actual = bpb_gnn.LinkNeighborLoader(embedded_graph, [3, 3], device="cuda", **options)
    assert_same_epochs(actual, bpb_gnn.LinkNeighborLoader(embedded_graph, [3, 3], **options))
