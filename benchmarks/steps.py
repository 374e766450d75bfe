"""Step times through a real Trainer, in short runs that alternate."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from benchmarks import own_work
from benchmarks.tools import MAIN, TOOLS
from benchmarks.workloads import WORKLOADS, Workload

_WARM_UP = 2  # Steps.
_RUN_SECONDS = 0.15
_LEAST_STEPS = {"cpu": 3, "cuda": 12}  # The host needs some to get ahead of a GPU.
LONG_RUN_SECONDS = 12  # Long enough for snapshots.


class Clock(pl.Callback):
    def __init__(self) -> None:
        self.start = self.end = 0.0

    def _now(self, module: Any) -> float:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, number: int, *_: Any) -> None:
        if number == _WARM_UP:
            self.start = self._now(module)
            own_work.STOPWATCH.reset()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.end, self.own = self._now(module), own_work.STOPWATCH.total

    on_validation_batch_start, on_validation_epoch_end = on_train_batch_start, on_train_epoch_end


def run(workload: Workload, steps: int, device: str, callbacks: Sequence[Any] = (), **options: Any) -> None:
    off = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"devices": 1, "logger": pl.loggers.logger.DummyLogger(), **off, **workload.options, **options}
    trainer = pl.Trainer(accelerator=device, callbacks=list(callbacks), max_epochs=1, **options)
    if workload.validates:
        trainer.validate(workload.module, workload.loader(steps), verbose=False)
    else:
        trainer.fit(workload.module, workload.loader(steps))


def timed(workload: Workload, tool: str, steps: int, device: str) -> tuple[float, float]:
    """The seconds of a step, and those on the guard's stopwatch."""
    options, clock = TOOLS[tool](), Clock()
    run(workload, steps + _WARM_UP, device, [clock, *options.pop("callbacks", [])], **options)
    return (clock.end - clock.start) / steps, clock.own / steps


def steps_for(seconds: float, workload: Workload, device: str) -> int:
    count = [max(math.ceil(seconds / timed(workload, "nothing", 4, device)[0]), _LEAST_STEPS[device])]
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(count)
    return count[0]


def own_time(workload: Workload, seconds: float, device: str) -> tuple[float, float]:
    steps = steps_for(seconds, workload, device)
    with own_work.measured():
        return timed(workload, "Guard", steps, device)


def interval(ratios: Sequence[float]) -> str:
    """The median, and its 95% interval by bootstrap."""
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    return "{:.3f} [{:.3f}, {:.3f}]".format(statistics.median(ratios), *np.quantile(medians, [0.025, 0.975]))


def compare(name: str, tools: Sequence[str], rounds: int, device: str) -> None:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    steps = steps_for(_RUN_SECONDS, workload, device)
    order = [tool for tool in tools for _ in range(rounds if tool in MAIN else math.ceil(rounds / 5))]
    random.Random(0).shuffle(order)
    ratios: dict[str, list[float]] = {tool: [] for tool in tools}
    plain = [timed(workload, "nothing", steps, device)[0]]
    for tool in order:  # Each run is set against the plain runs before and after it.
        seconds = timed(workload, tool, steps, device)[0]
        plain.append(timed(workload, "nothing", steps, device)[0])
        ratios[tool].append(seconds / statistics.mean(plain[-2:]))
    rows = {tool: interval(values) for tool, values in ratios.items()}
    if device == "cpu":  # On a GPU the stopwatch would count waits that cost nothing.
        step, own = own_time(workload, LONG_RUN_SECONDS, device)
        rows["Guard, own work"] = f"{step / (step - own):.4f} ({own * 1e6:.0f} us a step)"
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(f"\n{name}: {statistics.median(plain) * 1e3:.1f} ms a step")
        print(*(f"  {tool:24}{figure}" for tool, figure in rows.items()), sep="\n", flush=True)
