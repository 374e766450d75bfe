"""The fields of a batch, whatever holds them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_guard.wording import described, listed

ARRAYS = (Tensor, np.ndarray)
_DEEPEST = 8  # Objects may refer to each other in a circle.


def children(value: Any) -> dict[str, Any]:
    """What a value holds, by key, position or attribute."""
    if isinstance(value, (*ARRAYS, str, int, float)) or (callable(value) and not hasattr(value, "keys")):
        return {}
    if isinstance(value, Mapping) or hasattr(value, "keys"):
        return {str(key): value[key] for key in value.keys()}  # noqa: SIM118
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {name: getattr(value, name) for name in names if not name.startswith("_") and hasattr(value, name)}


def fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf, with its dotted path. The path of a batch that is a leaf itself is empty."""
    held = children(value) if len(path) < _DEEPEST else {}
    if not held:
        yield ".".join(path), value
    for key, child in held.items():
        yield from fields(child, (*path, key))


def tensors(value: Any) -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in fields(value) if isinstance(leaf, Tensor))


def mapped(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of a batch that holds `change(tensor)` for each tensor."""
    return copy.deepcopy(batch, {id(tensor): change(tensor) for _, tensor in tensors(batch)})


def twin(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def cloned(batch: Any) -> Any:
    return mapped(batch, twin)


def field_name(path: str) -> str:
    return f"batch field {path!r}" if path else "the batch"


def shapes(value: Any) -> str:
    """The arrays of a batch or sample, as `image: float32[2, 3], label: int64[2]`."""
    arrays = [(path, leaf) for path, leaf in fields(value) if isinstance(leaf, ARRAYS)]
    return listed([f"{path}: {described(leaf)}".removeprefix(": ") for path, leaf in arrays], 5)


def nbytes(value: Any) -> int:
    """The size of a batch's tensors. It is asked on every step, so the usual containers come first."""
    kind = type(value)
    if kind is not list and kind is not tuple and kind is not dict:
        return sum(tensor.numel() * tensor.itemsize for _, tensor in tensors(value))
    total = 0
    for part in value.values() if kind is dict else value:
        if type(part) is Tensor:
            total += part.numel() * part.itemsize
        elif type(part) not in (str, int, float):
            total += nbytes(part)
        elif kind is list:  # It may hold thousands of them.
            break
    return total
