"""Tests that batches exclude held-out links and future edges."""

import os

import bpb_gnn
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from bpb_gnn import LinkNeighborLoader, NeighborLoader
from torch_geometric.data import Data, HeteroData

FRACTIONS = [0.6, 0.2, 0.2]
LINKS = ("a", "links", "b")
SEED = int(os.getenv("CASE_SEED", 0))
SPLIT_SOURCES = ["open", "ingest", "time"]
# Other edge types that repeat the links, each with the index of the first link that it repeats.
DUPLICATE_TYPES = [
    [],
    [(("b", "by", "a"), 1)],
    [(("a", "views", "b"), 1)],
    [(("b", "by", "a"), 0), (("b", "rev_links", "a"), 0)],
]


def create_graph(directory, duplicate_types, split_source, seed=0):
    """Return a random graph and its links. Each of `duplicate_types` repeats the links."""
    rng = np.random.default_rng(seed)
    links = torch.from_numpy(np.unique(rng.integers(300, size=(2, 900)), axis=1))
    data = HeteroData()
    for name in "a", "b":
        data[name].x = torch.from_numpy(rng.standard_normal((300, 128), dtype=np.float32))
    data[LINKS].edge_index = links
    for name, first_index in duplicate_types:
        data[name].edge_index = (links.flip(0) if name[0] == "b" else links)[:, first_index:]
    options = {"edge_split": FRACTIONS}
    if split_source == "time":
        options["edge_split_by"] = "time"
        times = torch.from_numpy(rng.permutation(links.size(1)))
        for name, first_index in [(LINKS, 0), *duplicate_types]:
            data[name].edge_time = times[first_index:]
    if split_source == "open":
        return bpb_gnn.open(bpb_gnn.ingest(data, directory / "graph"), **options), links
    return bpb_gnn.open(bpb_gnn.ingest(data, directory / "graph", **options)), links


def collect_pairs(batch, name, index):
    """Return the pairs of `index`, each with its node of type "a" first."""
    endpoints = [
        batch[node_type].n_id[row].tolist() for node_type, row in zip(name[::2], index, strict=True)
    ]
    return set(zip(*(endpoints if name[0] == "a" else endpoints[::-1]), strict=True))


def collect_edges(batch):
    return set().union(*(collect_pairs(batch, *entry) for entry in batch.edge_index_dict.items()))


def collect_links(graph, split):
    (batch,) = LinkNeighborLoader(graph, [0], (LINKS, split), batch_size=1000)
    return collect_pairs(batch, LINKS, batch[LINKS].edge_label_index)


@pytest.mark.parametrize("split_source", SPLIT_SOURCES)
@pytest.mark.parametrize("duplicate_types", DUPLICATE_TYPES)
def test_loaders_exclude_target_and_held_out_pairs(tmp_path, duplicate_types, split_source):
    graph, links = create_graph(tmp_path, duplicate_types, split_source, SEED)
    train, valid, test = (collect_links(graph, split) for split in ("train", "valid", "test"))
    assert train | valid | test == set(map(tuple, links.T.tolist()))
    assert len(train) + len(valid) + len(test) == links.size(1)
    assert 0.15 < len(test) / links.size(1) < 0.25
    assert collect_links(graph, None) == train

    for seeds, visible in [
        (None, train),
        (links, train),
        ("valid", train),
        ("test", train | valid),
    ]:
        edge_count = 0
        for batch in LinkNeighborLoader(graph, [-1, -1], (LINKS, seeds), batch_size=64):
            edges = collect_edges(batch)
            assert edges <= visible
            # With times, one link may be an earlier edge in the subgraph of another.
            if "edge_label_time" not in batch[LINKS]:
                assert not edges & collect_pairs(batch, LINKS, batch[LINKS].edge_label_index)
            edge_count += len(edges)
        assert edge_count > 0

    for options in {}, {"edge_type": "links"}:
        (batch,) = NeighborLoader(
            graph, [-1, -1], "b", batch_size=300, visible_edges="train", **options
        )
        assert collect_edges(batch) == train
    (batch,) = NeighborLoader(graph, [-1, -1], "b", batch_size=300)
    assert collect_edges(batch) == train | valid | test


def test_keep_edge_types_exposes_held_out_pairs(tmp_path):
    graph, _ = create_graph(tmp_path, [(("a", "views", "b"), 1)], "ingest")
    options = {"batch_size": 1000, "keep_edge_types": ["views"]}
    (batch,) = LinkNeighborLoader(graph, [-1], (LINKS, "test"), **options)
    assert len(collect_links(graph, "test") - collect_edges(batch)) <= 1


def test_named_edge_split_requires_edge_split_option(open_ingested, tmp_path):
    data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 0]]), num_nodes=3)
    graph = open_ingested(data)
    with pytest.raises(ValueError, match="edge_split"):
        LinkNeighborLoader(graph, [1], "test")
    with pytest.raises(ValueError, match="edge_split"):
        NeighborLoader(graph, [1], visible_edges="train")
    with pytest.raises(ValueError, match="three fractions"):
        bpb_gnn.open(graph.source, edge_split=[0.9, 0.2, 0.2])
    dataset = bpb_gnn.ingest(data, tmp_path / "split", edge_split=FRACTIONS)
    with pytest.raises(ValueError, match="ingested with"):
        bpb_gnn.open(dataset, edge_split=FRACTIONS)


def test_earlier_edges_of_a_target_pair_stay_visible(open_ingested):
    edge_index = torch.tensor([[0, 1, 0, 1, 0], [1, 0, 1, 0, 1]])
    data = Data(edge_index=edge_index, edge_time=torch.tensor([1, 2, 3, 3, 4]), num_nodes=2)
    loader = LinkNeighborLoader(
        open_ingested(data), [-1], edge_index[:, :1], edge_label_time=[3], time_attr="edge_time"
    )
    assert sorted(next(iter(loader)).edge_time.tolist()) == [1, 2]


def sample_at_time(graph, input_time, time_attr="time"):
    return next(iter(NeighborLoader(graph, [-1], [0], input_time=input_time, time_attr=time_attr)))


def test_times_are_exact_to_the_nanosecond(tmp_path):
    ticks = 1_700_000_000_000_000_001 + np.arange(3)
    for index, times in enumerate([ticks, ticks.view("datetime64[ns]")]):
        edges = pd.DataFrame({"src": [1, 2, 3], "dst": 0, "time": times})
        from_table = bpb_gnn.ingest(out=tmp_path / f"table{index}", edges=edges)
        from_array = bpb_gnn.ingest(
            out=tmp_path / f"array{index}", edges=edges[["src", "dst"]], edge_times=times
        )
        for graph in map(bpb_gnn.open, [from_table, from_array]):
            batch = sample_at_time(graph, times[1:2])
            assert batch.n_id.tolist() == [0, 1, 2]
            assert batch.edge_time.tolist() == ticks[:2].tolist()
            assert batch.seed_time.tolist() == [ticks[1]]
            assert graph.time_unit == [None, "ns"][index]


def test_numbers_and_timestamps_are_never_compared(tmp_path):
    dates = pd.to_datetime(["2024-01-01", "2024-06-01"])
    edges = pd.DataFrame({"src": [1, 2], "dst": 0, "time": dates})
    graph = bpb_gnn.open(bpb_gnn.ingest(out=tmp_path / "dates", edges=edges))
    february = np.array(["2024-02"], "datetime64[M]")
    for input_time in february, pd.Series(pd.to_datetime(["2024-06-01 00:30+01:00"])):
        assert sample_at_time(graph, input_time).n_id.tolist() == [0, 1]
    with pytest.raises(ValueError, match="is a number"):
        sample_at_time(graph, february.astype("datetime64[us]").astype("int64"))
    graph = bpb_gnn.open(bpb_gnn.ingest(out=tmp_path / "numbers", edges=edges.assign(time=[1, 2])))
    assert sample_at_time(graph, [1.5]).seed_time.tolist() == [1.5]
    with pytest.raises(ValueError, match="is a timestamp"):
        sample_at_time(graph, february)


def test_far_future_int96_time_stays_in_the_future(tmp_path):
    times = pa.array(np.array(["2020-01-01", "9999-12-31"], "datetime64[us]"))
    table = pa.table({"src": [1, 2], "dst": [0, 0], "time": times})
    pq.write_table(table, tmp_path / "edges.parquet", use_deprecated_int96_timestamps=True)
    graph = bpb_gnn.open(bpb_gnn.ingest(out=tmp_path / "graph", edges=tmp_path / "edges.parquet"))
    assert sample_at_time(graph, np.array(["2021-01-01"], "datetime64[s]")).n_id.tolist() == [0, 1]


def test_time_attr_and_weight_attr_name_a_stored_column(tmp_path):
    edges = pd.DataFrame({"src": [1, 2], "dst": 0, "sent": [1, 9], "score": [0.0, 1.0]})
    options = {"time_column": "sent", "weight_column": "score"}
    graph = bpb_gnn.open(bpb_gnn.ingest(out=tmp_path / "table", edges=edges, **options))
    for name in "sent", "time", "edge_time":
        assert sample_at_time(graph, [5], name).n_id.tolist() == [0, 1]
    assert next(iter(NeighborLoader(graph, [1], [0], weight_attr="score"))).n_id.tolist() == [0, 2]
    with pytest.raises(ValueError, match="weight_attr='affinity'"):
        NeighborLoader(graph, [1], [0], weight_attr="affinity")

    data = Data(x=torch.eye(3), edge_index=torch.tensor([[1, 2], [0, 0]]))
    data.time = torch.tensor([0, 1, 50])
    data.edge_time = torch.tensor([1, 2])
    with pytest.warns(UserWarning, match="not ingested: time"):
        graph = bpb_gnn.open(bpb_gnn.ingest(data, tmp_path / "data"))
    for name in "time", "node_time":
        with pytest.raises(ValueError, match=f"time_attr='{name}'"):
            sample_at_time(graph, [10], name)


def score_by_shared_features(batch):
    """Score each pair by the similarity of one endpoint to the other endpoint's neighbors."""
    sums = {name: torch.zeros_like(batch[name].x) for name in batch.node_types}
    for (source, _, destination), (sources, destinations) in batch.edge_index_dict.items():
        sums[destination].index_add_(0, destinations, batch[source].x[sources])
    a_indices, b_indices = batch[LINKS].edge_label_index
    products = (
        sums["a"][a_indices] * batch["b"].x[b_indices]
        + sums["b"][b_indices] * batch["a"].x[a_indices]
    )
    return products.sum(1)


def measure_auc(graph, split, **options):
    options |= {"neg_sampling": "binary", "batch_size": 64, "seed": 0}
    batches = list(LinkNeighborLoader(graph, [-1], (LINKS, split), **options))
    scores = torch.cat([score_by_shared_features(batch) for batch in batches])
    is_link = torch.cat([batch[LINKS].edge_label for batch in batches]) > 0
    return float(((scores[is_link][:, None] - scores[~is_link]).sign().mean() + 1) / 2)


@pytest.mark.parametrize("split_source", SPLIT_SOURCES)
@pytest.mark.parametrize("duplicate_types", DUPLICATE_TYPES)
def test_link_auc_on_random_graph_matches_random_baseline(tmp_path, duplicate_types, split_source):
    graph, _ = create_graph(tmp_path, duplicate_types, split_source, SEED)
    for split in "train", "valid", "test":
        assert 0.38 < measure_auc(graph, split) < 0.62
    assert measure_auc(graph, "test", exclude_targets=False, visible_edges="all") > 0.9


@pytest.mark.parametrize("label_source", ["column", "series", "array", "frame"])
def test_node_accuracy_on_random_labels_matches_random_baseline(tmp_path, label_source):
    rng = np.random.default_rng(SEED)
    nodes = pd.DataFrame({"id": rng.permutation(1000), "size": rng.normal(size=1000)})
    nodes["topic"] = rng.integers(2, size=1000)
    labels = {
        "column": {"label_column": "topic"},
        "series": {"labels": nodes["topic"]},
        "array": {"labels": nodes["topic"].to_numpy()},
        "frame": {"labels": nodes[["id", "topic"]].rename(columns={"topic": "label"})},
    }
    options = labels[label_source] | {"edges": rng.integers(1000, size=(2, 3000))}
    dataset = bpb_gnn.ingest(out=tmp_path / "graph", nodes=nodes, split=FRACTIONS, **options)
    graph = bpb_gnn.open(dataset)
    train, test = (
        next(iter(NeighborLoader(graph, [0], split, batch_size=1000)))
        for split in ("train", "test")
    )
    inputs = [torch.nn.functional.pad(batch.x, (0, 1), value=1) for batch in (train, test)]
    weights = torch.linalg.lstsq(inputs[0], train.y.float()[:, None]).solution
    assert 0.38 < ((inputs[1] @ weights > 0.5)[:, 0] == test.y).float().mean() < 0.62
