"""A first contract, from the batches that a scan saw."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_guard import batches
from lightning_guard.rules.base import extremes

_MARKERS = (-100, 255)


@dataclass
class _Seen:
    dtypes: set[str]
    shapes: list[int | None] | None  # None where it varies.
    low: float = math.inf
    high: float = -math.inf
    markers: set[int] = field(default_factory=set)
    batches: int = 1

    def merge(self, other: _Seen) -> None:
        alike = self.shapes is not None and other.shapes is not None and len(self.shapes) == len(other.shapes)
        self.shapes = (
            [a if a == b else None for a, b in zip(self.shapes or (), other.shapes or (), strict=True)]
            if alike
            else None
        )
        self.low, self.high, self.batches = (
            min(self.low, other.low),
            max(self.high, other.high),
            self.batches + other.batches,
        )
        self.dtypes |= other.dtypes
        self.markers |= other.markers

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"dtype": min(self.dtypes) if len(self.dtypes) == 1 else sorted(self.dtypes)}
        if self.shapes:  # The first axis is left open, since the batch size is a setting.
            options["shape"] = " ".join(
                "_" if size is None or not axis else str(size) for axis, size in enumerate(self.shapes)
            )
        apart = {marker for marker in self.markers if not self.low - 1 <= marker <= self.high + 1}
        low, high = min([self.low, *self.markers - apart]), max([self.high, *self.markers - apart])
        if low <= high and math.isfinite(low) and math.isfinite(high):
            options["range"] = [math.floor(low), math.ceil(high)]
            options |= {"allow": sorted(apart)} if apart else {}
        return options


@dataclass
class Draft:
    fields: dict[str, _Seen] = field(default_factory=dict)
    batches: int = 0

    @classmethod
    def of(cls, batch: Any) -> Draft:
        draft = cls(batches=1)
        for path, tensor in batches.tensors(batch):
            if tensor.layout is not torch.strided or tensor.is_nested:
                continue
            seen = draft.fields[path or "."] = _Seen({str(tensor.dtype).removeprefix("torch.")}, list(tensor.shape))
            if tensor.dtype in (torch.int64, torch.int32, torch.int16):
                seen.markers = {marker for marker in _MARKERS if (tensor == marker).any()}
                tensor = tensor[~torch.isin(tensor, torch.tensor(_MARKERS))]
            if tensor.numel() and not tensor.is_complex() and tensor.dtype is not torch.bool:
                seen.low, seen.high = extremes(tensor)
        return draft

    def merge(self, other: Draft) -> None:
        self.batches += other.batches
        for path, seen in other.fields.items():
            if self.fields.setdefault(path, seen) is not seen:
                self.fields[path].merge(seen)

    def contract(self) -> dict[str, Any]:
        return {
            path: seen.options() | ({"optional": True} if seen.batches < self.batches else {})
            for path, seen in self.fields.items()
        }
