"""Finding out more about a fault: its step is saved, run again, and replayed."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_guard import _lightning, environment
from lightning_guard.callbacks.lane import Lane
from lightning_guard.callbacks.reporting import Reporter
from lightning_guard.callbacks.settings import Settings
from lightning_guard.finding import Fault, Finding, lines
from lightning_guard.inspector.blame import blame_by_position
from lightning_guard.inspector.explain import explained, update_fault, with_contract_samples
from lightning_guard.inspector.rerun import Rerun
from lightning_guard.policy import IGNORE, WARN
from lightning_guard.record import Snapshots
from lightning_guard.replay import capsule, verdicts
from lightning_guard.replay.saving import Capsules, Limits
from lightning_guard.rules import RULES
from lightning_guard.wording import summary

log = logging.getLogger("lightning_guard")

_NEVER_RERUN = ("device-error", "out-of-memory", "unused-parameters", "nonfinite-update")


class Inquiry:
    def __init__(self, trainer: Any, settings: Settings, reporter: Reporter) -> None:
        self._trainer, self._settings, self._policy, self._reporter = trainer, settings, settings.policy, reporter
        self._device, self._sharded = trainer.strategy.root_device, _lightning.is_sharded(trainer)
        self._reruns = not self._sharded and any(
            rule.check or rule.name == "step-error" for rule in self._policy.rules.values()
        )
        self.snapshots: Snapshots | None = None
        self.capsules: Capsules | None = None
        if not self._sharded and (settings.limits or "nonfinite-update" in self._policy.rules):
            self.snapshots = Snapshots(trainer.lightning_module, self._device, (settings.limits or Limits()).most_bytes)
            if settings.limits and settings.limits.keep:
                self.capsules = Capsules(trainer, settings.limits, self.snapshots)
        self.busy = False

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Mark the guard's own use of the Trainer, so that it is not taken for the run's."""
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def explain(self, symptom: Fault, lane: Lane, optimizer: Any) -> Fault:
        """The cause of a symptom and its samples, or else the symptom with as much as is known."""
        naming = self._settings.naming
        if symptom.rule in _NEVER_RERUN or not lane.window or RULES[symptom.rule].part == "EnvironmentGuard":
            return symptom
        try:
            with self.occupied():
                if symptom.rule == "contract":
                    if not symptom.in_code:
                        with_contract_samples(
                            self._trainer, self._settings.contract, symptom, lane.window[-1], lane.control, naming
                        )
                    return symptom
                if earlier := self.spoiled_weights():
                    earlier.survivable = symptom.survivable
                    return earlier
                if self._reruns:
                    with Rerun(self._trainer, self._policy, lane.journal) as rerun:
                        if optimizer is not None:
                            rerun.parameters = [*group["params"] for group in optimizer.param_groups]
                        if fault := explained(rerun, symptom, lane.window, lane.control, naming):
                            return fault
        except Exception:
            log.debug("The step could not be run again.", exc_info=True)
        if symptom.bad is not None and symptom.bad.ndim and not symptom.in_code:
            blame_by_position(symptom, lane.window[-1], naming)
        elif not symptom.in_code:
            symptom.data = lines(*(record.contents() for record in lane.window[-3:]))
        if self._reruns and symptom.rule.startswith("nonfinite"):
            symptom.advice = (
                "Running the step again did not show it. "
                "Look at hooks, clipping, compiled code and state that the step changes."
            )
        elif self._reruns and symptom.rule == "step-error":
            symptom.advice = "Running the step again, eagerly and without its update, did not raise it."
        return symptom

    def spoiled_weights(self, fresh_optimizer: Any = None) -> Fault | None:
        """The fault of an earlier update, if there was one. Unless it is only to be warned of, it is undone."""
        action = self._policy.action(Fault("nonfinite-update", ""))
        if self.snapshots is None or action == IGNORE:
            return None
        with self.occupied():
            return update_fault(self._trainer.lightning_module, self.snapshots, action != WARN, fresh_optimizer)

    def save(self, fault: Fault, lane: Lane) -> Path | str | None:
        """The capsule's folder, or why there is none."""
        if self.capsules is None or not lane.window:
            return None
        try:
            with self.occupied():
                return self.capsules.save(
                    self._reporter.folder,
                    self._reporter.finding(fault),
                    lane.window,
                    lane.control,
                    lane.journal if lane.open else None,
                )
        except Exception as error:
            log.debug("The step could not be saved.", exc_info=True)
            return f"The step could not be saved: {summary(error).splitlines()[0]}"

    def replayed(self, finding: Finding, saved: Path | str | None) -> Finding:
        limits = self._settings.limits
        if isinstance(saved, Path) and limits and limits.seconds and self._trainer.num_nodes == 1:
            self._reporter.remark(
                f"{finding.problem.splitlines()[0]}\n"
                f"Replaying the step, for at most {limits.seconds:.0f} s: {capsule.command(saved)}"
            )
            finding = verdicts.replay(saved, seconds=limits.seconds).applied_to(finding)
        causes = [f"{fault.problem}\n{fault.advice}" for fault in environment.at_failure(self._device)]
        return dataclasses.replace(finding, advice=lines(finding.advice, *causes))
