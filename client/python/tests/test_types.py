"""Tests of heterogeneous, link and temporal batches."""

import bpb_gnn
import pytest
import torch
import torch_geometric
from bpb_gnn import LinkNeighborLoader, NeighborLoader
from conftest import run_stores
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero

BUYS = ("user", "buys", "item")
BOUGHT = ("item", "rev_buys", "user")
FOLLOWS = ("user", "follows", "user")
MARKS = ("tag", "marks", "item")
EDGE_SPLIT = [0.85, 0.05, 0.1]
requires_pyg_lib = pytest.mark.skipif(
    not torch_geometric.typing.WITH_PYG_LIB, reason="PyG's sampler needs pyg-lib"
)


@pytest.fixture(scope="module")
def hetero_data():
    rng = torch.Generator().manual_seed(0)
    hetero_data = HeteroData()
    hetero_data["user"].x = torch.randn(200, 3, generator=rng)
    hetero_data["item"].x = torch.randn(90, 5, generator=rng)
    hetero_data["user"].y = torch.arange(200) % 3
    hetero_data["user"].train_mask = torch.arange(200) % 4 == 0
    hetero_data["tag"].num_nodes = 7
    for name, count in (BUYS, 700), (FOLLOWS, 400), (MARKS, 100):
        endpoints = [
            torch.randint(hetero_data[node_type].num_nodes, (count,), generator=rng)
            for node_type in name[::2]
        ]
        hetero_data[name].edge_index = torch.stack(endpoints)
        hetero_data[name].edge_time = torch.randint(100, (count,), generator=rng)
    hetero_data[BUYS].edge_attr = torch.arange(700.0)[:, None] * torch.tensor([1.0, -1, 2])
    hetero_data[FOLLOWS].edge_weight = torch.arange(400.0) % 3
    hetero_data[BOUGHT].edge_index = hetero_data[BUYS].edge_index.flip(0)
    hetero_data[BOUGHT].edge_time = hetero_data[BUYS].edge_time
    return hetero_data


@pytest.fixture(scope="module", params=["embedded", "local store", "no local store"])
def hetero_graph(request, hetero_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("typed")
    dataset = bpb_gnn.ingest(hetero_data, directory / "dataset")
    if request.param == "embedded":
        yield bpb_gnn.open(dataset, edge_split=EDGE_SPLIT)
        return
    (directory / "cluster").mkdir()
    with run_stores(dataset, directory / "cluster", 2):
        yield bpb_gnn.open(
            directory / "cluster",
            edge_split=EDGE_SPLIT,
            store=1 if request.param == "local store" else "none",
        )


def check_and_collect_ids(data, batch):
    """Check each row of `batch` against `data`, and return each type's sorted ids by hop."""
    ids_by_type = {}
    for name, store in batch.node_items() + batch.edge_items():
        is_node_type = isinstance(name, str)
        ids = store["n_id" if is_node_type else "e_id"]
        seed_indices = batch[name if is_node_type else name[2]].get("batch")
        for column in {"x", "y", "edge_attr", "edge_time", "edge_weight"} & set(data[name].keys()):
            torch.testing.assert_close(store[column], data[name][column][ids], rtol=0, atol=0)
        if not is_node_type:
            endpoints = [
                batch[node_type].n_id[row]
                for node_type, row in zip(name[::2], store.edge_index, strict=True)
            ]
            assert torch.equal(torch.stack(endpoints), data[name].edge_index[:, ids])
            seed_indices = None if seed_indices is None else seed_indices[store.edge_index[1]]
        hops = (ids if seed_indices is None else ids + 10_000 * seed_indices).split(
            store["num_sampled_nodes" if is_node_type else "num_sampled_edges"]
        )
        ids_by_type[name] = [sorted(hop.tolist()) for hop in hops]
    return ids_by_type


FANOUTS = {BUYS: [-1, -1], BOUGHT: [-1, 0], FOLLOWS: [-1, -1], MARKS: [0, -1]}
SEEDS = torch.tensor([5, 199, 0, 17, 80, 3])
TIMES = torch.tensor([50, 99, 0, 20, 70, 35])


@requires_pyg_lib
@pytest.mark.parametrize("fanouts", [[-1, -1, -1], FANOUTS])
@pytest.mark.parametrize(
    "options", [{}, {"disjoint": True}, {"time_attr": "edge_time", "input_time": TIMES}]
)
def test_heterogeneous_and_temporal_batches_match_pyg(hetero_data, hetero_graph, fanouts, options):
    options = options | {"input_nodes": ("user", SEEDS), "batch_size": 4}
    pyg_loader = torch_geometric.loader.NeighborLoader(hetero_data, fanouts, **options)
    for actual, expected in zip(
        NeighborLoader(hetero_graph, fanouts, **options), pyg_loader, strict=True
    ):
        assert check_and_collect_ids(hetero_data, actual) == check_and_collect_ids(
            hetero_data, expected
        )
        assert actual["user"].batch_size == expected["user"].batch_size
        for name in {"input_id", "seed_time"} & set(expected["user"].keys()):
            assert torch.equal(actual["user"][name], expected["user"][name])


@requires_pyg_lib
@pytest.mark.parametrize("is_temporal", [False, True])
@pytest.mark.parametrize("name", [BUYS, FOLLOWS])
def test_link_batches_match_pyg_when_all_edges_are_visible(
    hetero_data, hetero_graph, name, is_temporal
):
    options = {
        "edge_label_index": (name, hetero_data[name].edge_index[:, :9]),
        "edge_label": torch.arange(9),
        "batch_size": 5,
    }
    if is_temporal:
        options |= {"time_attr": "edge_time", "edge_label_time": hetero_data[name].edge_time[:9]}
    bpb_loader = LinkNeighborLoader(
        hetero_graph, [-1, -1], exclude_targets=False, visible_edges="all", **options
    )
    for pair in zip(
        bpb_loader,
        torch_geometric.loader.LinkNeighborLoader(hetero_data, [-1, -1], **options),
        strict=True,
    ):
        assert check_and_collect_ids(hetero_data, pair[0]) == check_and_collect_ids(
            hetero_data, pair[1]
        )
        for column in {"input_id", "edge_label", "edge_label_time"} & set(pair[1][name].keys()):
            assert torch.equal(pair[0][name][column], pair[1][name][column])


def test_last_strategy_samples_latest_edges_up_to_seed_time(hetero_data, hetero_graph):
    options = {"time_attr": "edge_time", "input_time": TIMES, "temporal_strategy": "last"}
    (batch,) = NeighborLoader(hetero_graph, [2], ("user", SEEDS), batch_size=6, **options)
    check_and_collect_ids(hetero_data, batch)
    assert torch.equal(batch["user"].seed_time, TIMES)
    for seed_index, (seed, time) in enumerate(zip(SEEDS, TIMES, strict=True)):
        all_times = hetero_data[BOUGHT].edge_time[hetero_data[BOUGHT].edge_index[1] == seed]
        sampled_times = batch[BOUGHT].edge_time[batch[BOUGHT].edge_index[1] == seed_index]
        assert sorted(sampled_times.tolist()) == sorted(all_times[all_times <= time].tolist())[-2:]


def list_pairs(batch, name, index):
    endpoints = [
        batch[node_type].n_id[row].tolist() for node_type, row in zip(name[::2], index, strict=True)
    ]
    return list(zip(*endpoints, strict=True))


def test_link_batches_have_labels_and_negatives_and_exclude_targets(hetero_data, hetero_graph):
    links = hetero_data[BUYS].edge_index[:, :100]
    seen_input_ids = []
    options = {
        "edge_label": torch.arange(100),
        "neg_sampling_ratio": 1.5,
        "batch_size": 40,
        "shuffle": True,
    }
    for batch in LinkNeighborLoader(hetero_graph, [-1, -1], (BUYS, links), **options):
        check_and_collect_ids(hetero_data, batch)
        input_ids = batch[BUYS].input_id
        label_pairs = list_pairs(batch, BUYS, batch[BUYS].edge_label_index)
        assert label_pairs[: len(input_ids)] == list(map(tuple, links[:, input_ids].T.tolist()))
        assert batch[BUYS].edge_label.tolist() == (input_ids + 1).tolist() + [0] * (
            len(input_ids) * 3 // 2
        )
        edges = list_pairs(batch, BUYS, batch[BUYS].edge_index) + list_pairs(
            batch, BUYS, batch[BOUGHT].edge_index.flip(0)
        )
        assert edges and not set(edges) & set(label_pairs[: len(input_ids)])
        seen_input_ids += input_ids.tolist()
    assert sorted(seen_input_ids) == list(range(100))

    negatives = {"mode": "triplet", "amount": 3}
    batch = next(
        iter(
            LinkNeighborLoader(
                hetero_graph, [3], (BUYS, "valid"), neg_sampling=negatives, batch_size=8
            )
        )
    )
    user = batch["user"]
    item = batch["item"]
    assert item.dst_neg_index.shape == (8, 3) and user.input_id.tolist() == list(range(8))
    assert set(list_pairs(batch, BUYS, [user.src_index, item.dst_pos_index])) <= set(
        map(tuple, hetero_data[BUYS].edge_index.T.tolist())
    )
    assert torch.equal(item.batch[item.dst_neg_index], torch.arange(8)[:, None].expand(8, 3))
    assert (batch[BUYS].edge_time <= user.seed_time[item.batch[batch[BUYS].edge_index[1]]]).all()


def test_homogeneous_link_splits_are_disjoint(embedded_graph, data):
    graph = bpb_gnn.open(embedded_graph.source, edge_split=EDGE_SPLIT)

    def collect_links(split):
        (batch,) = LinkNeighborLoader(graph, [-1], split, batch_size=10_000, exclude_targets=False)
        return [
            {frozenset(pair) for pair in batch.n_id[index].T.tolist()}
            for index in (batch.edge_label_index, batch.edge_index)
        ]

    (train, train_visible), (valid, valid_visible), (test, test_visible) = map(
        collect_links, ["train", "valid", "test"]
    )
    assert (
        train_visible == train
        and valid_visible <= train
        and test_visible <= train | valid
        and test_visible & valid
    )
    all_pairs = {frozenset(pair) for pair in data.edge_index.T.tolist()}
    assert train | valid | test == all_pairs and len(train) + len(valid) + len(test) == len(
        all_pairs
    )


def test_hetero_model_accepts_weighted_batches_and_invalid_seeds_raise(hetero_data, hetero_graph):
    batch = next(
        iter(
            NeighborLoader(hetero_graph, [1, 1], "train", batch_size=50, weight_attr="edge_weight")
        )
    )
    assert (
        check_and_collect_ids(hetero_data, batch)["user"][0] == list(range(0, 200, 4))
        and batch[FOLLOWS].edge_weight.min() > 0
    )
    model = to_hetero(GraphSAGE(-1, 4, 2), (["user", "item"], [BUYS, BOUGHT, FOLLOWS]))
    assert model(batch.x_dict, batch.edge_index_dict)["user"].shape == (batch["user"].num_nodes, 4)
    assert (hetero_graph.rows("x", ("item", [4])) == hetero_data["item"].x[4].numpy()).all()
    assert len(hetero_graph.nodes("tag")) == 7
    for fanouts, nodes, options, message in [
        ([1], ("shop", None), {}, 'no node type "shop"'),
        ([1], ("tag", [7]), {}, "no node 7"),
        ({BUYS: [1]}, "user", {}, "no fanouts for edge type"),
        ([1], "tag", {"input_time": [1.0]}, "needs a time"),
        ([1], "tag", {"time_attr": "edge_time"}, "input_time"),
    ]:
        with pytest.raises(ValueError, match=message):
            NeighborLoader(hetero_graph, fanouts, nodes, **options)


def test_node_type_pair_selects_its_only_edge_type(hetero_data, hetero_graph):
    fanouts = {name[::2]: counts for name, counts in FANOUTS.items()}
    links = hetero_data[BUYS].edge_index[:, :5]
    (batch,) = LinkNeighborLoader(hetero_graph, fanouts, (("user", "item"), links), batch_size=5)
    assert list_pairs(batch, BUYS, batch[BUYS].edge_label_index) == list(
        map(tuple, links.T.tolist())
    )
    assert len(LinkNeighborLoader(hetero_graph, [1], ("tag", "item"), batch_size=10)) == len(
        LinkNeighborLoader(hetero_graph, [1], MARKS, batch_size=10)
    )
    with pytest.raises(ValueError, match="0 edge types lead from 'tag' to 'user'"):
        LinkNeighborLoader(hetero_graph, [1], ("tag", "user"))


def test_hetero_data_with_one_type_gives_hetero_data(hetero_data, open_ingested):
    data = HeteroData()
    data["user"].x = hetero_data["user"].x
    data[FOLLOWS].edge_index = hetero_data[FOLLOWS].edge_index
    graph = open_ingested(data)
    (batch,) = NeighborLoader(graph, [2], ("user", SEEDS), batch_size=6)
    assert check_and_collect_ids(data, batch)["user"][0] == sorted(SEEDS.tolist())
    links = data[FOLLOWS].edge_index[:, :5]
    (batch,) = LinkNeighborLoader(graph, [2], (FOLLOWS, links), batch_size=5)
    assert torch.equal(batch["user"].n_id[batch[FOLLOWS].edge_label_index], links)
