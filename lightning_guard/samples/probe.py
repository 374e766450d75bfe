"""Loads samples again, where the loader would: a dataset may open files that a worker must not inherit."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_guard.batches import fields
from lightning_guard.samples.tracking import Loader
from lightning_guard.sites import Site, error_stack
from lightning_guard.state import Dice
from lightning_guard.wording import summary

_PATIENCE = 60  # Seconds for one sample.


@dataclass(frozen=True)
class Failure:
    """An exception, in a form that can leave a worker."""

    text: str
    site: Site | None = None

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        return cls(summary(error), Site.of(error_stack(error)))


def load(loader: Loader, index: Any) -> Any:
    """One sample as the collate function gets it."""
    several = getattr(loader.dataset, "__getitems__", None) if loader.batched else None
    return several([index])[0] if several else loader.dataset[index]


def collate_alone(loader: Loader, index: Any) -> None:
    """For what the journey from a worker would hide."""
    sample = load(loader, index)
    loader.collate([sample] if loader.batched else sample)


def attempt(job: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return job(*arguments)
    except Exception as error:
        return Failure.of(error)


def collated(loader: Loader, samples: Sequence[Any]) -> Any:
    """A batch of these samples, or a `Failure`. The samples and the random state stay as they are."""
    # A copy of a NumPy view is laid out anew, which may mend what was wrong with it.
    arrays = (leaf for _, leaf in fields(list(samples)) if isinstance(leaf, np.ndarray))
    views = {id(array): array for array in arrays if not array.flags.c_contiguous}
    copies = [copy.deepcopy(sample, dict(views)) for sample in samples]
    with Dice(torch.device("cpu")).forked():
        return attempt(loader.collate, copies if loader.batched else copies[0])


class Jobs(Dataset[Any]):
    """Item `index` is what `job(loader, index)` gives, or its `Failure`."""

    def __init__(self, loader: Loader, job: Callable[[Loader, Any], Any]) -> None:
        self.loader, self.job = loader, job

    def __getitem__(self, index: Any) -> Any:
        return attempt(self.job, self.loader, index)

    def start_worker(self, number: int) -> None:
        if (worker := torch.utils.data.get_worker_info()) is not None:
            object.__setattr__(worker, "dataset", self.loader.dataset)  # The user's code expects its own.
        if self.loader.worker_init is not None:
            self.loader.worker_init(number)


def unchanged(value: Any) -> Any:
    return value


def _patiently(loader: DataLoader[Any]) -> Iterator[Any]:
    """Torch looks for a dead worker only when a wait times out, so each wait is short."""
    results, since = iter(loader), time.monotonic()
    while True:
        try:
            yield next(results)
            since = time.monotonic()
        except StopIteration:
            return
        except RuntimeError as error:
            if "timed out" not in str(error) or time.monotonic() > since + _PATIENCE:
                raise


def probed(loader: Loader, indices: Sequence[Any], job: Callable[[Loader, Any], Any] = load) -> list[Any]:
    """The result of `job` for each index, or a `Failure`. A sample that kills the worker ends the list."""
    jobs, results, drawn = Jobs(loader, job), [], count()
    sampler = (index for index, _ in zip(indices, drawn, strict=False))
    options: dict[str, Any] = {"worker_init_fn": jobs.start_worker, "generator": torch.Generator()}
    if loader.start_method:
        options |= {"num_workers": 1, "prefetch_factor": 1, "timeout": 0.2}
        options |= {"multiprocessing_context": loader.start_method}
    with Dice(torch.device("cpu")).forked(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for result in _patiently(DataLoader(jobs, None, sampler=sampler, collate_fn=unchanged, **options)):
                results.append(result)
        except RuntimeError as error:
            # The worker's death may have interrupted the delivery of the sample before.
            results += [None] * (next(drawn) - 1 - len(results)) + [Failure(summary(error))]
    return results


def others(loader: Loader, indices: Sequence[Any], count: int) -> list[int]:
    """Indices from all over the dataset that are not among these."""
    if not loader.indexable or not hasattr(loader.dataset, "__len__"):
        return []
    total = len(loader.dataset)
    spread = range(0, total, max(total // (count + len(indices)), 1))
    return [index for index in spread if index not in indices][:count]
