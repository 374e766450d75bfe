"""What becomes of a fault: it is explained, and then passed over, warned of, skipped or raised."""

import dataclasses
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from lightning_guard import _lightning, _torch
from lightning_guard.callbacks.inquiry import Inquiry
from lightning_guard.callbacks.lane import Lane
from lightning_guard.callbacks.reporting import Reporter, attach
from lightning_guard.callbacks.settings import Settings
from lightning_guard.finding import ERROR, Fault, Finding, GuardError, GuardWarning, lines, quiet
from lightning_guard.inspector import errors
from lightning_guard.policy import IGNORE, RAISE, SKIP, WARN
from lightning_guard.ranks.exchange import is_connection_error, vote
from lightning_guard.ranks.monitor import Monitor
from lightning_guard.record import Largest, Record
from lightning_guard.replay import capsule
from lightning_guard.rules import RULES
from lightning_guard.samples import failures
from lightning_guard.samples.tracking import Source, dead_worker
from lightning_guard.wording import counted

log = logging.getLogger("lightning_guard")

_ABSTAIN, _GO_ON, _DROP = range(3)


class Triage:
    """Decides on the faults of one run.

    Args:
        active: Whether the callbacks are in the Trainer at the moment.
    """

    def __init__(self, trainer: Any, settings: Settings, reporter: Reporter, active: Callable[[], bool]) -> None:
        self._trainer, self._settings, self._policy, self._active = trainer, settings, settings.policy, active
        self.reporter, self.lane, self.largest = reporter, Lane(), Largest()
        self.inquiry = Inquiry(trainer, settings, reporter)
        self.monitor: Monitor | None = None
        self.arriving: Record | None = None  # Loaded, and not yet in a window.
        self.spoiled_batch = False  # The batch is known to be bad before its step.
        self.unexplained: Fault | None = None  # A gradient that may be another rank's doing.
        self.skipped: list[Finding] = []
        self.stopped: BaseException | None = None
        self.device_failed = False
        self._passed_over: Counter[tuple[Any, str]] = Counter()
        self._saved: set[Any] = set()
        self._seen_error: int | None = None
        self._explaining = threading.RLock()  # A dead device may be met by NCCL's watchdog too.

    # What comes in

    def mention(self, fault: Fault) -> None:
        """Warn of something that no step can be stopped for."""
        if self._policy.action(fault) != IGNORE:
            self.reporter.warn(fault)

    def settle(self, faults: Iterable[Fault], optimizer: Any = None) -> None:
        """Deal with what a step has shown. Afterwards the step is dropped, the run is stopped, or all goes on."""
        for fault in sorted(faults, key=lambda fault: fault.survivable) if faults else ():
            action = self._policy.action(fault)
            if action == IGNORE or (self.spoiled_batch and action != WARN):
                continue
            if RULES[fault.rule].part == "EnvironmentGuard" and action != RAISE:
                self.reporter.warn(fault)
            elif action == WARN and fault.survivable:
                self._pass_over(fault, optimizer)
            else:
                self._decide(fault, optimizer)

    def _pass_over(self, fault: Fault, optimizer: Any) -> None:
        placed = fault.rule in ("contract", "nonfinite-update") or (fault.site and fault.site.frames)
        if placed and fault.in_code:
            self.reporter.warn(fault)
        elif not placed or self.reporter.is_new(fault):
            # Only a rerun finds its line and its samples. Where it keeps coming, that is done ever more rarely.
            key = fault.key, str(self._trainer.state.stage)
            self._passed_over[key] += 1
            if self._passed_over[key].bit_count() == 1:
                self._decide(fault, optimizer)

    def failed(self, error: Exception, in_step: bool, found: Callable[[], list[Fault]] = list) -> bool:
        """Explain an exception. Returns whether its step is skipped; if not, the caller raises it again."""
        with self._explaining:
            return self._failed(error, in_step, found)

    def _failed(self, error: Exception, in_step: bool, found: Callable[[], list[Fault]]) -> bool:
        if (
            isinstance(error, (GuardError, GuardWarning))
            or id(error) == self._seen_error
            or self.stopped
            or not self._active()
        ):
            return False
        self._seen_error = id(error)
        try:
            if self.monitor is not None and is_connection_error(error):
                self._follow(self.monitor.await_verdict(seconds=2))
                return False
            if in_step:
                _torch.disarm_reducer(self._trainer.strategy.model)
            symptom = errors.symptom_of(
                error, self._trainer, in_step, self._settings.naming, self.largest, self._latest()
            )
            self.device_failed = symptom is not None and symptom.rule == "device-error"
            if symptom is None:
                return False
            stand_ins = [] if self.device_failed else [fault for fault in found() if not fault.survivable]
            if stand_ins:  # The exception may only come from values that the guard put in.
                self._decide(stand_ins[0], finished=False)
            else:
                self._decide(symptom, error=error, finished=False, in_step=in_step)
        except Exception as own:
            if own is self.stopped and own is not error:
                raise
            if own is not error:
                log.debug("The guard could not explain an exception.", exc_info=True)
            return False
        self._seen_error = None
        return in_step and self.spoiled_batch

    def rescue(self, error: Exception, source: Source) -> list[Any]:
        """A batch to stand in for one that could not be loaded, if that one is to be skipped."""
        datasets = (getattr(loader, "dataset", None) for loader in _lightning.active_loaders(self._trainer))
        if any(dataset is source.loader.dataset for dataset in datasets) and not dead_worker(error):
            with suppress(Exception):
                source.fault = failures.load_fault(error, source, self._settings.naming)
                return failures.stand_in(source) if self._policy.action(source.fault) == SKIP else []
        return []

    def _latest(self) -> Record | None:
        return self.arriving or (self.lane.window[-1] if self.lane.window else None)

    # Deciding

    def _decide(
        self,
        symptom: Fault,
        optimizer: Any = None,
        error: Exception | None = None,
        finished: bool = True,
        in_step: bool = True,
    ) -> None:
        alone, saved = self.monitor is None, None
        expected = self._policy.action(symptom)
        # The rerun executes the user's code again, which may take the process down.
        if alone and in_step and (expected == RAISE or (expected == SKIP and symptom.key not in self._saved)):
            self._saved.add(symptom.key)
            saved = self.inquiry.save(symptom, self.lane)
        fault = self.inquiry.explain(symptom, self.lane, optimizer) if in_step else symptom
        if not alone and fault.rule == "nonfinite-gradient" and not fault.reproduced:
            self.unexplained = fault
            return
        action = self._policy.action(fault)
        skippable = in_step and (alone or finished) and not _lightning.hides_gradients(self._trainer)
        mistyped = fault.rule == "contract" and fault.in_code and self.lane.control is None
        futile = mistyped or self.device_failed or fault.rule in ("nonfinite-update", "unused-parameters")
        if action == SKIP and skippable and not futile:
            self.skip(fault, saved)
        elif action == IGNORE or (action == WARN and fault.survivable):
            if isinstance(saved, Path):
                capsule.remove(saved)
            self.mention(fault)
        else:
            self.stop(fault, error, saved, in_step)

    # Acting

    def skip(self, fault: Fault, saved: Path | str | None = None) -> None:
        lane = self.lane
        lane.dropped, lane.last_skipped, self.spoiled_batch = True, fault, True
        fault.values = fault.bad = None
        context = self._context(f"The step was skipped. {self._moved()}".strip(), saved)
        self.skipped.append(self.reporter.finding(fault, **context))
        if isinstance(saved, Path):
            capsule.amend(saved, self.skipped[-1])
        self.reporter.warn(fault, repeats=True, **context)

    def stop_skipping(self) -> NoReturn:
        lane = self.lane
        if lane.last_skipped is None or (self.monitor is not None and not self.spoiled_batch):
            self._defer()
        fault = lane.last_skipped or Fault("nonfinite-gradient", "Gradients are not finite.")
        problem = (
            f"{counted(lane.skips, 'step')} in a row had to be skipped, more than "
            f"max_skips={self._settings.max_skips}. The last:"
        )
        self.stop(dataclasses.replace(fault, problem=lines(problem, fault.problem)))

    def stop(
        self, fault: Fault, error: Exception | None = None, saved: Path | str | None = None, in_step: bool = True
    ) -> NoReturn:
        if self.monitor is not None and not self.monitor.claim():
            self._follow(self.monitor.await_verdict(), error)
        fault.severity = ERROR
        if saved is None and (in_step or self.device_failed):
            saved = self.inquiry.save(fault, self.lane)
        self._roll_back()
        training = in_step and self._trainer.training and self.lane.open and fault.rule != "nonfinite-update"
        finding = self.reporter.finding(
            fault, **self._context((self._moved() or "The weights were not updated.") * training, saved)
        )
        if self.device_failed:
            finding = self.inquiry.replayed(finding, saved)
        if isinstance(saved, Path):
            capsule.amend(saved, finding)
        self.reporter.keep(finding)
        self.stopped = error or GuardError(finding)
        if error is not None:
            attach(error, finding)
        if self.monitor is not None:
            self.monitor.publish(finding)
        raise self.stopped

    def _roll_back(self) -> None:
        with suppress(RuntimeError):  # The device may be dead.
            self.lane.roll_back()

    def _moved(self) -> str:
        numbers = [str(n) for n, optimizer in enumerate(self._trainer.optimizers) if id(optimizer) in self.lane.updated]
        return f"Optimizer {' and '.join(numbers)} had already stepped in this batch." if numbers else ""

    def _context(self, outcome: str, saved: Path | str | None) -> dict[str, Any]:
        context: dict[str, Any] = {"step": self.lane.window[-1].step} if self.lane.open and self.lane.window else {}
        if isinstance(saved, Path):
            return context | {
                "outcome": f"{outcome} Run the step again: {capsule.command(saved)}".strip(),
                "capsule": str(saved),
            }
        return context | {"outcome": lines(outcome, saved or "")}

    # The other ranks

    def check_peers(self) -> None:
        assert self.monitor is not None
        self.monitor.steps += 1
        self._follow(self.monitor.verdict)

    def agree(self, votes: bool, explained: bool) -> None:
        """Settle with the other ranks what becomes of an update. The all-reduce has spread any NaN to all of them."""
        assert self.monitor is not None
        unexplained, self.unexplained = self.unexplained, None
        if votes:
            outcome = vote(
                _DROP if self.lane.dropped else _GO_ON if explained else _ABSTAIN, self._trainer.strategy.root_device
            )
            self.lane.dropped = outcome == _DROP
            if outcome != _ABSTAIN:
                return
        if unexplained is None:
            return
        action = self._policy.action(unexplained)
        if action == RAISE:
            if not votes:
                self._defer()
            self.stop(unexplained)
        elif action == SKIP:
            self.lane.dropped = True
            if self._trainer.is_global_zero:
                self.skip(unexplained)
        elif votes:
            self.mention(unexplained)

    def _defer(self) -> None:
        """Let a rank that knows more speak first. Returns if there is none."""
        if self.monitor is not None and not self.monitor.is_last_to_pass():
            self._follow(self.monitor.await_verdict())

    def _follow(self, verdict: Finding | None, error: Exception | None = None) -> None:
        """End this rank for another's finding, if there is one."""
        if verdict is not None:
            assert self.monitor is not None
            self._roll_back()
            self.reporter.keep(verdict, write=False)
            self.stopped = quiet(verdict, error)
            self.monitor.linger()
            raise self.stopped from None
