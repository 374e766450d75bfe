"""Times the guard's own work directly, for steps whose noise hides it.

The stopwatch runs from each place where the guard is entered until it hands back to the code that it wraps. It cannot
see the dispatcher's way into and out of a Python kernel, so that is measured apart and added for each call.
"""

import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from lightning_guard import _torch, patching, watch
from lightning_guard.samples import tracking

Function = Callable[..., Any]


class Stopwatch:
    def __init__(self) -> None:
        self.total, self._since, self._running = 0.0, 0.0, False

    def reset(self) -> None:
        self.total = 0.0

    def _switch(self, running: bool) -> bool:
        now, before = time.perf_counter(), self._running
        self.total += (now - self._since) * before
        self._since, self._running = now, running
        return before

    def during(self, function: Function, running: bool = True, extra: float = 0.0) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.total += extra
            before = self._switch(running)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(before)

        return call


STOPWATCH = Stopwatch()


def _crossing() -> float:
    """What an empty Python kernel adds to an operation."""
    values, index = torch.ones(2), torch.tensor([0])

    def seconds() -> float:
        return min(timeit.repeat(lambda: values.gather(0, index), number=2000, repeat=5)) / 2000

    plain = seconds()
    with _torch.kernel_installed(torch.ops.aten.gather.default, "AutogradCPU", lambda call: lambda *args: call(*args)):
        return seconds() - plain


@contextmanager
def measured() -> Iterator[None]:
    during, crossing = STOPWATCH.during, _crossing()
    wrapper, install, on_next = patching._Wrapper, _torch.kernel_installed, tracking._on_next

    def timed_kernel(op: Any, key: str, make: Function) -> Any:
        return install(op, key, lambda original: during(make(during(original, False)), extra=crossing))

    watch._kernel.cache_clear()
    with (
        mock.patch.object(patching, "_Wrapper", lambda ours, theirs: wrapper(during(ours), during(theirs, False))),
        mock.patch.object(_torch, "kernel_installed", timed_kernel),
        mock.patch.object(tracking, "_on_draw", during(tracking._on_draw)),
        mock.patch.object(tracking, "_on_next", during(lambda iterator, load: on_next(iterator, during(load, False)))),
    ):
        yield
    watch._kernel.cache_clear()
