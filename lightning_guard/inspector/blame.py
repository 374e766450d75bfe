"""Finds the guilty samples of a batch, by running the step on some of them."""

import copy
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from lightning_guard import _torch, batches
from lightning_guard.finding import Fault, lines
from lightning_guard.record import Record
from lightning_guard.samples.failures import layout
from lightning_guard.samples.naming import Naming, contents
from lightning_guard.samples.probe import Failure, collated, others, probed
from lightning_guard.samples.tracking import Source
from lightning_guard.wording import counted

_SECONDS, _RERUNS = 1.0, 8  # Once a guilty sample is known, the search for more ends after the longer of these.

Maker = Callable[[Sequence[int]], Any]


def by_position(bad: Tensor | None, count: int) -> list[int]:
    """The samples that a mask points at, if one of its axes is the batch or the batch flattened."""
    if bad is None or not bad.ndim or not bad.numel() or not count:
        return []
    if count in bad.shape:
        bad = bad.movedim(bad.shape.index(count), 0)
    return [] if len(bad) % count else bad.reshape(count, -1).any(1).nonzero().flatten().tolist()


def size_of(part: Any, source: Source | None) -> int:
    """How many samples a batch holds, going by its tensors. 0 if they do not agree."""
    if source is not None and not source.loader.batched and source.indices and len(source.indices) == 1:
        return 1
    sizes = {len(tensor) if tensor.ndim else 0 for _, tensor in batches.tensors(part)}
    return sizes.pop() if len(sizes) == 1 else 0


def _rows(part: Any, count: int, positions: Sequence[int]) -> Any:
    """A batch that holds these rows of a stacked one."""

    def replacements(value: Any) -> Iterator[tuple[int, Any]]:
        if isinstance(value, Tensor):
            yield id(value), value.detach()[list(positions)]
        elif (
            type(value) in (list, tuple)
            and len(value) == count
            and all(isinstance(item, (str, bytes)) for item in value)
        ):
            yield id(value), type(value)(value[position] for position in positions)
        else:
            for child in batches.children(value).values():
                yield from replacements(child)

    return copy.deepcopy(part, dict(replacements(part)))


def comes_from(values: Tensor | None, batch: Any) -> bool:
    """Whether a tensor is a field of the batch, a view of one or a cast of one."""
    if values is None or values.layout is not torch.strided:
        return False
    for _, field in batches.tensors(batch):
        if field.layout is torch.strided and not field.is_nested and field.device == values.device:
            if field.untyped_storage() is values.untyped_storage():
                return True
            if field.numel() == values.numel() and torch.equal(field.flatten().to(values.dtype), values.flatten()):
                return True
    return False


class Trial:
    """Tries one loader's part of a batch.

    Args:
        shows: Runs a record and tells whether the same fault comes back.
        control: An earlier batch that passed.
        direct: The bad values are the batch's own, so samples are guilty even if all of them are.
    """

    def __init__(
        self,
        record: Record,
        source: Source | None,
        shows: Callable[[Record], bool],
        control: Record | None,
        direct: bool,
    ) -> None:
        self.record, self.source, self._shows, self._control, self._direct = record, source, shows, control, direct
        self.part = source.part_of(record.batch) if source else record.batch
        self._deadline = 0.0
        self.ordered = True  # Positions are those of the sampler's indices.
        self.count, self._make = self._maker()

    def _maker(self) -> tuple[int, Maker | None]:
        source, count = self.source, size_of(self.part, self.source)
        indices = source and source.indices
        if source and indices and not source.loader.stacks:
            loader = source.loader
            if not loader.batched and len(indices) == 1:
                return 1, None
            self.ordered = False
            if loader.indexable and loader.batched:
                samples = probed(loader, indices)
                if not any(isinstance(sample, Failure) for sample in samples):
                    again = collated(loader, samples)
                    if self._fails_with(again):
                        self.ordered = True
                        return len(indices), lambda positions: collated(loader, [samples[p] for p in positions])
                    # Random augmentation made the fault. The rows of the batch at hand still hold it.
                    self.ordered = count == len(indices) and _mirrored(again, collated(loader, samples[::-1]))
            elif not loader.batched:
                self.ordered = count == len(indices)
        return count, (lambda positions: _rows(self.part, count, positions)) if count else None

    def _fails_with(self, part: Any) -> bool:
        if isinstance(part, Failure):
            return False
        whole = _torch.tree_map(
            lambda leaf: part if leaf is self.part else leaf, self.record.batch, is_leaf=lambda node: node is self.part
        )
        started = time.monotonic()
        shown = self._shows(dataclasses.replace(self.record, batch=whole))
        self._deadline = self._deadline or started + max(_SECONDS, _RERUNS * (time.monotonic() - started))
        return shown

    def fails(self, positions: Sequence[int], size: int = 0) -> bool:
        """The samples are repeated to the batch's size, on which the step may depend."""
        assert self._make is not None
        return self._fails_with(self._make(list(islice(cycle(positions), size or self.count))))

    def is_too_small(self) -> bool:
        usual = max(2, (self.source and self.source.loader.batch_size) or 0)
        return self._make is not None and self.count < usual and not self.fails(range(self.count), usual)

    def guilty(self, bad: Tensor | None) -> list[int]:
        everyone = list(range(self.count))
        if self._make is None or self.count == 1:
            found = everyone
        else:
            suspects = by_position(bad, self.count)
            rest = sorted(set(everyone) - set(suspects))
            if suspects and rest and not self.fails(rest):
                found = suspects if len(suspects) == 1 else self._halved(suspects, trusted=True) or suspects
            else:
                found = self._halved(everyone, trusted=self._direct and not rest)
            if found and len(found) * 2 <= self.count and time.monotonic() < self._deadline:
                return found
        return found if not found or self._is_particular() else []

    def _halved(self, positions: list[int], trusted: bool) -> list[int]:
        found: list[int] = []
        pending, passed = [positions], list[list[int]]()
        while pending:
            if found and time.monotonic() > self._deadline:
                return sorted(found + [position for group in pending for position in group] * trusted)
            group = pending.pop()
            if group is positions or self.fails(group):
                half = len(group) // 2
                pending += [group[half:], group[:half]] if half else []
                found += [] if half else group
            else:
                passed.append(group)
        # An outlier does its harm only beside another sample.
        if not found and (sound := [group[0] for group in passed if len(group) > 1]):
            return [group[0] for group in passed if len(group) == 1 and self.fails([*group, sound[0]])]
        return found

    def narrowed(self, guilty: list[int]) -> list[int]:
        """Stacking gives every row the widest dtype, so one odd sample can make all of them fail."""
        source = self.source
        if len(guilty) < max(self.count, 3) or not source or not source.loader.stacks or not source.loader.indexable:
            return guilty
        layouts = [str(layout(sample)) for sample in probed(source.loader, source.indices or ())]
        usual = max(layouts, key=layouts.count, default=None)
        return [position for position, each in enumerate(layouts) if each != usual] or guilty

    def _is_particular(self) -> bool:
        """Whether the fault lies in these samples, rather than in the code, the weights or another loader's samples."""
        if self._direct:
            return True
        source = self.source
        if self._control is not None and not (source and source.path):
            return not self._shows(dataclasses.replace(self.record, batch=self._control.batch))
        if source is None or not source.indices:
            return False
        spare = [
            s for s in probed(source.loader, others(source.loader, source.indices, 3)) if not isinstance(s, Failure)
        ]
        controls = (collated(source.loader, [sample] * len(source.indices)) for sample in spare)
        return any(not isinstance(control, Failure) and not self._fails_with(control) for control in controls)


def _mirrored(forward: Any, backward: Any) -> bool:
    pairs = zip(batches.tensors(forward), batches.tensors(backward), strict=False)
    return any(a.ndim and torch.equal(a, b.flip(0)) and not torch.equal(a, b) for (_, a), (_, b) in pairs)


def blame(
    fault: Fault,
    record: Record,
    shows: Callable[[Record], bool],
    control: Record | None,
    direct: bool,
    naming: Naming,
    resize: bool = True,
) -> Source | None:
    """Enter the guilty samples in a fault. Returns the source that they came from.

    With `resize`, a short batch is first tried at full size. `Trial` has the other arguments.
    """
    sources: Sequence[Source | None] = record.sources or [None]
    for source in sources:
        trial = Trial(record, source, shows, control, direct and len(sources) == 1)
        if resize and not direct and trial.is_too_small():
            usual = source and source.loader.batch_size
            fault.symptom, fault.rule = (
                fault.symptom or fault.rule,
                "short-batch" if fault.rule == "step-error" else fault.rule,
            )
            fault.data = f"The batch holds only {counted(trial.count, 'sample')}. With more, the step passes."
            last = "Likely cause: it is the last, incomplete batch. Pass drop_last=True to the DataLoader."
            fault.advice = last if usual and usual > trial.count else lines("Use a larger batch.", fault.advice)
            return None
        if guilty := trial.narrowed(trial.guilty(fault.bad)):
            naming.blame(fault, source if trial.ordered else None, guilty, trial.part, record.number)
            if not trial.ordered:
                fault.data = lines(fault.data, contents(source, None))
            return source
    fault.data = f"No sample of batch {record.number} stands out, so look at the code first."
    return None


def blame_by_position(fault: Fault, record: Record, naming: Naming) -> None:
    """Without a rerun, only the rows of a stacked batch can be trusted."""
    source = record.sources[0] if len(record.sources) == 1 else None
    part = source.part_of(record.batch) if source else record.batch
    indices = source and source.indices
    count = len(indices) if indices else size_of(part, source)
    rows = source is None or not indices or source.loader.stacks or count == 1
    positions = [0] if count == 1 else by_position(fault.bad, count) if fault.bad is not None else list(range(count))
    if rows and positions:
        naming.blame(fault, source, positions, part, record.number)
    else:
        fault.data = contents(source, record.number)
