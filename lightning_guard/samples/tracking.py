"""Follows each batch from its sampler to its step, without touching the loader, its order or any random state."""

import multiprocessing
import re
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_guard import _torch
from lightning_guard.batches import children
from lightning_guard.finding import Fault
from lightning_guard.patching import Shared


@dataclass
class Loader:
    """How batches are made. The dataset is None in a replay."""

    dataset: Any
    collate: Any
    batched: bool = True
    batch_size: int | None = None
    start_method: str | None = None  # Of its workers, if it has any.
    worker_init: Callable[[int], None] | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Loader:
        context: Any = loader.multiprocessing_context or multiprocessing
        start_method = context.get_start_method() if loader.num_workers else None
        size = getattr(loader.batch_sampler, "batch_size", None)
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            size,
            start_method,
            loader.worker_init_fn,
        )

    @property
    def stacks(self) -> bool:
        """Whether row i of every tensor is sample i."""
        return self.batched and self.collate is default_collate

    @property
    def indexable(self) -> bool:
        return self.dataset is not None and not isinstance(self.dataset, IterableDataset)


@dataclass(slots=True)
class Source:
    """What one loader contributed to a batch."""

    loader: Loader
    drawn: Any  # What the sampler gave. None for a stream.
    path: tuple[str, ...] = ()  # Its place in a batch that combines several loaders.
    fault: Fault | None = None  # Why it could not be loaded, if the batch is a stand-in.

    @property
    def indices(self) -> list[Any] | None:
        if self.drawn is None:
            return None
        drawn = self.drawn.tolist() if hasattr(self.drawn, "tolist") else self.drawn
        several = self.loader.batched or isinstance(drawn, list)
        return [getattr(index, "item", lambda index=index: index)() for index in drawn] if several else [drawn]

    def part_of(self, batch: Any) -> Any:
        for key in self.path:
            batch = children(batch)[key]
        return batch


class _Feed:
    """What one iterator has drawn and delivered."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = weakref.ref(iterator, partial(_feeds.pop, id(iterator)))
        self.loader = Loader(**_torch.loader_parts(iterator))
        self.indexable = self.loader.indexable
        self.drawn: dict[int, Any] = {}
        self.ready: deque[tuple[Any, Source]] = deque(maxlen=2)  # Lightning reads at most one batch ahead.
        self.failed: tuple[int, Source] | None = None

    def delivered(self, iterator: Any) -> Source:
        """Workers are ahead of the step, and may deliver out of order."""
        outstanding = _torch.outstanding(iterator)
        for ticket in self.drawn:
            if ticket not in outstanding:
                return Source(self.loader, self.drawn.pop(ticket))
        return Source(self.loader, None)


_feeds: dict[int, _Feed] = {}  # By the iterator's id, for as long as it lives. A weak dictionary is slow to go through.

# Each may answer a failed load with a batch to stand in for it, in a list of one.
rescuers: list[Callable[[Exception, Source], list[Any]]] = []


def _new_feed(iterator: Any) -> _Feed:
    return _feeds.setdefault(id(iterator), _Feed(iterator))


def _on_draw(iterator: Any, ticket: int, index: Any) -> None:
    feed = _feeds.get(id(iterator)) or _new_feed(iterator)
    if ticket == 0:  # Persistent workers start each epoch anew.
        feed.drawn.clear()
    if feed.indexable:
        feed.drawn[ticket] = index.copy() if type(index) is list else index  # A sampler may reuse its list.


def _on_next(iterator: Any, load: Callable[[Any], Any]) -> Any:
    feed = _feeds.get(id(iterator)) or _new_feed(iterator)
    try:
        batch = load(iterator)
        source = feed.delivered(iterator)
    except StopIteration:
        raise
    except Exception as error:
        source = feed.delivered(iterator)
        stand_in = [*rescue(error, source) for rescue in rescuers]
        if not stand_in:
            feed.failed = id(error), source
            raise
        batch = stand_in[0]
    feed.ready.append((batch, source))
    return batch


TRACKING = Shared(lambda: _torch.loaders_observed(_on_draw, _on_next))


def sources_of(batch: Any) -> list[Source]:
    """The loaders that a batch came from. Each delivery is given out once."""
    return _claimed(batch, list(_feeds.values()), ())


def _claimed(part: Any, feeds: list[_Feed], path: tuple[str, ...]) -> list[Source]:
    for feed in feeds:
        for position, (delivered, source) in enumerate(feed.ready):
            if delivered is part:
                del feed.ready[position]
                source.path = path
                return [source]
    combines = isinstance(part, (dict, list, tuple)) and len(path) < 3 and any(feed.ready for feed in feeds)
    held = children(part) if combines else {}
    return [source for key, child in held.items() for source in _claimed(child, feeds, (*path, key))]


def failed_source(error: BaseException) -> Source | None:
    """What a DataLoader was loading when it raised this."""
    failures = (feed.failed for feed in list(_feeds.values()) if feed.failed)
    return next((source for raised, source in failures if raised == id(error)), None)


def dead_worker(error: BaseException) -> tuple[Source, int] | None:
    """If this is the error of a worker's death, what it was loading and its exit code. It may be raised anywhere."""
    named = re.match(r"DataLoader worker \(pid\S* ([\d, ]+)\)", str(error))
    for feed in list(_feeds.values()) if named else ():
        for pid, tickets, code in _torch.dead_workers(feed.iterator()):
            if named and str(pid) in named[1].split(", "):
                drawn = (Source(feed.loader, feed.drawn.get(ticket)).indices or () for ticket in tickets)
                return Source(feed.loader, [*indices for indices in drawn] or None), code
    return None
