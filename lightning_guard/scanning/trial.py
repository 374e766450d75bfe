"""Runs a model's step over scanned batches, under every rule and without an update."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_guard import _lightning
from lightning_guard.finding import Fault
from lightning_guard.inspector.rerun import Rerun
from lightning_guard.policy import Policy
from lightning_guard.record import Record
from lightning_guard.samples.probe import Failure, collated
from lightning_guard.samples.tracking import Loader


class ModelTrial:
    def __init__(self, rerun: Rerun, loader: Loader, stage: str) -> None:
        self._rerun, self._loader, self._stage = rerun, loader, stage
        parameters = inspect.signature(getattr(rerun.module, _lightning.STEP_HOOKS[stage])).parameters
        self._arguments = (0,) * ("batch_idx" in parameters or len(parameters) > 1) + (0,) * (
            "dataloader_idx" in parameters
        )
        self._passed: list[Any] = []  # A batch that ran.

    @classmethod
    @contextmanager
    def of(
        cls, module: Any, loader: Loader, stage: str, policy: Policy, datamodule: Any = None
    ) -> Iterator[ModelTrial]:
        with ExitStack() as stack:
            trainer = _lightning.bare_trainer(module, module.device, "32-true")
            trainer.datamodule = datamodule
            stack.enter_context(_lightning.borrowed(module))
            _lightning.stage_alone(trainer, module, stage, 0, 0, [])
            if stage == "train" and not module.automatic_optimization:
                trainer.strategy.setup_optimizers(trainer)
            if stage != "train":
                module.eval()
            yield cls(stack.enter_context(Rerun(trainer, policy)), loader, stage)

    def fault_of(self, samples: Sequence[Any]) -> Fault | None:
        batch = collated(self._loader, samples)
        if isinstance(batch, Failure):
            return None
        record = Record(batch, self._stage, arguments=self._arguments)
        fault = self._rerun.attempt(record, None, trace=False)
        # Following NaN to its origin is slow, and only needed where there is one.
        if fault is not None and (fault.rule.startswith("nonfinite") or "nan" in fault.problem.lower()):
            fault = self._rerun.attempt(record, None) or fault
        return fault and dataclasses.replace(fault, values=None, bad=None)

    def _filled(self, sound: Sequence[tuple[int, Any]]) -> list[Any]:
        """The samples, repeated to the usual size, so that a batch is not blamed for being short."""
        return [sound[place % len(sound)][1] for place in range(max(self._loader.batch_size or 1, len(sound)))]

    def faults(self, sound: Sequence[tuple[int, Any]]) -> Iterator[tuple[int | None, Fault]]:
        """Each with the position of its sample, or None if it is the code's."""
        samples = self._filled(sound)
        fault = self.fault_of(samples)
        yield from ((None, dataclasses.replace(each, values=None, bad=None)) for each in self._rerun.lens.warnings)
        if fault is None:
            self._passed = samples
        elif not (guilty := [] if fault.in_code else list(self._guilty(sound))):
            yield None, fault
        else:
            yield from guilty

    def _guilty(self, suspects: Sequence[tuple[int, Any]]) -> Iterator[tuple[int, Fault]]:
        fault = self.fault_of(self._filled(suspects))
        if fault is not None and len(suspects) == 1:
            yield suspects[0][0], fault
        elif fault is not None:
            yield from self._guilty(suspects[: len(suspects) // 2])
            yield from self._guilty(suspects[len(suspects) // 2 :])

    def short_batch(self, size: int) -> Fault | None:
        """The fault of a batch of this size, made of samples that pass in a larger one."""
        return self.fault_of(self._passed[:size]) if len(self._passed) > size else None
