"""Small phrases that many messages share."""

import difflib
import signal
from collections.abc import Iterable, Sequence
from typing import Any


def described(array: Any) -> str:
    """A tensor or array as `float32[2, 3]`."""
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def number(value: float) -> str:
    """A value in few digits, unless rounding would pass it off as a whole number, which bounds often are."""
    if isinstance(value, int):
        return str(value)
    short = f"{value:.4g}"
    return f"{value:.9g}" if float(short).is_integer() and float(short) != value and abs(value) < 1e9 else short


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('ch') else 's'}"


def listed(items: Sequence[Any], most: int = 8) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def size(count: float) -> str:
    """A number of bytes."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def summary(error: BaseException) -> str:
    """An exception's type and the start of its text."""
    text = "\n".join(str(error).strip().splitlines()[:2])[:400].rstrip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def death(code: int) -> str:
    """How a process ended, from its exit code."""
    return signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"exit code {code}"


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """Says that a name is not among the valid ones, and which is nearest."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" There are: {listed(names, 12)}." if names and (len(names) <= 12 or not nearest) else ""
    return f"Unknown {what} {name!r}.{hint}{choices}"
