"""Tests of `bpb_gnn.ingest`, and of the ids and feature names that it stores."""

import json
import warnings

import bpb_gnn
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import scipy.sparse
import torch
from bpb_gnn._ingest import _save_input
from torch_geometric.data import Data, HeteroData

RING = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])


def test_data_arrays_and_sparse_matrices_ingest_identically(data, embedded_graph, open_ingested):
    splits = {
        "train": data.train_mask.nonzero()[:, 0],
        "valid": data.val_mask,
        "test": data.test_mask.numpy(),
    }
    for features in data.x.numpy(), scipy.sparse.coo_array(data.x.numpy()), data.x.to_sparse():
        graph = open_ingested(
            edges=data.edge_index.T, features=features, labels=data.y.tolist(), **splits
        )
        assert all(
            np.array_equal(graph.rows(name), embedded_graph.rows(name))
            for name in embedded_graph.shapes
        )
    assert embedded_graph.num_edges == data.num_edges
    assert embedded_graph.num_features == 7
    assert embedded_graph.num_classes == 5
    assert embedded_graph.nodes("valid").tolist() == data.val_mask.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("dtype", ["f16", "bf16", "int8"])
def test_low_precision_features_load_as_float32(data, open_ingested, dtype):
    for batch in bpb_gnn.NeighborLoader(open_ingested(data, dtype=dtype), [3], batch_size=500):
        assert batch.x.dtype == torch.float32
        assert torch.allclose(batch.x, data.x[batch.n_id], atol=0.03)


def test_float_and_integer_labels_round_trip(open_ingested):
    edges = torch.tensor([[0, 1], [1, 0]])
    nan = float("nan")
    for labels in [[1.0, 2.0, nan]], [[0.5, 2.0, 3.0]], [[1.0, 0.0, nan], [0.0, 1.0, 1.0]]:
        y = torch.tensor(labels).T.squeeze(1)
        np.testing.assert_array_equal(
            open_ingested(Data(edge_index=edges, y=y)).rows("y"), y, strict=True
        )
    graph = open_ingested(Data(edge_index=edges, y=torch.tensor([2, -1])))
    assert graph.rows("y").tolist() == [2, -1]


def test_isolated_nodes_are_kept_and_skipped_attributes_warn(open_ingested):
    data = Data(edge_index=torch.tensor([[0, 1], [2, 2]]), pos=torch.ones(5), num_nodes=5)
    with pytest.warns(UserWarning, match="not ingested: pos"):
        graph = open_ingested(data)
    (batch,) = bpb_gnn.NeighborLoader(graph, [-1], [2])
    assert graph.num_nodes == 5 and batch.x is None and sorted(batch.n_id.tolist()) == [0, 1, 2]


@pytest.mark.parametrize(
    "ids", [["007", "7", "é"], [10**12, -5, 3], [2**63 + 1, 4, 9], [1, 2, 3]], ids=str
)
def test_data_frames_keep_their_ids(open_ingested, ids):
    ids = pd.Series(ids)
    nodes = pd.DataFrame({"id": ids, "age": [1.0, 2.0, 3.0], "topic": ["b", "a", "b"]})
    edges = pd.DataFrame({"source": ids[[0, 1]].array, "target": ids[[2, 0]].array})
    graph = open_ingested(nodes=nodes, edges=edges, label_column="topic")
    (batch,) = bpb_gnn.NeighborLoader(graph, [-1, -1], ids[[2]], user_ids=True)
    nodes = batch.n_id if ids.dtype.kind in "iu" else bpb_gnn.NodeIndex(batch.n_id)
    assert list(batch.user_id) == graph.user_ids(nodes) == ids[[2, 0, 1]].tolist()
    assert batch.x[:, 0].tolist() == graph.rows("x", nodes)[:, 0].tolist() == [3, 1, 2]
    assert [graph.class_names[label] for label in batch.y] == ["b", "b", "a"]
    if ids.dtype.kind in "iu":
        assert batch.n_id.numpy().astype(ids.dtype).tolist() == list(batch.user_id)
        with pytest.raises(ValueError, match="not row numbers"):
            graph.nodes([True, False, True])


def test_lists_of_strings_are_ids_and_labels(open_ingested):
    graph = open_ingested(
        edges=[("a", "b"), ("b", "c"), ("c", "a")],
        nodes=["a", "b", "c"],
        labels=["x", "y", "x"],
        train=["c"],
    )
    assert graph.user_ids("train") == ["c"] and graph.class_names == ["x", "y"]


def test_invalid_input_raises_and_leaves_no_files(data, tmp_path):
    for invalid_data, error, message in [
        (Data(x=data.x[:10], edge_index=data.edge_index), ValueError, "does not exist"),
        (Data(x=data.x / 0, edge_index=data.edge_index), ValueError, "features.npy, row 0"),
        (Data(x=data.x), TypeError, "edge_index"),
        (HeteroData(), TypeError, "edge_index"),
        ([1, 2], TypeError, "got list"),
    ]:
        with pytest.raises(error, match=message):
            bpb_gnn.ingest(invalid_data, tmp_path / "out")
        assert not list(tmp_path.rglob("*.npy")) and not list(tmp_path.rglob("*.json"))


def test_every_skipped_attribute_is_listed(open_ingested):
    data = Data(x=torch.eye(4), edge_index=RING, y=torch.arange(4), num_nodes=6)
    data.train_mask = torch.arange(4) < 2
    data.train_idx = torch.tensor([3])
    with pytest.warns(UserWarning, match="not ingested: y, num_nodes, train_mask;"):
        open_ingested(data, labels=[0, 0, 1, 1])

    hetero_data = HeteroData()
    hetero_data.currency = "EUR"
    hetero_data["user"].x = torch.eye(4)
    hetero_data["user"].age = torch.ones(4)
    hetero_data["item"].num_nodes = 4
    hetero_data["user", "buys", "item"].edge_index = RING
    hetero_data["user", "buys", "item"].y = torch.ones(4)
    with pytest.warns(UserWarning) as records:
        open_ingested(hetero_data)
    (message,) = [str(record.message) for record in records]
    assert "currency, data['user'].age, data[('user', 'buys', 'item')].y;" in message
    assert records[0].filename.endswith("conftest.py")


def test_ingest_prints_summary_without_warnings(open_ingested, data, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        open_ingested(data, undirected=False, directed=False)
    output = capsys.readouterr().out
    assert f"{data.num_nodes} nodes" in output and "one class for each node" in output


def test_warnings_of_the_command_become_python_warnings(capsys):
    ingest_warnings = bpb_gnn._ingest.IngestWarnings()
    stderr = "reading: 1.5 s\nwarning: one\n  help: two\n[2027-01-01T00:00:00Z WARN ] three\n"
    bpb_gnn._ingest._forward_stderr(stderr, ingest_warnings)
    assert ingest_warnings.messages == ["one\n  help: two", "three"]
    assert capsys.readouterr().err == "reading: 1.5 s\n"


NODE_TABLE = pd.DataFrame({"id": range(4), "age": [1.0, 2, 3, 4], "height": [5.0, 6, 7, 8]})


def test_feature_columns_selects_the_features(open_ingested):
    graph = open_ingested(edges=RING, nodes=NODE_TABLE, feature_columns=["height"])
    assert graph.rows("x").tolist() == [[5], [6], [7], [8]]
    assert graph.feature_names == ["height"]


def test_feature_names_are_printed_and_stored(open_ingested, capsys):
    graph = open_ingested(edges=RING, nodes=NODE_TABLE.assign(position=[[0.5, 1.5]] * 4))
    assert graph.feature_names == ["age", "height", "position[0]", "position[1]"]
    assert "age, height" in capsys.readouterr().out


def test_unnamed_features_are_numbered_by_position(embedded_graph):
    assert embedded_graph.feature_names == []
    names = bpb_gnn._graph.expand_feature_names([("age", 1), ("position", 2), ("", 2)])
    assert names == ["age", "position[0]", "position[1]", "x[3]", "x[4]"]


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(1, 4, name="user"), pd.Index(["c", "a", "b"]), pd.Index([7, 5, 6])]
)
def test_saved_frames_and_series_keep_their_index(tmp_path, index):
    frame = pd.DataFrame({"label": [0, 1, 0]}, index)
    for value in frame, frame["label"]:
        table = pyarrow.parquet.read_table(_save_input(value, tmp_path / "labels"))
        assert json.loads(table.schema.metadata[b"pandas"])["index_columns"]
        pd.testing.assert_frame_equal(table.to_pandas(), frame)


def test_series_are_joined_by_their_index(open_ingested):
    table = pd.DataFrame({"topic": [2, 0, 1], "is_train": [True, False, False]})
    table.index = pd.Index(["c", "a", "b"], name="id")
    graph = open_ingested(
        edges=[("a", "b"), ("b", "c"), ("c", "a")],
        nodes=["a", "b", "c"],
        labels=table["topic"],
        train=table["is_train"],
    )
    assert graph.rows("y", ["a", "b", "c"]).tolist() == [0, 1, 2]
    assert graph.user_ids("train") == ["c"]


TIMES = np.datetime64("2024-01-01", "ns") + np.arange(4)


def test_datetime_arrays_are_saved_unchanged(tmp_path):
    np.testing.assert_array_equal(
        np.load(_save_input(TIMES, tmp_path / "times")), TIMES, strict=True
    )


def test_datetime_arrays_are_edge_times(open_ingested):
    assert (
        "edge_time"
        in open_ingested(edges=RING, edge_times=TIMES).type_shapes["node", "edge", "node"]
    )


def test_directed_option_is_passed_as_boolean_flag(open_ingested):
    assert open_ingested(edges=RING, directed=True).num_edges == 4
