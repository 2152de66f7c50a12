"""Tests of the wheel's commands and type stubs, and of the examples."""

import importlib.metadata
import json
import signal
import socket
import subprocess
import sys

import bpb_gnn
from conftest import ROOT, SCRIPTS_DIRECTORY, find_free_port, run_bpb, run_stores


def run_python(*arguments):
    """Run Python with `arguments`, and return its stdout split at whitespace."""
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=170
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_wheel_is_abi3_has_type_stubs_and_does_not_link_torch():
    files = {file.name: file.locate() for file in importlib.metadata.files("bpb-gnn")}
    assert {"py.typed", "_native.pyi", "_native.abi3.so"} <= files.keys()
    libraries = subprocess.check_output(["ldd", files["_native.abi3.so"]], text=True)
    assert "libc.so" in libraries and "libtorch" not in libraries and "libpython" not in libraries
    assert run_bpb("--version").split() == ["bpb", bpb_gnn.__version__]


def test_wheel_commands_report_errors_and_exit_on_signals(generated_dataset, tmp_path):
    assert json.loads(run_bpb("inspect", generated_dataset, "--json"))["nodes"] == 20_000
    failed = subprocess.run(
        [SCRIPTS_DIRECTORY / "bpb", "verify", "nowhere"], capture_output=True, text=True
    )
    assert failed.returncode == 1 and failed.stderr.startswith("error: nowhere")
    with run_stores(generated_dataset, tmp_path, 2) as stores:
        for store, signal_number in zip(stores, (signal.SIGINT, signal.SIGTERM), strict=True):
            store.send_signal(signal_number)
            assert store.wait(30) == 0


def test_train_example_reaches_accuracy_threshold(generated_dataset):
    assert float(run_python(ROOT / "examples/train.py", generated_dataset)[-1]) > 0.85


def test_torchrun_example_learns_and_evaluates_each_node_once(generated_dataset, tmp_path):
    rendezvous = [
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(find_free_port(socket.SOCK_STREAM)),
    ]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *rendezvous]
    with run_stores(generated_dataset, tmp_path, 2):
        tokens = run_python(*torchrun, ROOT / "examples/train_ddp.py", tmp_path)
    assert (
        int(tokens[-5]) == len(bpb_gnn.open(generated_dataset).nodes("test"))
        and float(tokens[-1]) > 0.85
    )
