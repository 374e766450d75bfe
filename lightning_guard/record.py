"""The recorder: what a rerun needs, kept on the host before the step starts."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard import batches, devices
from lightning_guard.finding import lines
from lightning_guard.samples.naming import contents
from lightning_guard.samples.tracking import Source, sources_of
from lightning_guard.state import RandomState
from lightning_guard.wording import size

_COST_SHARE = 0.002  # Of the run's time, for snapshots.
_LEAST_INTERVAL = 5.0
_MOST_ON_CPU = 64 * 2**20  # A CPU cannot die, so a second copy of its weights must stay small.
_COPIES: dict[str, Callable[[Tensor], Tensor]] = {"values": batches.twin, "layout": lambda tensor: tensor}


@dataclass(slots=True)
class Record:
    """One batch as the loader gave it, and what else its step started from."""

    batch: Any
    stage: str
    sources: list[Source] = field(default_factory=list)
    dataloader: int = 0
    number: int = 0
    step: int = 0
    arguments: tuple[Any, ...] = ()
    before_transfer: RandomState | None = None
    before_step: RandomState | None = None

    def contents(self) -> str:
        return lines(*(contents(source, self.number) for source in self.sources)) or contents(None, self.number)


class Recorder:
    """Holds batches by reference. Only where a step is seen to change its batch does it copy them."""

    def __init__(self) -> None:
        self.changes: dict[tuple[str, int], str] = {}  # What the step of each stage and dataloader is known to change.

    def record(self, batch: Any, stage: str, dataloader: int, number: int) -> Record:
        changes = self.changes.get((stage, dataloader), "values")
        try:
            kept = batches.mapped(batch, _COPIES[changes]) if changes else batch
        except TypeError, RuntimeError, copy.Error:  # It holds something that cannot be copied.
            kept, self.changes[stage, dataloader] = batch, ""
        return Record(kept, stage, sources_of(batch), dataloader, number)

    def learn(self, record: Record, used: Any) -> None:
        """Compare the copy of a first batch with what its step left of it."""
        before, after = dict(batches.tensors(record.batch)), dict(batches.tensors(used))
        shared = [(before[path], after[path]) for path in before.keys() & after.keys()]
        moved = before.keys() != after.keys() or any(old.device != new.device for old, new in shared)
        # What was taken out of the batch may have been changed as well.
        changed = before.keys() - after.keys() or any(
            old.device == new.device and _differ(old, new) for old, new in shared
        )
        self.changes[record.stage, record.dataloader] = "values" if changed else "layout" if moved else ""


def _differ(old: Tensor, new: Tensor) -> bool:
    if old.device.type != "cpu" or old.layout is not torch.strided or old.is_nested:
        return False
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return True
    return not torch.equal(old, new) and not torch.allclose(old, new, 0, 0, equal_nan=True)


class Largest:
    """The largest batch that has passed."""

    def __init__(self) -> None:
        self._bytes, self._shapes = -1, ""

    def note(self, batch: Any) -> None:
        if (count := batches.nbytes(batch)) > self._bytes:
            self._bytes, self._shapes = count, batches.shapes(batch)

    def compared_with(self, batch: Any) -> str:
        passed = (
            f"The largest that passed: {size(self._bytes)}, {self._shapes}."
            if self._bytes >= 0
            else "No batch has passed yet."
        )
        return f"This batch: {size(batches.nbytes(batch))}, {batches.shapes(batch)}.\n{passed}"


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes."""
    plain = (
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, child in module.named_modules()
        for name, value in vars(child).items()
    )
    for name, value in (*module.named_parameters(), *module.named_buffers(), *plain):
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            yield name, value


class Snapshots:
    """A recent host copy of the weights, for a device that dies and for an update that spoils them.

    Args:
        most_bytes: A larger model gets no copy.
    """

    def __init__(self, module: nn.Module, device: torch.device, most_bytes: float) -> None:
        self._module, self._device = module, device
        self._most = most_bytes if devices.asynchronous(device) else min(most_bytes, _MOST_ON_CPU)
        self.tensors: dict[str, Tensor] = {}
        self.step, self.due = 0, 0.0
        self._nonfinite: set[str] | None = None  # From the start, and so on purpose.

    def take(self, step: int, since: float | None = None) -> None:
        """Copy the weights, and put the next copy far enough off to pay for the time since `since`."""
        start = since or time.monotonic()
        if self._nonfinite is None:
            self._nonfinite = set(self._nonfinite_parameters(set()))
        live = {
            name: tensor
            for name, tensor in named_tensors(self._module)
            if tensor.layout is torch.strided and not tensor.is_meta
        }
        if sum(tensor.nbytes for tensor in live.values()) <= self._most:
            # The old copy goes only once the new one is whole, since the device may die in between.
            self.tensors, self.step = {name: t.detach().to("cpu", copy=True) for name, t in live.items()}, step
        end = time.monotonic()
        self.due = end + max((end - start) / _COST_SHARE, _LEAST_INTERVAL)

    def spoiled(self) -> list[str]:
        """The parameters that were finite when the run began and are no longer."""
        return [] if self._nonfinite is None else self._nonfinite_parameters(self._nonfinite)

    def _nonfinite_parameters(self, known: set[str]) -> list[str]:
        trained = {
            name: p.detach()
            for name, p in self._module.named_parameters()
            if p.requires_grad and name not in known and not nn.parameter.is_lazy(p) and not p.is_meta
        }
        if devices.all_finite(list(trained.values()), self._device):
            return []
        return [name for name, values in trained.items() if not devices.all_finite([values], self._device)]

    def restore(self) -> None:
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            if name in self.tensors and self.tensors[name].shape == tensor.shape:
                tensor.data.copy_(self.tensors[name])
