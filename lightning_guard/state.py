"""What a step changes besides the weights, and how it is put back."""

import ctypes
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torchmetrics import Metric

from lightning_guard import _lightning, _torch

RandomState = dict[str, Any]

_TWISTER_BYTES = 625 * 4  # 624 words and a position.
_SMALL_BUFFER = 2**16  # Elements. Larger ones are mostly constant masks and tables.
_MOST_BUFFER_BYTES = 256 * 2**20
_MOST_FROZEN_BYTES = 16 * 2**20  # More than this is a momentum encoder, which takes nothing from the batch.
_MOST_ASIDE_BYTES = 2 * 2**30


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


_PYTHON_TWISTER = _memory(id(random.random.__self__) + object.__basicsize__, _TWISTER_BYTES)  # type: ignore[attr-defined]


class Dice:
    """Reads and sets the random state of Python, NumPy, torch and one device.

    Asking Python and NumPy takes a third of the guard's time in a small step, and few steps draw from them. So each
    is asked again only if its generator's bytes have changed, or if it holds a normal deviate for the next draw.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else getattr(torch, device.type, None)
        self._python: Any = None
        self._numpy: Any = None
        self._generator: Any = None
        self._python_bytes = self._numpy_bytes = b""

    def state(self) -> RandomState:
        if (now := _PYTHON_TWISTER.raw) != self._python_bytes or self._python[2] is not None:
            self._python_bytes, self._python = now, random.getstate()
        if (generator := np.random.get_bit_generator()) is not self._generator:  # type: ignore[attr-defined]
            size = _TWISTER_BYTES * isinstance(generator, np.random.MT19937)
            self._generator, self._twister = generator, _memory(generator.ctypes.state_address, size)
        if not (now := self._twister.raw) or now != self._numpy_bytes or self._numpy["has_gauss"]:
            self._numpy_bytes, self._numpy = now, np.random.get_state(legacy=False)
        state = {"python": self._python, "numpy": self._numpy, "torch": torch.default_generator.get_state()}
        if self._backend is not None:
            state[self._device.type] = self._backend.get_rng_state(self._device)
        return state

    def restore(self, state: RandomState) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if self._backend is not None and self._device.type in state:
            self._backend.set_rng_state(state[self._device.type], self._device)

    @contextmanager
    def forked(self) -> Iterator[None]:
        before = self.state()
        try:
            yield
        finally:
            self.restore(before)


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return (
        dense
        and not tensor.is_meta
        and not tensor.is_quantized
        and not (tensor.is_floating_point() and tensor.itemsize == 1)
    )


class Journal:
    """Takes a module's buffers back to the last `mark`, and with `results` also its metrics and logged values.

    Args:
        learns: See which large buffers and frozen parameters the first update changes, and keep those too.
    """

    def __init__(self, trainer: Any, results: bool, learns: bool = False) -> None:
        self._trainer, self._results = trainer, results
        module = trainer.lightning_module
        self._slots = _torch.buffer_slots(module)
        if results:
            metrics = (child for child in module.modules() if isinstance(child, Metric))
            self._slots += [*_lightning.metric_slots(metric) for metric in metrics]
        self._values: list[Any] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._kept: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._versions: dict[int, int] = {}
        self._unlog: Callable[[], None] = lambda: None
        self._marks_to_learn = 2 * learns
        self._sums: list[tuple[Tensor, Tensor]] = []
        self._frozen: list[Tensor] = []

    def mark(self) -> None:
        if self._results:
            self._unlog = _lightning.logged_state(self._trainer)
        if self._marks_to_learn:
            self._learn()
        if not self._slots and not self._frozen:
            return
        self._values = [holder.get(name) for holder, name in self._slots]
        kept = [
            value
            for value in self._values
            if type(value) is Tensor and (value.numel() <= _SMALL_BUFFER or self._changes(value))
        ] + self._frozen
        if self._results:
            self._lengths = [(value, len(value)) for value in self._values if type(value) is list]
        if len(kept) != len(self._kept) or not all(map(is_, kept, self._kept, strict=True)):
            self._plan(kept)
        try:
            for copies, sources in self._groups:
                _torch.copy_all(copies, sources)
        except RuntimeError:  # One was resized in place.
            self._plan(kept)

    def _learn(self) -> None:
        """Codebooks and queues are mostly written through `data`, which leaves no trace but in the values."""
        self._marks_to_learn -= 1
        if self._marks_to_learn:
            module = self._trainer.lightning_module
            large = (buffer for buffer in filter(_is_plain, module.buffers()) if buffer.numel() > _SMALL_BUFFER)
            unsure = [*large, *(p for p in filter(_is_plain, module.parameters()) if not p.requires_grad)]
            self._sums = [(tensor, tensor.detach().sum()) for tensor in unsure]
        else:
            unsure = [tensor for tensor, total in self._sums if not torch.equal(tensor.detach().sum(), total)]
            self._versions |= {id(tensor): -1 for tensor in unsure}
        frozen: list[Tensor] = [tensor for tensor in unsure if isinstance(tensor, nn.Parameter)]
        self._frozen = frozen if sum(tensor.nbytes for tensor in frozen) <= _MOST_FROZEN_BYTES else []

    def _changes(self, tensor: Tensor) -> bool:
        version = _torch.version(tensor)
        if len(self._versions) > 4 * len(self._slots) + len(self._sums):
            self._versions = {key: seen for key, seen in self._versions.items() if seen < 0}
        return self._versions.setdefault(id(tensor), version) != version

    def _plan(self, kept: list[Tensor]) -> None:
        # One kernel copies a whole group on a GPU, if its members are alike.
        groups: dict[Any, list[Tensor]] = {}
        room = _MOST_BUFFER_BYTES
        for tensor in kept:
            dense = tensor.layout is torch.strided and not tensor.is_nested and 0 not in tensor.stride()
            if dense and tensor.nbytes <= room:
                room -= tensor.nbytes
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._kept = kept
        self._groups = [
            ([t.detach().clone() for t in group], [t.detach() if t.requires_grad else t for t in group])
            for group in groups.values()
        ]

    def roll_back(self) -> None:
        self._unlog()
        for (holder, name), value in zip(self._slots, self._values, strict=False):
            holder[name] = value
        for values, length in self._lengths:
            del values[length:]
        for copy, source in self._pairs():
            _put_back(source, copy)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Be at the mark for a while."""
        now = Journal(self._trainer, self._results)
        now.mark()
        self.roll_back()
        try:
            yield
        finally:
            now.roll_back()

    def spoiled(self) -> list[Tensor]:
        """The buffers that were finite at the mark and are no longer."""
        before = {id(source): copy for copy, source in self._pairs()}
        pairs = (
            (before.get(id(old)), holder.get(name))
            for (holder, name), old in zip(self._slots, self._values, strict=False)
        )
        return [
            new
            for old, new in pairs
            if old is not None and isinstance(new, Tensor) and old.isfinite().all() and not new.isfinite().all()
        ]

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (pair for copies, sources in self._groups for pair in zip(copies, sources, strict=True))


def running_variances(module: nn.Module) -> list[tuple[Any, str]]:
    """The slots of the normalisation layers' variances. Whatever spoils a running mean spoils them too."""
    return [(holder, name) for holder, name in _torch.buffer_slots(module) if name == "running_var"]


def values_of(slots: list[tuple[Any, str]]) -> list[Tensor]:
    return [value for holder, name in slots if type(value := holder.get(name)) is Tensor]


def attribute_state(module: nn.Module) -> Callable[[], None]:
    """A function that puts back the attributes of a module and its children, and the contents of their containers."""
    holders: list[Any] = [vars(child) for child in module.modules() if not isinstance(child, LazyModuleMixin)]
    holders += [value for holder in holders for value in holder.values() if isinstance(value, (list, dict, set, deque))]
    holders += [
        value for holder in holders if isinstance(holder, dict) for value in holder.values() if type(value) is list
    ]
    before = [(holder, dict(holder) if isinstance(holder, dict) else list(holder)) for holder in holders]

    def restore() -> None:
        for holder, contents in before:
            if holder or contents:
                holder.clear()
                (holder.extend if isinstance(holder, (list, deque)) else holder.update)(contents)

    return restore


def tensor_state(tensors: Iterable[Tensor]) -> Callable[[], None]:
    """A function that puts back the values of tensors, from a copy on the host. Frozen and small ones come first."""
    room, before = _MOST_ASIDE_BYTES, []
    for tensor in sorted(filter(_is_plain, tensors), key=lambda tensor: (tensor.requires_grad, tensor.nbytes)):
        if tensor.nbytes <= room and 0 not in tensor.stride():
            room -= tensor.nbytes
            before.append((tensor, tensor.detach().to("cpu", copy=True)))

    def restore() -> None:
        for tensor, values in before:
            _put_back(tensor, values)

    return restore


def _put_back(tensor: Tensor, values: Tensor) -> None:
    # Through `data`, so that a graph which saved the tensor stays usable.
    with torch.inference_mode(tensor.is_inference()):
        if tensor.shape == values.shape:
            tensor.data.copy_(values)
        else:
            tensor.data = values.to(tensor.device, copy=True)
