"""Entry points of the `bpb` and `bpb-store` commands. `python -m bpb_gnn` runs `bpb`."""

import signal
import sys

from . import _native


def bpb() -> int:
    """Run the `bpb` command with `sys.argv`, and return its exit status."""
    # Python's SIGINT handler would not run until the native command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.bpb(["bpb", *sys.argv[1:]])


def bpb_store() -> int:
    """Run the `bpb-store` command with `sys.argv`, and return its exit status."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.bpb_store(["bpb-store", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(bpb())
