"""Detection of this process's rank, which selects its shard of a loader's seeds."""

import sys
from typing import NamedTuple

from . import _native


class Shard(NamedTuple):
    """Identifies shard number `rank` out of `world_size` shards."""

    rank: int
    world_size: int


UNSHARDED = Shard(0, 1)


def detect_shard() -> Shard:
    """Return the rank in torch's default process group or, without one, in the environment."""
    # A process that has not imported torch has no process group.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Shard(distributed.get_rank(), distributed.get_world_size())
    try:
        return Shard(*_native.read_environment_rank())
    except ValueError as error:
        raise ValueError(
            f"{error}\n  help: initialize torch.distributed before using the loader, "
            "or pass rank and world_size, or shard=False"
        ) from None
