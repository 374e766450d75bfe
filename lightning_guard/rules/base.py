"""What a rule is made of."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_guard.finding import ERROR, Fault
from lightning_guard.wording import number


class Call(dict[str, Any]):
    """The arguments of one operation, by the names in its schema."""

    op: str


Words = Callable[[Tensor], tuple[str, str]]


class Check:
    """A condition on one argument. Nothing here reads from the device until `passes` or `fault` is called.

    Args:
        values: The argument.
        bad: Gives the mask of what breaks the condition.
        words: Gives the problem and the advice, from that mask.
        slot: The argument's name, and its position if it is in a list. With it, a stand-in takes its place.
        mend: Gives the stand-in, from the mask. It equals the values where none is bad.
        if_used: The operation's result is elementwise, and only elements that get a gradient count.
    """

    topic = ""

    def __init__(
        self,
        values: Tensor,
        bad: Callable[[], Tensor],
        words: Words,
        slot: tuple[str] | tuple[str, int] | None = None,
        mend: Callable[[Tensor], Tensor] | None = None,
        if_used: bool = False,
    ) -> None:
        self.values, self.bad, self.words = values, bad, words
        self.slot, self.mend, self.if_used = slot, mend, if_used

    def passes(self) -> bool:
        return not self.bad().any()

    def fault(self, rule: Rule, bad: Tensor) -> Fault:
        problem, advice = self.words(bad)
        # What requires a gradient was made by the model, not read from a sample.
        in_code = rule.once or (self.values.requires_grad and not rule.explains)
        return Fault(
            rule.name,
            problem,
            advice,
            rule.severity,
            values=self.values.detach(),
            bad=bad,
            in_code=in_code,
            topic=self.topic,
        )


class Within(Check):
    """Values lie in [low, high] or are among `allow`. NaN fails if `nan_fails`."""

    def __init__(
        self,
        values: Tensor,
        low: float,
        high: float,
        words: Words,
        slot: tuple[str] | tuple[str, int] | None = None,
        allow: Iterable[float] = (),
        nan_fails: bool = True,
    ) -> None:
        self.values, self.words, self.slot, self.if_used = values, words, slot, False
        self.low, self.high, self.allow, self.nan_fails = low, high, allow, nan_fails
        self._clamped: Tensor | None = None

    def passes(self) -> bool:
        if not self.values.numel():
            return True
        least, most = extremes(self.values)
        return (self.low <= least and most <= self.high) or super().passes()

    def bad(self) -> Tensor:  # type: ignore[override]
        values = self.values
        whole = type(self.low) is type(self.high) is int and self.low <= self.high
        if whole and values.dtype is torch.int64 and not self.allow:
            # Indices are the usual case. This takes the fewest kernels, and an expanded one stays as small as it is.
            if expanded := 0 in (strides := values.stride()):
                values = values[tuple(slice(None if stride else 1) for stride in strides)]
            clamped = values.clamp(self.low, self.high)
            self._clamped = clamped.expand_as(self.values) if expanded else clamped
            return (clamped != values).expand_as(self.values) if expanded else clamped != values
        values = values.detach()
        if values.element_size() < 4 and not values.is_floating_point():
            values = values.int()  # A bound outside a narrow type would wrap around.
        if self.nan_fails and values.is_floating_point():
            bad = ~((values >= self.low) & (values <= self.high))
        else:
            bad = (values < self.low) | (values > self.high)
        for allowed in self.allow:
            bad &= ~values.isnan() if math.isnan(allowed) else values != allowed
        return bad

    def mend(self, bad: Tensor) -> Tensor:  # type: ignore[override]
        return torch.where(bad, 0, self.values) if self._clamped is None else self._clamped


Checker = Callable[[Call], Iterable[Check | Fault]]


@dataclass(frozen=True)
class Rule:
    """One entry of the table.

    Attributes:
        part: The callback that it belongs to.
        check: Yields a `Check` for what depends on values, or a `Fault` for what is plain without them.
        asserts: Operations that raise by themselves on a CPU and assert on a GPU.
        silent: Operations that take the bad input without a word.
        once: The fault is in the code, so one look at each call is enough.
        soft_targets: It has nothing to check where the targets are integers.
        explains: It only explains a NaN or an infinity that went on to do harm.
    """

    name: str
    part: str
    summary: str
    severity: str = ERROR
    check: Checker | None = None
    asserts: tuple[str, ...] = ()
    silent: tuple[str, ...] = ()
    once: bool = False
    soft_targets: bool = False
    explains: bool = False


RULES: dict[str, Rule] = {}


def rule(
    name: str, part: str, severity: str = ERROR, asserts: str = "", silent: str = "", **flags: bool
) -> Callable[[Checker], Checker]:
    """Enter a check in the table. Its docstring is the rule's summary."""

    def enter(check: Checker) -> Checker:
        summary = " ".join((check.__doc__ or "").split())
        RULES[name] = Rule(name, part, summary, severity, check, tuple(asserts.split()), tuple(silent.split()), **flags)
        return check

    return enter


def extremes(values: Tensor) -> tuple[float, float]:
    least, most = torch.aminmax(values.detach() if values.requires_grad else values)
    return least.item(), most.item()


def offenders(values: Tensor, bad: Tensor) -> str:
    """As `2 of 64 values are outside: -1, 255.`"""
    wrong = values.detach().expand_as(bad)[bad]
    numbers = wrong[~wrong.isnan()]
    distinct = numbers.unique()
    if len(distinct) > 3:
        shown = ["min {}, max {}".format(*map(number, extremes(numbers)))]
    else:
        shown = [number(value) for value in distinct.tolist()]
    shown += ["NaN"] * (len(numbers) < len(wrong))
    return f"{len(wrong)} of {bad.numel()} values {'is' if len(wrong) == 1 else 'are'} outside: {', '.join(shown)}."
