"""Tests that labels keep their shape and values, and that a change of dtype is reported."""

import bpb_gnn
import pytest
import torch
from torch_geometric.data import Data

NODE_COUNT = 8
RING = torch.stack([torch.arange(NODE_COUNT), torch.arange(NODE_COUNT).roll(1)])
VALUES = torch.randn(NODE_COUNT, 6, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(NODE_COUNT) % 3


def assert_labels_equal(graph, expected):
    host_batch, device_batch = (
        next(iter(bpb_gnn.NeighborLoader(graph, [0], batch_size=NODE_COUNT, **options)))
        for options in ({}, {"device": "cpu", "device_cache": "auto"})
    )
    store = bpb_gnn.FeatureStore(graph)
    stored = torch.from_numpy(graph.rows("y")), store.get_tensor(None, "y", None)
    for actual in host_batch.y, device_batch.y, *stored:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert store.get_tensor_size(None, "y") == expected.shape
    assert store.get_tensor(None, "y", 3).shape == expected[3].shape


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(VALUES[:, 0], id="float vector"),
        pytest.param(CLASSES, id="integer vector"),
        pytest.param(VALUES, id="float matrix"),
        pytest.param(VALUES[:, :1], id="float column"),
        pytest.param(CLASSES[:, None], id="integer column"),
        pytest.param(
            VALUES.sign(),
            id="matrix of 1 and -1",
        ),
    ],
)
def test_labels_keep_their_shape(open_ingested, labels):
    assert_labels_equal(open_ingested(Data(edge_index=RING, y=labels)), labels)


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (VALUES[:, 0].double(), "float32"),
        ((VALUES > 0).long(), "float32"),
        (CLASSES > 0, "int64"),
    ],
)
def test_label_dtype_change_warns(open_ingested, labels, dtype):
    with pytest.warns(UserWarning, match=f"y has dtype .*, and batches give it as {dtype}"):
        graph = open_ingested(Data(edge_index=RING, y=labels))
    assert_labels_equal(graph, labels.to(getattr(torch, dtype)))


@pytest.mark.parametrize(
    "labels",
    [VALUES.view(-1, 2, 3), CLASSES - 100, CLASSES + 2**24, CLASSES[:, None].repeat(1, 2) + 2**24],
)
def test_unrepresentable_labels_are_rejected(open_ingested, labels):
    with pytest.raises(ValueError, match="labels.npy"):
        open_ingested(Data(edge_index=RING, y=labels))
