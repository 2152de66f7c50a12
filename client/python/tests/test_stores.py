"""Tests of PyG's loaders with `FeatureStore`, `GraphStore` and `NeighborSampler`."""

import bpb_gnn
import pytest
import torch
from conftest import NODE_COUNT, assert_batch_matches
from torch_geometric.loader import NodeLoader


@pytest.mark.parametrize("workers", [(0, None), (2, "fork"), (1, "spawn")], ids=str)
def test_pyg_node_loader_works_with_fork_and_spawn_workers(data, graph, workers):
    stores = bpb_gnn.FeatureStore(graph), bpb_gnn.GraphStore(graph)
    options = {
        "num_workers": workers[0],
        "multiprocessing_context": workers[1],
        "timeout": 90 * workers[0],
    }
    sampler = bpb_gnn.NeighborSampler(graph, [-1, -1])
    pyg_loader = NodeLoader(
        stores, sampler, data.train_mask, batch_size=50, filter_per_worker=True, **options
    )
    bpb_loader = bpb_gnn.NeighborLoader(graph, [-1, -1], data.train_mask, batch_size=50)
    for actual, expected in zip(pyg_loader, bpb_loader, strict=True):
        assert_batch_matches(data, actual)
        assert torch.equal(actual.e_id, expected.e_id) and torch.equal(
            actual.input_id, expected.input_id
        )


def test_sampling_differs_each_time_and_downloads_no_topology(cluster_file, monkeypatch):
    monkeypatch.delattr(bpb_gnn.GraphStore, "_get_edge_index")
    graph = bpb_gnn.open(cluster_file)
    stores = bpb_gnn.FeatureStore(graph, ["y"]), bpb_gnn.GraphStore(graph)
    loader = NodeLoader(stores, bpb_gnn.NeighborSampler(graph, [4]), torch.tensor([0, 0]))
    first, second = loader
    assert first.x is None and first.num_edges == 4 and not torch.equal(first.n_id, second.n_id)


def test_feature_store_accepts_every_index_type(data, graph):
    store = bpb_gnn.FeatureStore(graph)
    for index in [torch.tensor([5, 3, 5]), torch.arange(0), slice(2, 40, 3), 7, data.val_mask]:
        assert torch.equal(store.get_tensor(None, "x", index), data.x[index])
        assert store.get_tensor_size(None, "x", index) == data.x[index].shape
    assert torch.equal(store.get_tensor(None, "y", None), data.y)
    assert (
        store.get_tensor_size(None, "y") == (NODE_COUNT,)
        and store.get_tensor_size(None, "z") is None
    )
    with pytest.raises(KeyError, match="'z'"):
        store.get_tensor(None, "z", None)
    with pytest.raises(TypeError, match="is read-only"):
        store.put_tensor(data.x, None, "x", None)


def test_graph_store_returns_edges_in_input_order(data, graph):
    store = bpb_gnn.GraphStore(graph)
    assert torch.equal(torch.stack(store.get_edge_index(None, "coo")), data.edge_index)
    assert torch.equal(store.csc()[1].diff(), data.edge_index[1].bincount(minlength=NODE_COUNT))
