"""Tests of sharding under the environment variables of torchrun, Lightning and Slurm."""

import json
import os
import pickle

import bpb_gnn
import pytest
import torch
from bpb_gnn import LinkNeighborLoader, NeighborLoader
from conftest import NODE_COUNT, get_batch_ids, run_bpb, start_python

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=4"
BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"


@pytest.fixture
def set_variables(monkeypatch):
    """Clear the launchers' variables, and return a function that sets `NAME=VALUE ...`."""
    for name in list(os.environ):
        if name.startswith("SLURM_") or name.endswith(("RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)

    def set_assignments(assignments):
        for assignment in assignments.split():
            monkeypatch.setenv(*assignment.split("="))

    return set_assignments


def create_loader(graph, nodes="train", **options):
    return NeighborLoader(graph, [2], nodes, batch_size=32, shuffle=True, **options)


def count_seeds(loader):
    return sum(len(batch.input_id) for batch in loader)


def test_explicit_seeds_are_not_sharded_again(data, embedded_graph, set_variables):
    set_variables("RANK=1 WORLD_SIZE=4")
    train_count = int(data.train_mask.sum())
    for nodes, expected_count in [
        (torch.arange(48), 48),
        (data.train_mask, train_count),
        ("valid", int(data.val_mask.sum())),
        (None, NODE_COUNT),
    ]:
        assert count_seeds(create_loader(embedded_graph, nodes)) == expected_count
        assert count_seeds(create_loader(embedded_graph, nodes, shard=True)) == pytest.approx(
            expected_count / 4, abs=1
        )
    assert count_seeds(create_loader(embedded_graph)) == pytest.approx(train_count / 4, abs=1)
    assert count_seeds(create_loader(embedded_graph, shard=False)) == train_count
    assert count_seeds(create_loader(embedded_graph, world_size=1)) == train_count
    assert count_seeds(create_loader(embedded_graph, range(48), rank=0, world_size=2)) == 24


def test_only_training_links_are_sharded(data, open_ingested, set_variables):
    graph = open_ingested(data, edge_split=[0.8, 0.1, 0.1])
    selections = ["train", "valid", data.edge_index[:, :48]]

    def count_links(**options):
        return [
            count_seeds(LinkNeighborLoader(graph, [1], links, batch_size=999, **options))
            for links in selections
        ]

    train_count, valid_count, _ = count_links()
    set_variables("RANK=1 WORLD_SIZE=4")
    assert count_links() == [pytest.approx(train_count / 4, abs=1), valid_count, 48]
    assert count_links(shard=True)[2] == 12


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        ("WORLD_SIZE=2 LOCAL_RANK=0 NODE_RANK=0", 0, 2),
        ("WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=0", 1, 4),
        ("WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1", 3, 4),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_LOCALID=0", 0, 2),
        (f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0", 0, 4),
        (f"{SRUN} SLURM_PROCID=3 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=2(x2)", 3, 4),
        (f"{SRUN} SLURM_PROCID=2 WORLD_SIZE=4", 2, 4),
        (f"{SRUN} SLURM_PROCID=1 RANK=5 WORLD_SIZE=8", 5, 8),
        (f"{SRUN} SLURM_PROCID=1 WORLD_SIZE=1", 0, 1),
        (BATCH_SCRIPT, 0, 1),
        (f"{BATCH_SCRIPT} SLURM_STEP_ID=4294967290", 0, 1),
        (f"{BATCH_SCRIPT} WORLD_SIZE=2 LOCAL_RANK=1 NODE_RANK=0", 1, 2),
    ],
)
def test_launcher_variables_give_the_rank(dataset, set_variables, variables, rank, world_size):
    # Lightning's first process, and the parent under ddp_spawn, have no variables yet.
    early_loader = create_loader(bpb_gnn.open(dataset))
    pickled = pickle.dumps(early_loader)
    set_variables(variables)
    graph = bpb_gnn.open(dataset)
    seed = 0 if world_size > 1 else early_loader.state_dict()["seed"]
    expected = list(
        map(get_batch_ids, create_loader(graph, rank=rank, world_size=world_size, seed=seed))
    )
    late_loader = create_loader(graph, seed=None if world_size > 1 else seed)
    for loader in early_loader, pickle.loads(pickled), late_loader:
        assert len(loader) == len(expected) and loader.world_size == world_size
        assert list(map(get_batch_ids, loader)) == expected


@pytest.mark.parametrize(
    "variables", ["WORLD_SIZE=4 LOCAL_RANK=0 NODE_RANK=1", "WORLD_SIZE=2", "RANK=x WORLD_SIZE=2"]
)
def test_unknown_rank_fails_only_sharded_iteration(dataset, set_variables, variables):
    set_variables(variables)
    graph = bpb_gnn.open(dataset)
    loader = create_loader(graph)
    assert count_seeds(create_loader(graph, range(48))) == 48
    with pytest.raises(ValueError, match="initialize torch.distributed"):
        iter(loader)


PROCESS_GROUP_SCRIPT = """
import datetime, json, torch, torch.distributed as dist
dataset, rendezvous, rank = sys.argv[1:]
torch.manual_seed(int(rank))
loader = bpb_gnn.NeighborLoader(bpb_gnn.open(dataset), [1], "train", batch_size=32, shuffle=True)
timeout = datetime.timedelta(seconds=120)
dist.init_process_group("gloo", "file://" + rendezvous, timeout, 2, int(rank))
seeds = [node for batch in loader for node in batch.n_id[: batch.batch_size].tolist()]
dist.barrier()
dist.destroy_process_group()
print(json.dumps([seeds, loader.state_dict()]))
"""


def test_process_group_overrides_environment(data, dataset, tmp_path, set_variables):
    set_variables("RANK=0 WORLD_SIZE=8 GLOO_SOCKET_IFNAME=lo")
    processes = [
        start_python(PROCESS_GROUP_SCRIPT, dataset, tmp_path / "group", rank) for rank in (0, 1)
    ]
    outputs = [process.communicate(timeout=170)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert sorted(first[0] + second[0]) == data.train_mask.nonzero()[:, 0].tolist()
    assert first[1] == second[1] and first[1]["world_size"] == 2


def test_bpb_bench_shards_under_srun(dataset, set_variables):
    def compute_digest():
        output = run_bpb("bench", dataset, "--batch-size", 16, "--fanouts", 2, "--digest", "--json")
        return json.loads(output.splitlines()[-1])["batch_digest"]

    unsharded = compute_digest()
    set_variables(BATCH_SCRIPT)
    assert compute_digest() == unsharded
    set_variables(f"{SRUN} SLURM_PROCID=1")
    sharded = compute_digest()
    set_variables("RANK=1 WORLD_SIZE=4")
    assert compute_digest() == sharded != unsharded
