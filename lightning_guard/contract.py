"""A contract: what the fields of a batch must be."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_guard.batches import children, field_name
from lightning_guard.files import is_yaml, read_mapping
from lightning_guard.finding import Fault
from lightning_guard.rules.base import Check, Within, offenders
from lightning_guard.shapes import Shape, Sizes
from lightning_guard.wording import described, number, unknown

_OPTIONS = ("shape", "dtype", "range", "allow", "finite", "min_size", "optional", "stage", "dataloader")
_STAGES = {
    "fit": ("train", "sanity_check", "validate"),
    "train": ("train",),
    "test": ("test",),
    "predict": ("predict",),
}
_STAGES |= dict.fromkeys(("val", "validate", "validation"), ("sanity_check", "validate"))
_DTYPES = {name: frozenset([value]) for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_ALL_DTYPES = frozenset().union(*_DTYPES.values())
_DTYPES |= {
    "float": frozenset(dtype for dtype in _ALL_DTYPES if dtype.is_floating_point),
    "complex": frozenset(dtype for dtype in _ALL_DTYPES if dtype.is_complex),
    "int": frozenset(dtype for dtype in _ALL_DTYPES if "int" in str(dtype)),
}
_MISSING = sentinel("_MISSING")


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, set)) else [] if value is None else [value]


def _number(value: Any, option: str) -> float:
    """A number, also where YAML left it as text: quoted, or written as 1e-3."""
    try:
        parsed = float(value.replace(".inf", "inf").replace(".nan", "nan") if isinstance(value, str) else value)
    except TypeError, ValueError:
        raise ValueError(f"{option} needs numbers, not {value!r}.") from None
    return int(parsed) if parsed.is_integer() else parsed


def _flag(value: Any, option: str) -> bool:
    if str(value).lower() not in ("true", "false", "none"):
        raise ValueError(f"{option} is true or false, not {value!r}.")
    return str(value).lower() == "true"


def _looked_up(value: Any, what: str, table: Mapping[str, Any]) -> frozenset[Any]:
    names = [str(name).removeprefix("torch.").strip().lower() for name in _each(value)]
    for name in names:
        if name not in table:
            raise ValueError(unknown(what, name, table))
    return frozenset(entry for name in names for entry in table[name])


@dataclass(frozen=True)
class Term:
    """What must hold for one path, in some stages and dataloaders."""

    path: tuple[str, ...]
    shape: Shape | None
    dtypes: frozenset[torch.dtype]
    dtype_text: str
    bounds: tuple[float, float] | None
    finite: bool
    allow: tuple[float, ...]
    min_size: dict[str, float]
    optional: bool
    stages: frozenset[str]
    dataloaders: frozenset[float]

    @classmethod
    def parse(cls, path: str, options: Any) -> Term:
        if not isinstance(options, Mapping):
            raise ValueError(f"expected options such as {{shape: 'b 3', range: [0, 1]}}, not {options!r}.")
        for option, value in options.items():
            if option not in _OPTIONS:
                nested = f" A nested field is written '{path}.{option}'." if isinstance(value, Mapping) else ""
                raise ValueError(unknown("option", option, _OPTIONS) + nested)
        get = options.get
        shape = (
            None if get("shape") is None else Shape(" ".join("_" if a is None else str(a) for a in _each(get("shape"))))
        )
        bounds = None
        if get("range") is not None:
            if len(ends := _each(get("range"))) != 2:
                raise ValueError(f"range is [low, high], not {get('range')!r}.")
            bounds = (
                -math.inf if ends[0] is None else _number(ends[0], "range"),
                math.inf if ends[1] is None else _number(ends[1], "range"),
            )
            if not bounds[0] <= bounds[1]:
                raise ValueError(f"range is [low, high], and {get('range')!r} holds no value.")
        finite = _flag(get("finite"), "finite")
        if get("allow") is not None and bounds is None and not finite:
            raise ValueError("allow lists exceptions to range or finite, and there is neither.")
        if not isinstance(min_size := get("min_size") or {}, Mapping):
            raise ValueError(f"min_size maps axis names to sizes, as in {{frames: 25}}, not {min_size!r}.")
        names = [axis.name for axis in shape.axes if axis.name and not axis.variadic] if shape else []
        for name in min_size:
            if name not in names:
                raise ValueError(f"min_size: {unknown('axis', name, names)} It must be named in this field's shape.")
        return cls(
            path=tuple(filter(None, path.strip().split("."))),
            shape=shape,
            dtypes=_looked_up(get("dtype"), "dtype", _DTYPES),
            dtype_text=" or ".join(str(name).removeprefix("torch.") for name in _each(get("dtype"))),
            bounds=bounds,
            finite=finite,
            allow=tuple(_number(value, "allow") for value in _each(get("allow"))),
            min_size={name: _number(least, "min_size") for name, least in min_size.items()},
            optional=_flag(get("optional"), "optional"),
            stages=_looked_up(get("stage"), "stage", _STAGES),
            dataloaders=frozenset(_number(index, "dataloader") for index in _each(get("dataloader"))),
        )

    def checks(self, name: str, value: Any, sizes: Sizes) -> Iterator[Check | Fault]:
        if isinstance(value, Fault) or value is None:
            if not self.optional:
                yield value or _broken(f"{name} is None.")
        elif self.shape or self.dtypes or self.bounds or self.finite:
            try:
                values = value if isinstance(value, Tensor) else torch.as_tensor(value)
            except TypeError, ValueError, RuntimeError:
                yield _broken(f"{name} is a {type(value).__name__}, not a tensor.", in_code=True)
            else:
                yield from self._tensor_checks(name, values, sizes)

    def _tensor_checks(self, name: str, values: Tensor, sizes: Sizes) -> Iterator[Check | Fault]:
        if self.dtypes and values.dtype not in self.dtypes:
            yield _broken(f"{name} is {described(values)}, and must be {self.dtype_text}.")
        if self.shape is not None:
            if why := self.shape.mismatch(values.shape, name, sizes):
                yield _broken(f'{name} is {described(values)}, and must have shape "{self.shape.text}": {why}.')
                return
            for axis, least in self.min_size.items():
                if axis in sizes and sizes[axis][0] < least:
                    yield _broken(
                        f"{name} is {described(values)}: axis {axis!r} is {sizes[axis][0]}, "
                        f"and must be at least {least}."
                    )
        if self.bounds is None and not (self.finite and values.is_floating_point()):
            return
        low, high = self.bounds or (-math.inf, math.inf)

        def words(bad: Tensor) -> tuple[str, str]:
            valid = "in [{}, {}]".format(*map(number, self.bounds)) if self.bounds else "finite"
            besides = "".join(f" or {number(value)}" for value in self.allow)
            fault = _broken(f"{name} must be {valid}{besides}. {offenders(values, bad)}\nIt is {described(values)}.")
            return fault.problem, fault.advice

        if self.finite and values.is_floating_point():
            largest = torch.finfo(values.dtype).max
            low, high = max(low, -largest), min(high, largest)
        yield Within(values, low, high, words, allow=self.allow)


def _broken(problem: str, in_code: bool = False) -> Fault:
    return Fault(
        "contract",
        problem[0].upper() + problem[1:],
        "Mend the data, or the contract if it is too strict.",
        in_code=in_code,
    )


class Contract:
    """The `batch` option, parsed. docs/contracts.md has the notation."""

    def __init__(self, declared: Mapping[Any, Any] | str | os.PathLike[str]) -> None:
        if isinstance(declared, (str, os.PathLike)) and is_yaml(declared):
            declared = read_mapping(declared)
        if not isinstance(declared, Mapping):
            raise ValueError(
                f"batch maps each field to its options, as in {{label: {{range: [0, 9]}}}}, not {declared!r}."
            )
        self.terms: list[Term] = []
        for path, options in declared.items():
            if path in _OPTIONS and not isinstance(next(iter(_each(options)), None), Mapping):
                raise ValueError(
                    f"batch: {path!r} is an option and needs a field. For a batch that is one tensor, the field is '.'."
                )
            try:
                self.terms += [Term.parse(str(path), each) for each in _each(options) or [{}]]
            except ValueError as error:
                raise ValueError(f"batch field {str(path)!r}: {error}") from None
        axes = [axis for term in self.terms if term.shape for axis in term.shape.axes]
        named: set[str] = set()
        for axis in axes:
            for name in sorted(axis.needs - named):
                raise ValueError(
                    f"batch: in {axis.text!r}: {unknown('axis', name, sorted(named))} It must be named earlier."
                )
            named |= {axis.name} if axis.name and not axis.variadic else set()

    def checks(self, batch: Any, stage: str, dataloader: int = 0) -> Iterator[Check | Fault]:
        sizes: Sizes = {}
        # Within the items of a list, a name that the rest of the batch does not use is each item's own.
        items: dict[tuple[str, ...], Sizes] = {}
        for term in self.terms:
            if (term.stages and stage not in term.stages) or (term.dataloaders and dataloader not in term.dataloaders):
                continue
            for path, item, value in _resolved(batch, term.path):
                for check in term.checks(
                    field_name(".".join(path)), value, items.setdefault(item, dict(sizes)) if item else sizes
                ):
                    check.topic = ".".join(term.path)
                    yield check


def _resolved(
    value: Any, rest: Sequence[str], path: tuple[str, ...] = (), item: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], Any]]:
    """What a path leads to: its full form, the part up to its last `*`, and the value or a fault."""
    if not rest:
        yield path, item, value
        return
    key, held = rest[0], children(value)
    if key == "*":
        for name, child in held.items():
            yield from _resolved(child, rest[1:], (*path, name), (*path, name))
        return
    child = held.get(key, _MISSING)
    if child is _MISSING and isinstance(value, (list, tuple)) and key.lstrip("-").isdecimal():
        child = value[int(key)] if -len(value) <= int(key) < len(value) else _MISSING
    if child is _MISSING and ".".join(rest) in held:  # A key with dots in it.
        child, rest, key = held[".".join(rest)], rest[:1], ".".join(rest)
    if child is _MISSING and not isinstance(value, (Tensor, Mapping, list, tuple)):
        child = getattr(value, key, _MISSING)  # A property.
    if child is _MISSING:
        holder = f"{field_name('.'.join(path))}, a {type(value).__name__},"
        yield (
            path,
            item,
            _broken(f"{holder} lacks a field of the contract. {unknown('field', key, held)}", in_code=True),
        )
    else:
        yield from _resolved(child, rest[1:], (*path, key), item)
