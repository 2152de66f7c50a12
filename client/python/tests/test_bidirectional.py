"""Tests of batches with `subgraph_type="bidirectional"`."""

import pytest
import torch
from bpb_gnn import LinkNeighborLoader, NeighborLoader
from torch_geometric.data import Data, HeteroData

RING = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
BUYS = ("user", "buys", "item")
SOLD_TO = ("item", "sold_to", "user")
OPTIONS = {"subgraph_type": "bidirectional", "batch_size": 50, "seed": 0}


def list_pairs(edge_index):
    return list(map(tuple, edge_index.T.tolist()))


@pytest.mark.parametrize(
    ("loader_class", "options"),
    [
        (NeighborLoader, {}),
        (NeighborLoader, {"edge_ids": False}),
        (NeighborLoader, {"device": "cpu", "device_cache": "auto"}),
        (LinkNeighborLoader, {"edge_label_index": RING}),
    ],
)
def test_edge_columns_have_a_row_for_each_edge(open_ingested, loader_class, options):
    edge_index = torch.randint(60, (2, 900), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(900)
    data = Data(edge_index=edge_index, edge_time=positions, edge_weight=positions / 2)
    data.edge_attr = torch.stack([positions, -positions], dim=1).float()
    graph = open_ingested(data)
    batch = next(iter(loader_class(graph, [4, 4], **OPTIONS, **options)))
    directional_options = OPTIONS | options | {"subgraph_type": "directional"}
    directional = next(iter(loader_class(graph, [4, 4], **directional_options)))

    sampled = set(list_pairs(directional.n_id[directional.edge_index]))
    pairs = list_pairs(batch.n_id[batch.edge_index])
    assert sorted(pairs) == sorted(sampled | {pair[::-1] for pair in sampled})
    edge_ids = batch.edge_time
    assert list_pairs(edge_index[:, edge_ids]) == [
        pair if pair in sampled else pair[::-1] for pair in pairs
    ]
    assert torch.equal(batch.edge_attr, data.edge_attr[edge_ids])
    assert torch.equal(batch.edge_weight, data.edge_weight[edge_ids])
    assert "edge_ids" in options or torch.equal(batch.e_id, edge_ids)


def test_heterogeneous_batches_merge_each_edge_type_with_its_reverse(open_ingested):
    data = HeteroData()
    data["user"].x = torch.eye(4)
    data["item"].x = torch.eye(4)
    data[BUYS].edge_index = RING
    data[SOLD_TO].edge_index = RING.flip(0)
    data[BUYS].edge_weight = data[SOLD_TO].edge_weight = torch.arange(4.0)
    data[BUYS].edge_attr = torch.eye(4)
    graph = open_ingested(data)
    with pytest.raises(ValueError, match="edge_attr shapes"):
        NeighborLoader(graph, [2], "user", **OPTIONS)
    (batch,) = NeighborLoader(graph, [2], ("user", [2]), columns=["edge_weight"], **OPTIONS)
    assert batch["item"].n_id.tolist() == [3]
    for edge_type in BUYS, SOLD_TO:
        assert batch[edge_type].edge_index.tolist() == [[0], [0]]
        assert batch[edge_type].edge_weight.tolist() == [2]
