"""Tests of node selection by id and by `node_index`, when ids are not row numbers."""

from pathlib import Path

import bpb_gnn
import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric
from bpb_gnn import LinkNeighborLoader, NeighborLoader, NodeIndex
from torch_geometric.loader import NodeLoader

NODE_COUNT = 300
SHUFFLED = np.random.default_rng(0).permutation(NODE_COUNT)
IDS = {
    "dense": SHUFFLED,
    "from one": SHUFFLED + 1,
    "sparse": (SHUFFLED - 100) * 10**12,
    "text": np.array([f"u{number}" for number in SHUFFLED]),
    "numerals": np.array([*map(str, SHUFFLED[1:]), "007"]),
}
EDGES = np.random.default_rng(1).integers(NODE_COUNT, size=(2, 900))


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """A graph for each kind of id. A node's only feature is its row in the input."""
    graphs = {}
    for kind, ids in IDS.items():
        directory = bpb_gnn.ingest(
            out=tmp_path_factory.mktemp("ids") / "dataset",
            nodes=pd.DataFrame({"id": ids, "position": np.arange(NODE_COUNT) * 1.0}),
            edges=pd.DataFrame({"src": ids[EDGES[0]], "dst": ids[EDGES[1]]}),
            train=ids[:40],
        )
        graphs[kind] = bpb_gnn.open(directory)
    return graphs


def get_input_rows(batch):
    return batch.x[:, 0].long().numpy()


@pytest.mark.parametrize("kind", ["text", "numerals"])
def test_integer_does_not_select_another_node_when_ids_are_text(graphs, kind):
    graph = graphs[kind]
    for select in [
        graph.nodes,
        graph.user_ids,
        lambda nodes: graph.rows("x", nodes),
        lambda nodes: NeighborLoader(graph, [1], nodes),
        lambda nodes: LinkNeighborLoader(graph, [1], [nodes, nodes]),
    ]:
        for nodes in [12, 50], torch.tensor([12, 50]), np.arange(NODE_COUNT) < 2:
            with pytest.raises(ValueError, match="bpb_gnn.NodeIndex"):
                select(nodes)
    assert graph.rows("x", IDS[kind][[12, 50]]).tolist() == [[12], [50]]
    assert graph.rows("x", []).shape == (0, 1)


@pytest.mark.parametrize("options", [{}, {"device": "cpu", "device_cache": "auto"}], ids=str)
@pytest.mark.parametrize("kind", IDS)
def test_node_index_is_the_input_row_and_selects_the_same_nodes(graphs, kind, options):
    graph = graphs[kind]
    (full_batch,) = NeighborLoader(graph, [1], batch_size=NODE_COUNT, **options)
    assert full_batch.node_index.tolist() == get_input_rows(full_batch).tolist()
    (batch,) = NeighborLoader(graph, [3], graph.nodes("train")[::2], batch_size=20, **options)
    rows = get_input_rows(batch)
    assert rows[:20].max() < 40
    assert batch.node_index.tolist() == rows.tolist()
    assert graph.user_ids(NodeIndex(batch.node_index)) == IDS[kind][rows].tolist()
    assert graph.nodes(NodeIndex(batch.node_index)).tolist() == batch.n_id.tolist()
    assert graph.user_ids(NodeIndex(np.arange(NODE_COUNT) < 40)) == IDS[kind][:40].tolist()
    for index in -1, NODE_COUNT:
        with pytest.raises(ValueError, match=f"node_index {index} is out of range"):
            graph.rows("x", NodeIndex([index]))
    assert "node_index" not in next(iter(NeighborLoader(graph, [1], node_index=False, **options)))


def test_released_datasets_have_a_dense_node_index():
    fixtures = Path(__file__).parents[3] / "tests/fixtures/v1"
    for name, node_type in ("plain", None), ("typed", "user"):
        graph = bpb_gnn.open(fixtures / name)
        (batch,) = NeighborLoader(graph, [0], node_type, batch_size=100, user_ids=True)
        store = batch[node_type] if node_type else batch
        assert sorted(store.node_index.tolist()) == list(range(store.batch_size))
        index = NodeIndex(store.node_index)
        assert graph.user_ids((node_type, index) if node_type else index) == store.user_id


def test_stores_reject_integers_that_could_be_text_ids(graphs):
    graph = graphs["numerals"]
    store = bpb_gnn.FeatureStore(graph)
    assert store.get_tensor(None, "x", np.array(["007"])).tolist() == [[NODE_COUNT - 1]]
    with pytest.raises(ValueError, match="node_index=True"):
        store.get_tensor(None, "x", torch.tensor([12]))
    stores = bpb_gnn.FeatureStore(graph, node_index=True), bpb_gnn.GraphStore(graph)
    with pytest.raises(ValueError, match="node_index=True"):
        list(NodeLoader(stores, bpb_gnn.NeighborSampler(graph, [1]), torch.tensor([12])))
    with pytest.raises(ValueError, match="ids are text"):
        bpb_gnn.FeatureStore(graphs["sparse"], node_index=True)


@pytest.mark.parametrize("kind", IDS)
def test_compressed_layouts_follow_the_order_of_nodes(graphs, kind):
    store = bpb_gnn.GraphStore(graphs[kind])
    rows = graphs[kind].rows("x")[:, 0].astype(int)
    sources, column_pointer, column_order = store.csc()
    row_pointer, targets, row_order = store.csr()
    for pointer, minor, order, edges in [
        (column_pointer, sources, column_order, EDGES[::-1]),
        (row_pointer, targets, row_order, EDGES),
    ]:
        major = torch.arange(NODE_COUNT).repeat_interleave(pointer.diff())
        assert np.array_equal(rows[torch.stack([major, minor])], edges[:, order])


def assert_has_every_incoming_edge(graph, ids, batch):
    rows = get_input_rows(batch)
    assert graph.nodes(ids[rows]).tolist() == batch.n_id.tolist()
    assert sorted(rows[:40]) == list(range(40))
    assert sorted(batch.e_id.tolist()) == np.flatnonzero(EDGES[1] < 40).tolist()
    assert np.array_equal(rows[batch.edge_index], EDGES[:, batch.e_id])


@pytest.mark.parametrize("kind", IDS)
def test_pyg_node_loader_works_with_any_ids(graphs, kind):
    graph = graphs[kind]
    options = {"node_index": kind == "numerals"}
    stores = bpb_gnn.FeatureStore(graph, **options), bpb_gnn.GraphStore(graph)
    sampler = bpb_gnn.NeighborSampler(graph, [-1], **options)
    (batch,) = NodeLoader(stores, sampler, torch.from_numpy(graph.nodes("train")), batch_size=40)
    assert_has_every_incoming_edge(graph, IDS[kind], batch)


requires_pyg_lib = pytest.mark.skipif(
    not torch_geometric.typing.WITH_PYG_LIB, reason="PyG's sampler needs pyg-lib"
)


@requires_pyg_lib
@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in IDS]
    + [
        ("sparse", {"disjoint": True}),
        ("sparse", {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}),
    ],
    ids=str,
)
def test_pyg_sampler_works_with_any_ids(graphs, kind, options):
    graph = graphs[kind]
    stores = bpb_gnn.FeatureStore(graph, node_index=kind == "numerals"), bpb_gnn.GraphStore(graph)
    seeds = torch.from_numpy(graph.nodes("train"))
    (batch,) = torch_geometric.loader.NeighborLoader(stores, [-1], seeds, batch_size=40, **options)
    assert_has_every_incoming_edge(graph, IDS[kind], batch)
    with pytest.raises(ValueError, match="no node 123456789"):
        list(torch_geometric.loader.NeighborLoader(stores, [-1], torch.tensor([123456789])))


@requires_pyg_lib
def test_pyg_link_loader_works_with_sparse_ids(graphs):
    stores = bpb_gnn.FeatureStore(graphs["sparse"]), bpb_gnn.GraphStore(graphs["sparse"])
    links = torch.from_numpy(IDS["sparse"][EDGES[:, :9]])
    (batch,) = torch_geometric.loader.LinkNeighborLoader(stores, [2], (None, links), batch_size=9)
    assert torch.equal(batch.n_id[batch.edge_label_index], links)
    assert np.array_equal(get_input_rows(batch)[batch.edge_label_index], EDGES[:, :9])
