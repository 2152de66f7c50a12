"""Tests of the contents and order of the batches of homogeneous graphs."""

import bpb_gnn
import numpy as np
import pytest
import torch
import torch_geometric
from bpb_gnn import NeighborLoader
from conftest import (
    NODE_COUNT,
    assert_batch_matches,
    get_batch_ids,
    run_bpb,
    run_stores,
    start_python,
)
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE


def list_ids_by_hop(batch):
    nodes = batch.n_id.split(batch.num_sampled_nodes)
    edges = batch.e_id.split(batch.num_sampled_edges)
    return [sorted(part.tolist()) for part in (*nodes, *edges)]


def test_full_fanout_batch_equals_breadth_first_search(data, graph):
    seeds = torch.tensor([0, 1, 2, 5, 700, 3, 41])
    batches = list(NeighborLoader(graph, [-1, -1], seeds, batch_size=3))
    for batch, batch_seeds in zip(batches, seeds.split(3), strict=True):
        assert_batch_matches(data, batch)
        nodes = [sorted(batch_seeds.tolist())]
        edges = []
        for _ in range(2):
            edges.append(
                torch.isin(data.edge_index[1], torch.tensor(nodes[-1])).nonzero()[:, 0].tolist()
            )
            nodes.append(sorted(set(data.edge_index[0, edges[-1]].tolist()).difference(*nodes)))
        assert list_ids_by_hop(batch) == nodes + edges
        assert torch.equal(batch.n_id[: batch.batch_size], batch_seeds)


@pytest.mark.skipif(not torch_geometric.typing.WITH_PYG_LIB, reason="PyG's sampler needs pyg-lib")
@pytest.mark.parametrize("inputs", ["mask", "ids", "all"])
def test_batches_and_model_outputs_match_pyg(data, graph, inputs):
    nodes = {"mask": data.train_mask, "ids": torch.randperm(NODE_COUNT)[:200], "all": None}[inputs]
    model = GraphSAGE(7, 16, 2, 5)
    columns = list(graph.shapes.keys() - {"degree"})
    pyg_loader = torch_geometric.loader.NeighborLoader(data, [-1, -1], nodes, batch_size=64)
    bpb_loader = NeighborLoader(graph, [-1, -1], nodes, batch_size=64, columns=columns)
    assert len(bpb_loader) == len(pyg_loader)
    for actual, expected in zip(bpb_loader, pyg_loader, strict=True):
        assert set(actual.keys()) == {*expected.keys(), "num_nodes", "node_index"}
        assert list_ids_by_hop(actual) == list_ids_by_hop(expected)
        for key in expected.keys():
            assert type(actual[key]) is type(expected[key]), key
            assert getattr(actual[key], "dtype", None) == getattr(expected[key], "dtype", None), key
        for key in ["n_id", "input_id", *columns]:
            assert torch.equal(
                actual[key][: actual.batch_size], expected[key][: expected.batch_size]
            ), key
        outputs = [
            model(batch.x, batch.edge_index)[: batch.batch_size] for batch in (actual, expected)
        ]
        assert torch.allclose(*outputs, atol=1e-5)


def test_layer_trimming_preserves_seed_outputs(embedded_graph):
    model = GraphSAGE(7, 16, 3, 5)
    for batch in NeighborLoader(embedded_graph, [4, 3, 2], "train", batch_size=100, shuffle=True):
        counts = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        untrimmed = model(batch.x, batch.edge_index)
        trimmed = model(batch.x, batch.edge_index, **counts)
        assert len(trimmed) < len(untrimmed)
        assert torch.allclose(untrimmed[: batch.batch_size], trimmed[: batch.batch_size], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "batching": "balanced"},
        {"shuffle": True, "sampler": "labor", "order": "proximity"},
        {"shuffle": True, "batch_memory": "8KiB"},
        {"batching": "balanced", "batch_memory": "8KiB"},
    ],
    ids=str,
)
def test_ranks_cover_each_input_once_with_equal_step_counts(data, graph, options):
    inputs = torch.cat([torch.arange(401), torch.tensor([7, 7, 7, 300])])
    input_ids = []
    total_weight = 0
    for rank in range(3):
        loader = NeighborLoader(
            graph, [3, 3], inputs, batch_size=45, rank=rank, world_size=3, **options
        )
        batches = list(loader)
        assert len(loader) == 3 == sum(batch.get("ends_step", True) for batch in batches)
        assert ("batch_memory" in options) == (len(batches) > 3)
        for batch in batches:
            assert_batch_matches(data, batch)
            assert torch.equal(inputs[batch.input_id], batch.n_id[: batch.batch_size])
            input_ids += batch.input_id.tolist()
            total_weight += batch.get("loss_weight", torch.zeros(1)).sum()
    assert sorted(input_ids) == list(range(len(inputs)))
    assert total_weight == pytest.approx(9 if options.keys() & {"batching", "batch_memory"} else 0)


def test_block_sampler_batches_have_loss_weights(data, graph):
    for batch in NeighborLoader(
        graph, [3, 3], "train", batch_size=50, sampler="block", block_nodes=400
    ):
        assert_batch_matches(data, batch)
        assert len(batch.loss_weight) == batch.batch_size


def test_dataset_and_cluster_yield_identical_batches(embedded_graph, graph):
    actual, expected = (
        NeighborLoader(source, [5, 5], "train", batch_size=64, shuffle=True, seed=3)
        for source in (embedded_graph, graph)
    )
    assert list(map(get_batch_ids, actual)) == list(map(get_batch_ids, expected))


def test_edge_ids_are_correct_when_read_from_disk(tmp_path):
    rng = torch.Generator().manual_seed(1)
    node_count = 200_000
    edges = torch.randint(200_000, (2, 6_000_000), generator=rng)
    data = Data(x=torch.randn(node_count, 64), y=torch.arange(node_count) % 3, edge_index=edges)
    dataset = bpb_gnn.ingest(data, tmp_path / "dataset")
    with run_stores(
        dataset, tmp_path, 2, "--dram", "40MiB", "--batch-size", "32", "--threads", "1"
    ):
        assert "on disk;" in (tmp_path / "0.log").read_text()
        for graph in bpb_gnn.open(dataset, dram="48MiB", batch_size=32), bpb_gnn.open(tmp_path):
            for sampler in "neighbor", "labor":
                for batch in NeighborLoader(
                    graph, [5, 5], range(640), batch_size=32, sampler=sampler
                ):
                    assert_batch_matches(data, batch)


def test_batch_sizes_with_drop_last_and_empty_inputs(embedded_graph):
    def list_batch_sizes(seed_count, **options):
        loader = NeighborLoader(embedded_graph, [2], range(seed_count), batch_size=10, **options)
        batch_sizes = [batch.batch_size for batch in loader]
        assert len(batch_sizes) == len(loader)
        return batch_sizes

    assert (list_batch_sizes(25), list_batch_sizes(25, drop_last=True)) == ([10, 10, 5], [10, 10])
    assert list_batch_sizes(0) == list_batch_sizes(9, drop_last=True) == []
    assert [list_batch_sizes(41, drop_last=True, rank=rank, world_size=2) for rank in (0, 1)] == [
        [10, 10]
    ] * 2
    assert [list_batch_sizes(1, rank=rank, world_size=2) for rank in (0, 1)] == [[0], [1]]


def test_epochs_differ_and_are_determined_by_torch_seed(embedded_graph):
    def collect_epochs(seed):
        torch.manual_seed(seed)
        loader = NeighborLoader(embedded_graph, [2], "train", batch_size=64, shuffle=True)
        return [list(map(get_batch_ids, loader)) for _ in range(3)]

    epochs = collect_epochs(1)
    assert epochs == collect_epochs(1) != collect_epochs(2) and epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("persistent", [None, False, True])
def test_load_state_dict_resumes_at_next_batch(graph, persistent):
    def create_loader():
        options = {"shuffle": True, "batching": "balanced", "persistent_workers": persistent}
        return NeighborLoader(graph, [3, 3], "train", batch_size=100, **options)

    loader = create_loader()
    all_batches = []
    states = []
    for _ in range(4):
        for batch in loader:
            all_batches.append(get_batch_ids(batch))
            states.append(loader.state_dict())
    for completed_steps in 2, len(loader), len(loader) + 1:
        resumed = create_loader()
        resumed.load_state_dict(states[completed_steps - 1])
        remaining = [get_batch_ids(batch) for _ in range(2) for batch in resumed]
        assert (
            len(remaining) > len(loader)
            and remaining == all_batches[completed_steps:][: len(remaining)]
        )
    loader.set_epoch(1)
    assert get_batch_ids(next(iter(loader))) == all_batches[len(loader)]
    with pytest.raises(ValueError, match=r"state\['steps'\] is"):
        NeighborLoader(graph, [3], "test").load_state_dict(states[0])


def test_column_transform_and_device_options_apply_to_batches(data, embedded_graph):
    def load_first_batch(**options):
        return next(
            iter(NeighborLoader(embedded_graph, [3], "valid", batch_size=9, seed=0, **options))
        )

    batch = load_first_batch(
        columns=["val_mask", "degree"], edge_ids=False, num_workers=4, pin_memory=True
    )
    assert not {"x", "y", "e_id"} & set(batch.keys())
    assert torch.equal(batch.val_mask, data.val_mask[batch.n_id]) and batch.val_mask[:9].all()
    assert load_first_batch(transform=lambda batch: batch.batch_size) == 9
    assert load_first_batch(device="meta").x.is_meta
    assert load_first_batch(subgraph_type="bidirectional").is_undirected()


@pytest.mark.parametrize("options", [{}, {"device": "meta"}, {"device": "cpu", "device_cache": 0}])
def test_stop_iteration_in_transform_raises_runtime_error(embedded_graph, options):
    values = iter(range(2))

    def attach_value(batch):
        batch.value = next(values)
        return batch

    loader = NeighborLoader(embedded_graph, [2], "train", transform=attach_value, **options)
    with pytest.raises(RuntimeError, match="transform raised StopIteration"):
        list(loader)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_nodes": [5, NODE_COUNT]}, ValueError, f"no node {NODE_COUNT}"),
        ({"input_nodes": [-1]}, ValueError, "no node -1"),
        ({"input_nodes": [0.5]}, TypeError, "float64"),
        ({"input_nodes": np.ones(5, bool)}, ValueError, "mask has 5 entries"),
        ({"input_nodes": "holdout"}, ValueError, "train, valid and test"),
        ({"columns": ["z"]}, ValueError, "the graph has .*x, y"),
        ({"num_neighbors": [-2]}, ValueError, "-1 for all"),
        ({"num_neighbors": [1] * 17}, ValueError, "16 hops"),
        ({"batch_size": 0}, ValueError, "batch_size cannot be"),
        ({"sampler": "lab"}, ValueError, "labor"),
        ({"batch_sise": 4}, TypeError, "batch_sise"),
        ({"dram": "1GiB"}, TypeError, "bpb_gnn.open"),
        ({"rank": 2, "world_size": 2}, ValueError, "below world_size"),
        ({"replace": True}, NotImplementedError, "replace"),
        ({"num_neighbors": [-1], "batch_memory": 4000}, MemoryError, "node 0 alone"),
    ],
    ids=str,
)
def test_invalid_loader_options_raise_descriptive_errors(embedded_graph, options, error, message):
    with pytest.raises(error, match=message):
        list(NeighborLoader(embedded_graph, **{"num_neighbors": [2]} | options))


def test_open_errors_name_missing_path_memory_or_edge_ids(tmp_path, dataset):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        bpb_gnn.open(tmp_path / "nowhere")
    with pytest.raises(MemoryError, match="MiB of memory is needed"):
        bpb_gnn.open(dataset, dram="1KiB")
    graph = bpb_gnn.open(dataset, edge_ids=False)
    assert "e_id" not in next(iter(NeighborLoader(graph, [2])))
    with pytest.raises(ValueError, match="without its edges' ids"):
        NeighborLoader(graph, [2], edge_ids=True)


def test_array_loader_does_not_import_torch(dataset):
    process = start_python(
        """
batch = next(iter(bpb_gnn.ArrayLoader(bpb_gnn.open(sys.argv[1]), [2, 2], batch_size=8)))
print(type(batch["x"]).__name__, batch["x"].shape[1], batch["n_id"][:3], "torch" in sys.modules)
""",
        dataset,
    )
    assert process.communicate(timeout=60)[0] == "ndarray 7 [0 1 2] False\n"


def test_pyg_graphsage_reaches_reference_accuracy_on_cora(cora_directory, tmp_path):
    run_bpb("ingest", tmp_path / "cora", "--from", cora_directory, "--normalize", "l1")
    graph = bpb_gnn.open(tmp_path / "cora")
    accuracies = []
    columns = ["x", "y", "val_mask", "test_mask"]
    (full_batch,) = NeighborLoader(graph, [-1], batch_size=graph.num_nodes, columns=columns)
    for seed in range(5):
        torch.manual_seed(seed)
        model = GraphSAGE(graph.num_features, 64, 2, graph.num_classes, dropout=0.5)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
        scores = []
        loader = NeighborLoader(graph, [10, 10], "train", batch_size=64, shuffle=True)
        for epoch in range(50):
            for batch in loader:
                logits = model.train()(batch.x, batch.edge_index)[: batch.batch_size]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, batch.y[: batch.batch_size]).backward()
                optimizer.step()
            if epoch % 3 == 1:
                with torch.no_grad():
                    is_correct = (
                        model.eval()(full_batch.x, full_batch.edge_index).argmax(1) == full_batch.y
                    ).float()
                scores.append([float(is_correct[full_batch[mask]].mean()) for mask in columns[2:]])
        accuracies.append(max(scores, key=lambda pair: pair[0])[1])
    assert np.mean(accuracies) == pytest.approx(0.807, abs=0.015)
