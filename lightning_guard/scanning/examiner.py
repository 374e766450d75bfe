"""What a scan does in the loader's workers: a quick look at each batch, and a close one only where that fails."""

import cmath
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_guard import _torch, batches
from lightning_guard.contract import Contract
from lightning_guard.finding import WARNING, Fault
from lightning_guard.inspector.explain import first_breach
from lightning_guard.rules import nonfinite
from lightning_guard.samples import failures
from lightning_guard.samples.probe import Failure, Jobs, attempt, collated, load, others
from lightning_guard.samples.tracking import Loader
from lightning_guard.scanning.drafting import Draft
from lightning_guard.wording import described

_BOXES = ((4,), (5,))
_REFERENCES = 9  # Samples that show what is usual.


@dataclass
class Report:
    """Of one batch. Faults carry no tensors, and the positions are those in the batch."""

    count: int
    faults: list[tuple[int | None, Fault]] = field(default_factory=list)
    sound: list[tuple[int, Any]] = field(default_factory=list)  # For the model, if there is one.
    draft: Draft | None = None


def _arrays(value: Any) -> Iterator[tuple[str, Any]]:
    return ((path, leaf) for path, leaf in batches.fields(value) if isinstance(leaf, (*batches.ARRAYS, float)))


def _is_plain(value: Any) -> bool:
    """Whether no array is empty or holds NaN or an infinity. A sum that overflows only leads to a closer look."""
    kind = type(value)
    if kind is Tensor and value.layout is torch.strided:
        return bool(value.numel()) and (not value.is_floating_point() or cmath.isfinite(value.sum().item()))
    if kind is int or kind is str:
        return True
    if kind is tuple or kind is list or kind is dict:
        return all(map(_is_plain, value.values() if kind is dict else value))
    return all(np.size(leaf) and _nonfinite(leaf) is None for _, leaf in _arrays(value))


def _nonfinite(leaf: Any) -> str | None:
    if isinstance(leaf, Tensor):
        values = _torch.dense_part(leaf)
    elif np.asarray(leaf).dtype.kind == "f" and not np.isfinite(leaf).all():
        values = torch.tensor(np.array(leaf, dtype=np.float64))
    else:
        return None
    return None if values.isfinite().all() else nonfinite.kind(values)


def _sizes(value: Any, path: tuple[str, ...] = ()) -> dict[tuple[tuple[str, ...], int], int]:
    """The length of every axis and list of a batch."""
    if isinstance(value, batches.ARRAYS):
        return (
            {} if getattr(value, "is_nested", False) else {(path, axis): size for axis, size in enumerate(value.shape)}
        )
    sizes = {(path, -1): len(value)} if isinstance(value, (list, tuple)) else {}
    for key, child in batches.children(value).items() if len(path) < 3 else ():
        sizes |= _sizes(child, (*path, key))
    return sizes


def _row_layout(batch: Any) -> Any:
    kind = type(batch)
    if kind is Tensor:
        return batch.dtype, batch.shape[1:]
    if kind is list:
        return list(map(_row_layout, batch))
    return None if kind is tuple else {path: _row_layout(tensor) for path, tensor in batches.tensors(batch)}


class Examiner(Jobs):
    """Item `indices` is the report on that batch. For a stream, `examine` is the collate function."""

    def __init__(
        self, loader: Loader, contract: Contract, stage: str, keeps: bool, drafts: bool, grouped: bool
    ) -> None:
        super().__init__(loader, load)
        self._contract, self._stage, self._keeps, self._drafts = contract, stage, keeps, drafts
        # Whether any two samples may meet in a batch.
        self._mixes = loader.batched and loader.batch_size != 1 and not (grouped and loader.stacks)
        self._calibrated = False
        self._usual: Any = None  # A sample that the collate function takes.
        self._layout: Any = None  # Of a stacked batch.
        self._gauge: tuple[tuple[str, ...], int] | None = None  # The axis or list of a batch that counts its samples.
        self._main: str | None = None  # The largest field. Others, such as boxes, may well be empty.
        self._masks: set[str] = set()  # Fields in which -inf is the rule.

    def __getitem__(self, indices: Sequence[Any]) -> Report:
        loader = self.loader
        if not self._calibrated:
            self._calibrate([attempt(load, loader, index) for index in others(loader, (), _REFERENCES) or indices])
        several = getattr(loader.dataset, "__getitems__", None) if loader.batched else None
        try:
            samples = several(list(indices)) if several else [loader.dataset[index] for index in indices]
        except Exception:
            samples = [attempt(load, loader, index) for index in indices]
            return self._closely(samples, indices)
        return self.examine(samples, indices)

    def examine(self, samples: Any, indices: Sequence[Any] | None = None) -> Report:
        loader = self.loader
        samples = samples if loader.batched or indices is not None else [samples]
        if not self._calibrated:
            self._calibrate(samples)
        # A collate function may crop a bad value away in this epoch, and it may change the samples.
        if loader.stacks or _is_plain(samples):
            batch = (
                attempt(loader.collate, samples if loader.batched else samples[0])
                if loader.stacks or not self._keeps
                else collated(loader, samples)
            )
            if not isinstance(batch, Failure) and self._looks_sound(batch, len(samples)):
                return self._report(len(samples), [], list(enumerate(samples)), batch)
            if indices is not None and not loader.stacks:
                samples = [attempt(load, loader, index) for index in indices]
        return self._closely(samples, indices)

    def _looks_sound(self, batch: Any, count: int) -> bool:
        if self.loader.stacks:
            whole = _is_plain(batch) and self._layout in (None, _row_layout(batch))
        else:
            whole = self._count(batch) in (None, count)
        return whole and not (self._contract.terms and self._breach(batch))

    def _breach(self, batch: Any) -> Fault | None:
        fault = first_breach(self._contract, batch, self._stage)
        return fault and dataclasses.replace(fault, values=None, bad=None)

    def _count(self, batch: Any) -> int | None:
        if self._gauge is None:
            return None
        path, axis = self._gauge
        try:
            for key in path:
                batch = batches.children(batch)[key]
            return int(len(batch) if axis < 0 else batch.shape[axis])
        except KeyError, IndexError, TypeError, AttributeError:
            return 0

    def _calibrate(self, samples: Sequence[Any]) -> None:
        loader = self.loader
        loaded = [sample for sample in samples if sample is not None and not isinstance(sample, Failure)]
        layouts = Counter(str(failures.layout(sample)) for sample in loaded)
        for sample in sorted(loaded, key=lambda sample: -layouts[str(failures.layout(sample))]):
            made = [collated(loader, [sample] * count) for count in (2, 3)]
            if any(isinstance(batch, Failure) for batch in made):
                continue
            two, three = map(_sizes, made)
            gauge = next((key for key, size in two.items() if (size, three.get(key)) == (2, 3)), None)
            if self._usual is None or gauge is not None:
                self._usual, self._gauge = sample, gauge
                self._layout = _row_layout(made[0]) if self._mixes else None
            if gauge is not None or not loader.batched:
                break
        self._calibrated = self._usual is not None or loader.indexable
        sizes = Counter[str]()
        for sample in loaded:
            sizes.update({path: int(np.prod(np.shape(leaf))) for path, leaf in _arrays(sample)})
        self._main = max(sizes, key=sizes.__getitem__, default=None)
        masks = Counter(path for sample in loaded for path, leaf in _arrays(sample) if _nonfinite(leaf) == "-inf")
        self._masks = {path for path, count in masks.items() if count * 2 > len(loaded)}

    def _closely(self, samples: Sequence[Any], indices: Sequence[Any] | None) -> Report:
        faults: list[tuple[int | None, Fault]] = []
        sound = []
        for position, sample in enumerate(samples):
            found = list(self._faults_of(sample, indices[position] if indices else None))
            faults += [(position, fault) for fault in found]
            if all(fault.rule == "nonfinite-sample" for fault in found):
                sound.append((position, sample))
        batch = collated(self.loader, [sample for _, sample in sound]) if sound else None
        if isinstance(batch, Failure):
            problem = f"Samples that pass one by one cannot be collated together.\n{batch.text}"
            faults.append((None, Fault("collate-error", problem, "Look at the collate function.", site=batch.site)))
            return self._report(len(samples), faults, [], None)
        return self._report(len(samples), faults, sound, None if faults else batch)

    def _faults_of(self, sample: Any, index: Any) -> Iterator[Fault]:
        loader = self.loader
        if isinstance(sample, Failure):
            yield dataclasses.replace(failures.unreadable(sample), topic=sample.text.partition(":")[0])
            return
        for path, leaf in _arrays(sample):
            name = f"Field {path!r}" if path else "The sample"
            if not np.prod(np.shape(leaf)) and path == self._main and np.shape(leaf)[1:] not in _BOXES:
                yield Fault(
                    "empty-sample",
                    f"{name} is empty: {described(leaf)}.",
                    "Filter such samples out.",
                    WARNING,
                    topic=path,
                )
                return
            if (kind := _nonfinite(leaf)) and not (kind == "-inf" and path in self._masks):
                advice = "Mend or drop the samples. If it marks something missing, pass ignore=['nonfinite-sample']."
                yield Fault("nonfinite-sample", f"{name} holds {kind}.", advice, WARNING, topic=f"{path} {kind}")
        mates = [self._usual] * (self._usual is not None and self._mixes)
        pair = collated(loader, [*mates, sample])
        if sample is None and isinstance(pair, Failure):
            yield failures.none_sample(loader, index)
        elif isinstance(pair, Failure) or (loader.stacks and mates and _row_layout(pair) != self._layout):
            yield self._odd(sample, pair, index)
        elif self._count(pair) == len(mates):
            problem = f"The collate function drops samples such as {batches.shapes(sample) or repr(sample)[:80]}."
            yield Fault(
                "dropped-sample",
                problem,
                "Filter them out of the dataset instead.",
                WARNING,
                site=failures.collate_site(loader),
            )
        elif self._contract.terms:
            batch = collated(loader, [sample] * (loader.batch_size or 1))
            if not isinstance(batch, Failure) and (fault := self._breach(batch)):
                # The full size is for a contract that fixes it. Values are counted in the sample alone.
                alone = self._breach(collated(loader, [sample]))
                yield alone if alone and alone.topic == fault.topic and "outside" in alone.problem else fault

    def _odd(self, sample: Any, pair: Any, index: Any) -> Fault:
        odd, usual = failures.layout(sample), failures.layout(self._usual)
        differs = self._usual is not None and odd != usual and self.loader.stacks
        why = failures.difference(odd, usual) if differs or not isinstance(pair, Failure) else pair.text
        site = (
            pair.site
            if isinstance(pair, Failure) and pair.site and pair.site.frames
            else failures.dataset_site(self.loader, index)
        )
        advice = "Convert every sample to one form in the dataset, or pass a collate_fn that does."
        return Fault(
            "collate-error",
            f"Samples cannot be collated with the rest.\n{why}",
            advice,
            site=site,
            topic=why.partition(" is ")[0].partition(":")[0],
        )

    def _report(
        self, count: int, faults: list[tuple[int | None, Fault]], sound: list[tuple[int, Any]], batch: Any
    ) -> Report:
        return Report(
            count, faults, sound if self._keeps else [], Draft.of(batch) if self._drafts and batch is not None else None
        )
