"""Sends the counts of findings and the range of each loss's arguments to the Trainer's loggers."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MinMetric

from lightning_guard import _lightning
from lightning_guard.finding import ERROR, WARNING
from lightning_guard.rules import Call
from lightning_guard.rules.targets import loss_name

_LOSS = re.compile("loss|entropy|kl_div")
_ARGUMENTS = {"self": "input", "log_probs": "input", "target": "target", "targets": "target"}


class Curves:
    """Looks only at the steps that Lightning logs. A range runs from the start of the epoch, on this rank."""

    def __init__(self, trainer: Any, counts: Counter[str]) -> None:
        self._trainer, self._counts, self._logged = trainer, counts, Counter[str]()
        self._ranges: defaultdict[str, tuple[MinMetric, MaxMetric]] = defaultdict(
            lambda: (MinMetric(sync_on_compute=False), MaxMetric(sync_on_compute=False))
        )
        self._latest: dict[str, float] = {}
        self._epoch = trainer.current_epoch
        self.seen: list[tuple[str, Tensor]] | None = None

    def watch(self) -> Callable[[Call], None]:
        """What is to see the losses of a step that is logged."""
        self.seen = []
        return self._note

    def _note(self, call: Call) -> None:
        for argument, name in _ARGUMENTS.items() if _LOSS.search(call.op) else ():
            values = call.get(argument)
            if (
                self.seen is not None
                and type(values) is Tensor
                and values.layout is torch.strided
                and not values.is_complex()
                and values.numel()
            ):
                self.seen.append(
                    (f"guard/{loss_name(call)}/{name}", torch.stack(torch.aminmax(values.detach())).float())
                )

    def log(self) -> None:
        if self.seen is None or _lightning.accumulating(self._trainer):
            return
        if self._epoch != self._trainer.current_epoch:
            self._epoch = self._trainer.current_epoch
            self._latest.clear()
            for pair in self._ranges.values():
                pair[0].reset()
                pair[1].reset()
        for name, ends in self.seen:
            for metric, suffix, end in zip(self._ranges[name], ("min", "max"), ends.tolist(), strict=True):
                key, sign = f"{name}_{suffix}", 1 if suffix == "max" else -1
                # An update takes a tenth of a small step, so it is left out where it would change nothing.
                if math.isfinite(end) and sign * end > sign * self._latest.get(key, -sign * math.inf):
                    metric.update(end)
                    self._latest[key] = metric.compute().item()
        self.seen = None
        self._send(self._latest.copy())

    def close(self) -> None:
        if self._counts != self._logged:
            self._send({})

    def _send(self, values: dict[str, float]) -> None:
        self._logged = self._counts.copy()
        names = {"guard/errors": ERROR, "guard/warnings": WARNING, "guard/skipped_steps": "skip"}
        values |= {name: self._counts[kind] for name, kind in names.items()}
        for logger in self._trainer.loggers:
            logger.log_metrics(values, step=_lightning.log_step(self._trainer))
