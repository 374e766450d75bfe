"""Runs a model's step over scanned batches, under every rule and without an update."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning_guard import _lightning
from lightning_guard.finding import Fault
from lightning_guard.inspector.rerun import Rerun
from lightning_guard.policy import Policy
from lightning_guard.record import Record
from lightning_guard.samples.probe import Failure, collated
from lightning_guard.samples.tracking import Loader
from lightning_guard.state import Dice, attribute_state

Sound = Sequence[tuple[int, Any]]  # Samples, each after its position in the batch.


def _bare(fault: Fault) -> Fault:
    return dataclasses.replace(fault, values=None, bad=None)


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
            stack.enter_context(Dice(module.device).forked())
            never_run = not _lightning.has_trainer(module)
            trainer = _lightning.bare_trainer(module, module.device, "32-true")
            trainer.datamodule = datamodule
            stack.enter_context(_lightning.borrowed(module))
            _lightning.stage_alone(trainer, module, stage, 0, 0, [])
            trainer.loggers = [_lightning.namespace(module).loggers.logger.DummyLogger()]
            stack.callback(attribute_state(module))
            # These may need more of a real run. If the step needs them, it will say so.
            if never_run:
                with suppress(Exception):
                    module.setup("fit" if stage == "train" else stage)
                    module.configure_model()
            with suppress(Exception):
                trainer.strategy.setup_optimizers(trainer)
            if stage != "train":
                module.eval()
            yield cls(stack.enter_context(Rerun(trainer, policy)), loader, stage)

    def _found(self, samples: Sequence[Any]) -> tuple[Fault | None, list[Fault]]:
        """The fault that stops a batch of these samples, and its warnings."""
        batch = collated(self._loader, samples)
        if isinstance(batch, Failure):
            return None, []
        record = Record(batch, self._stage, arguments=self._arguments)
        fault = self._rerun.attempt(record, None, trace=False)
        warnings = list(map(_bare, self._rerun.lens.warnings))
        # Following NaN to its origin is slow, and only needed where there is one.
        if fault is not None and (fault.rule.startswith("nonfinite") or "nan" in fault.problem.lower()):
            fault = self._rerun.attempt(record, None) or fault
        return fault and _bare(fault), warnings

    def _filled(self, sound: Sound) -> list[Any]:
        """The samples, repeated to the usual size, so that a batch is not blamed for being short."""
        return [sound[place % len(sound)][1] for place in range(max(self._loader.batch_size or 1, len(sound)))]

    def faults(self, sound: Sound) -> Iterator[tuple[int | None, Fault]]:
        """Each with the position of its sample, or None if it is the code's."""
        while sound:
            fault, warnings = self._found(self._filled(sound))
            guilty: list[int] = []
            for each in {found.key: found for found in (*warnings, fault) if found}.values():
                guilty = [] if each.in_code else list(self._guilty(sound, each))
                yield from ((position, each) for position in guilty or [None])  # type: ignore[list-item]
            if fault is None:
                self._passed = self._filled(sound)
            # The first fault may hide others.
            sound = [entry for entry in sound if entry[0] not in guilty] if fault and guilty else []

    def _guilty(self, suspects: Sound, fault: Fault) -> Iterator[int]:
        """Only the same fault counts, since repeating a few samples can make others."""
        if len(suspects) == 1:
            yield suspects[0][0]
            return
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            again, warnings = self._found(self._filled(half))
            if any(each and each.key == fault.key for each in (again, *warnings)):
                yield from self._guilty(half, fault)

    def short_batch(self, size: int) -> Fault | None:
        """The fault of a batch of this size, made of samples that pass in a larger one."""
        return self._found(self._passed[:size])[0] if len(self._passed) > size else None
