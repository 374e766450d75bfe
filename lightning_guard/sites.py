"""Places in the user's code, picked out of a stack that is mostly other people's."""

import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

_FRAMEWORKS = {"torch", "torchmetrics", "numpy", "lightning", "pytorch_lightning"}
_FRAMEWORKS |= {"lightning_fabric", "lightning_utilities", "lightning_guard"}
# What called into a step. The frames beyond, such as the line of `trainer.fit`, say nothing about a fault.
_DRIVERS = (
    "pytorch_lightning.loops.",
    "lightning.pytorch.loops.",
    "lightning_guard.inspector.explain",
    "lightning_guard.inspector.rerun",
    "lightning_guard.samples.probe",
)
_MOST_KNOWN = 2000
_known: dict[tuple[int, ...], tuple[Site, list[CodeType]]] = {}
_PACKAGE = os.path.dirname(__file__)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def installed(self) -> bool:
        return "site-packages" in self.file or "dist-packages" in self.file

    def __str__(self) -> str:
        file = self.file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.path.join(os.getcwd(), ""))
        return f"{file}:{self.line}"


@dataclass(frozen=True)
class Site:
    """The frames that led to an operation, innermost first, and the name of the module that ran it."""

    frames: tuple[Frame, ...]
    module: str | None = None

    @classmethod
    def of(cls, stack: Iterable[tuple[FrameType, int]], module: str | None = None) -> Site:
        """The site of a stack that is given innermost first."""
        named = (
            (f.f_globals.get("__name__") or "", Frame(f.f_code.co_filename, line, f.f_code.co_name))
            for f, line in stack
        )
        return cls._of_named(named, module)

    @classmethod
    def _of_named(cls, stack: Iterable[tuple[str, Frame]], module: str | None = None) -> Site:
        frames = []
        for name, frame in stack:
            if name.startswith(_DRIVERS):
                break
            if name.partition(".")[0] in _FRAMEWORKS and name != "lightning_guard.demo":
                continue
            generated = frame.file.startswith(("<eval_with_key>", "<frozen"))
            if not generated and (frame.installed or not frame.file.startswith(_STANDARD_LIBRARY)):
                frames.append(frame)
        return cls(tuple(frames), module)

    @classmethod
    def here(cls) -> Site:
        """On a GPU this is asked for every watched operation, so each stack is worked out only once."""
        frame: FrameType | None = sys._getframe(1)
        places: list[Any] = []
        while frame is not None:
            places += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if (known := _known.get(key := tuple(places))) is None:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            stack = list(live_stack())
            known = _known[key] = cls.of(stack), [frame.f_code for frame, _ in stack]  # These keep their ids taken.
        return known[0]

    @classmethod
    def of_crash(cls, report: str) -> Site:
        """From what `faulthandler` wrote of the thread that crashed."""
        frames = []
        for file, line, function in re.findall(
            r'File "(.*)", line (\d+) in (.*)', report.partition("Current thread")[2].partition("\n\n")[0]
        ):
            name = ".".join(Path(file.rpartition(f"-packages{os.sep}")[2]).with_suffix("").parts)
            name = name[name.rfind("lightning_guard.") :] if file.startswith(_PACKAGE) else name
            frames.append((name, Frame(file, int(line), function)))
        return cls._of_named(frames)

    @classmethod
    def of_function(cls, function: Any, mentioning: str = "") -> Site | None:
        """The first line of a function's body that holds `mentioning`, or else its first line."""
        function = inspect.unwrap(getattr(function, "func", function))
        code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
        if code is None or function.__module__.partition(".")[0] in _FRAMEWORKS:
            return None
        body = sorted({code.co_firstlineno, *(line for _, _, line in code.co_lines() if line)})
        matches = (line for line in body if mentioning in linecache.getline(code.co_filename, line))
        return cls((Frame(code.co_filename, next(matches, code.co_firstlineno), code.co_name),))

    @property
    def own(self) -> Frame | None:
        """The innermost frame that the user wrote."""
        return min(self.frames, key=lambda frame: frame.installed, default=None)

    @property
    def location(self) -> str | None:
        return str(self.own) if self.own else None

    def is_at(self, file: str, line: int | None) -> bool:
        parts = Path(file).parts
        return any(Path(f.file).parts[-len(parts) :] == parts and line in (None, f.line) for f in self.frames)

    def describe(self) -> str:
        own = self.own
        if own is None:
            return f"In module {self.module}" if self.module else ""
        text = f"{own} in {own.function}" + (f", module {self.module}" if self.module else "")
        if source := linecache.getline(own.file, own.line).strip():
            text += f"\n    {source[:160]}"
        depth = self.frames.index(own)
        if depth:
            text += f"\nwhich reached {self.frames[0]} in {self.frames[0].function}"
        outer = [str(frame) for frame in self.frames[depth + 1 :] if frame.installed <= own.installed]
        if callers := [caller for caller in dict.fromkeys(outer) if caller != str(own)]:
            text += f"\ncalled from {', '.join(callers if len(callers) < 4 else [*callers[:2], callers[-1]])}"
        return text


NOWHERE = Site(())


def is_users_file(module: str, file: str) -> bool:
    elsewhere = Frame(file, 0, "").installed or file.startswith((_STANDARD_LIBRARY, _PACKAGE))
    return not elsewhere and not module.startswith("__") and os.path.isfile(file)


def live_stack(frame: FrameType | None = None) -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(frame or sys._getframe(1))


def error_stack(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]
