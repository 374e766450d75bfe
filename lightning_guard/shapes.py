"""Shapes in jaxtyping's notation, matched so that a message can say which axis is wrong and why."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# For each axis name: its size (several, for `*name`), and the field that it was first seen in.
Sizes = dict[str, tuple[Any, str]]

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_AXIS = re.compile(r"(?P<flags>[#*_]*)(?:\w+=)?(?P<body>[\w+\-*/()]*)")


@dataclass(frozen=True)
class Axis:
    text: str
    name: str | None = None
    formula: ast.expr | None = None  # A number, or arithmetic on other axes.
    variadic: bool = False
    broadcasts: bool = False

    @classmethod
    def parse(cls, text: str) -> Axis:
        match = _AXIS.fullmatch("*_" if text == "..." else text)
        if match is None:
            hint = (
                "Separate axes with spaces, as in 'b 3 h w'."
                if set(text) & set(",[]")
                else "Use a name, a number, '_', '*name' or '...'."
            )
            raise ValueError(f"cannot read the axis {text!r}. {hint}")
        flags, body = match["flags"], match["body"]
        variadic, broadcasts = "*" in flags, "#" in flags
        if "_" in flags or not body:
            return cls(text, variadic=variadic)
        if body.isidentifier():
            return cls(text, body, None, variadic, broadcasts)
        try:
            formula = ast.parse(body, mode="eval").body
        except SyntaxError:
            formula = None
        if formula is None or variadic or not _is_arithmetic(formula):
            raise ValueError(f"cannot read the axis {text!r}. A formula takes names, whole numbers, +, -, * and //.")
        return cls(text, None, formula, False, broadcasts)

    @property
    def needs(self) -> set[str]:
        return {node.id for node in ast.walk(self.formula) if isinstance(node, ast.Name)} if self.formula else set()


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return type(node.op) in _OPERATORS and _is_arithmetic(node.left) and _is_arithmetic(node.right)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and isinstance(node.value, int))


def _value(node: Any, sizes: Sizes) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, sizes), _value(node.right, sizes))
    return int(sizes[node.id][0] if isinstance(node, ast.Name) else node.value)


class Shape:
    """A pattern such as "b 3 h w", "*batch c" or "... n+1"."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.axes = [Axis.parse(part) for part in text.split()]
        variadic = [position for position, axis in enumerate(self.axes) if axis.variadic]
        if len(variadic) > 1:
            raise ValueError("a shape can have only one '...' or '*name'.")
        self._variadic = variadic[0] if variadic else None

    def mismatch(self, shape: tuple[int, ...], field: str, sizes: Sizes) -> str | None:
        """How a shape differs from the pattern, if it does. Names that are new are entered in `sizes`."""
        given: list[Any] = list(shape)
        extra = len(shape) - len(self.axes)
        if self._variadic is not None and extra >= -1:
            span = slice(self._variadic, self._variadic + extra + 1)
            given[span] = [given[span]]
        elif extra:
            least = "" if self._variadic is None else "at least "
            axes = "1 axis" if len(shape) == 1 else f"{len(shape)} axes"
            return f"it has {axes}, not {least}{len(self.axes) - bool(least)}"
        for position, (axis, size) in enumerate(zip(self.axes, given, strict=True)):
            if axis.broadcasts and size == 1:
                continue
            if axis.name is not None:
                wanted, source = sizes.setdefault(axis.name, (size, field))
                if size != wanted:
                    return f"axis {axis.name!r} is {size} here and {wanted} in {source}"
            elif (
                axis.formula is not None
                and axis.needs <= sizes.keys()
                and size != (wanted := _value(axis.formula, sizes))
            ):
                dim = position + (extra if self._variadic is not None and position > self._variadic else 0)
                return f"axis {dim} is {size}, not {wanted}"
        return None
