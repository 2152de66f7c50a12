"""Tests of batches and loaders that are retained, mutated, abandoned, forked or interrupted."""

import gc
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bpb_gnn
import pytest
import torch
from bpb_gnn import ArrayLoader, NeighborLoader
from conftest import assert_batch_matches, get_batch_ids, run_stores, start_python


def create_loader(graph, **options):
    return NeighborLoader(graph, [5, 5], "train", batch_size=16, shuffle=True, seed=1, **options)


def read_resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


def test_retained_batches_outlive_their_loader_and_graph(data, dataset, cluster_file):
    for source in dataset, cluster_file:
        batches = list(create_loader(bpb_gnn.open(source)))
        gc.collect()
        list(create_loader(bpb_gnn.open(source), persistent_workers=False))
        assert len(batches) > 20
        for batch in batches:
            assert_batch_matches(data, batch)


def test_in_place_mutation_does_not_affect_other_batches(data, graph):
    loader = create_loader(graph)
    for _ in range(3):
        for batch in loader:
            assert_batch_matches(data, batch)
            for key in "x", "y", "n_id", "e_id", "edge_index", "input_id":
                batch[key].fill_(-7)


def test_interleaved_loaders_and_iterators_are_independent(data, graph):
    loader = create_loader(graph)
    reference_loader = create_loader(graph)
    expected = [list(map(get_batch_ids, reference_loader)) for _ in range(2)]
    for step, batches in enumerate(zip(loader, loader, create_loader(graph), strict=True)):
        for batch, epoch in zip(batches, (0, 1, 0), strict=True):
            assert_batch_matches(data, batch)
            assert get_batch_ids(batch) == expected[epoch][step]


def test_abandoned_iterators_and_retained_labels_do_not_leak_resources(generated_dataset, tmp_path):
    def measure_resources():
        gc.collect()
        time.sleep(0.3)
        return (
            read_resident_mib(),
            len(os.listdir("/proc/self/task")),
            len(os.listdir("/proc/self/fd")),
        )

    with run_stores(generated_dataset, tmp_path, 1):
        for source in generated_dataset, tmp_path:
            loader = ArrayLoader(
                bpb_gnn.open(source), [10, 10], batch_size=200, persistent_workers=False
            )
            next(iter(loader))
            before = measure_resources()
            for _ in range(100):
                for _batch in loader:
                    break
            del _batch
            # Retaining the complete batches would take 300 MiB.
            labels = [batch["y"][: batch["batch_size"]] for batch in loader]
            after = measure_resources()
            assert len(labels) == 100 and after[0] < before[0] + 80, (before, after)
            assert after[1] <= before[1] and after[2] <= before[2], (before, after)


def run_in_child(context, target):
    results = context.Queue()
    child = context.Process(target=put_result, args=(results, *target), daemon=True)
    child.start()
    return child, results


def put_result(results, function, *arguments):
    results.put(function(*arguments))


def collect_first_epoch(loader):
    loader.set_epoch(0)
    return list(map(get_batch_ids, loader))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_process_yields_same_batches_while_parent_iterates(graph, method):
    loader = ArrayLoader(graph, [5, 5], "train", batch_size=16, shuffle=True)
    expected = collect_first_epoch(loader)
    for _ in range(10 if method == "fork" else 1):
        iterator = iter(loader)
        next(iterator)
        child, results = run_in_child(
            multiprocessing.get_context(method), (collect_first_epoch, loader)
        )
        assert results.get(timeout=60) == expected
        child.join(60)
        assert child.exitcode == 0 and len(list(iterator)) == len(loader) - 1


def test_forked_child_keeps_parent_batch_and_cannot_use_parent_iterator(data, graph):
    context = multiprocessing.get_context("fork")
    batches = iter(create_loader(graph))
    retained = [next(batches)]
    is_reused = context.Event()

    def check_in_child():
        is_reused.wait(60)
        with pytest.raises(RuntimeError, match="before a fork"):
            next(batches)
        return torch.equal(retained[0].x, data.x[retained[0].n_id])

    child, results = run_in_child(context, (check_in_child,))
    retained.clear()
    for _ in batches:
        pass
    is_reused.set()
    assert results.get(timeout=60)
    child.join(60)


BLOCKING_SCRIPT = """
# A shell starts background jobs with SIGINT ignored, so restore the default handler.
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
graph = bpb_gnn.open(sys.argv[1])
loader = bpb_gnn.ArrayLoader(graph, [3], batch_size=8, world_size=1)
print(flush=True)
while True:
    %s
"""


@pytest.mark.parametrize("statement", ["list(loader)", "graph.rows('x')"])
def test_sigint_interrupts_wait_for_store(dataset, tmp_path, statement):
    with run_stores(dataset, tmp_path, 1) as (store,):
        process = start_python(BLOCKING_SCRIPT % statement, tmp_path)
        assert process.stdout.readline() == "\n"
        store.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=10)[0].endswith("KeyboardInterrupt\n")


def test_unreachable_store_raises_connection_error_and_releases_gil(dataset, tmp_path):
    with run_stores(dataset, tmp_path, 1):
        loader = create_loader(bpb_gnn.open(tmp_path))
    with ThreadPoolExecutor() as pool:
        future = pool.submit(list, loader)
        poll_count = 0
        while not future.done():
            time.sleep(0.1)
            poll_count += 1
    with pytest.raises(ConnectionError, match="store 0 at 127"):
        future.result()
    assert poll_count > 50
