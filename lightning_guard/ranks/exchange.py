"""How ranks tell each other things: through the process group's store, which works while collectives hang."""

import json
import re
from typing import Any

import torch
import torch.distributed as dist

from lightning_guard import _torch

_CONNECTION = re.compile(r"gloo|NCCL|Connection (closed|reset) by peer")


class Exchange:
    """This run's corner of the store. A store that has gone with its rank leaves every rank to itself."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        run = store.add(f"lightning_guard/runs/{rank}", 1)
        self._store = dist.PrefixStore(f"lightning_guard/{run}", store)

    @classmethod
    def of_process_group(cls) -> Exchange | None:
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        # A connection of its own, since torch may be waiting on the other.
        return cls(_torch.default_store().clone(), dist.get_rank(), dist.get_world_size())

    def add(self, key: str, amount: int = 1) -> int | None:
        try:
            return int(self._store.add(key, amount))
        except RuntimeError:
            return None

    def count(self, key: str) -> int | None:
        return self.add(key, 0)

    def first(self, key: str) -> bool:
        """True on one rank only."""
        return self.add(f"first/{key}") in (1, None)

    def agreed(self, key: str, value: Any) -> Any:
        """The value that the first rank to get here gave."""
        try:
            return json.loads(self._store.compare_set(key, "", json.dumps(value)))
        except RuntimeError:
            return value

    def get(self, key: str) -> Any:
        try:
            return json.loads(self._store.get(key)) if self._store.check([key]) else None
        except RuntimeError:
            return None

    def announce(self, **news: Any) -> None:
        """Post an entry that every rank's monitor will read."""
        self.agreed(f"news/{self.add('posting')}", news)
        self.add("news")


def vote(choice: int, device: torch.device) -> int:
    """The largest choice of any rank. This is the guard's only collective."""
    ballot = torch.tensor(choice, device=device)
    dist.all_reduce(ballot, dist.ReduceOp.MAX)
    return int(ballot)


def is_connection_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_CONNECTION.search(str(error)))
    )
