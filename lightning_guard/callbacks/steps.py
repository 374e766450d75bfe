"""What happens around every step. This is the hot path."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_guard import _lightning, _torch, batches, devices, environment
from lightning_guard.callbacks.curves import Curves
from lightning_guard.callbacks.lane import Lane
from lightning_guard.callbacks.reporting import Reporter
from lightning_guard.callbacks.settings import Settings
from lightning_guard.callbacks.triage import Triage
from lightning_guard.callbacks.updates import Updates
from lightning_guard.finding import Fault
from lightning_guard.inspector.rerun import loss_of
from lightning_guard.patching import wrapped
from lightning_guard.record import Record, Recorder
from lightning_guard.replay.flight import Flight
from lightning_guard.rules import RULES
from lightning_guard.samples import tracking
from lightning_guard.sites import NOWHERE
from lightning_guard.state import Dice, Journal
from lightning_guard.watch import Watcher
from lightning_guard.wording import counted, listed

_LONGEST_MANUAL_WINDOW = 64  # Batches. Under manual optimization, nothing else says that an update will ever come.


class Steps:
    """Records each batch, watches its step, and hands what it finds to the triage."""

    def __init__(self, trainer: Any, settings: Settings, triage: Triage, reporter: Reporter) -> None:
        self._trainer, self._settings, self._triage, self._reporter = trainer, settings, triage, reporter
        self._module, self._policy, self._device = (
            trainer.lightning_module,
            settings.policy,
            trainer.strategy.root_device,
        )
        self._distributed = trainer.world_size > 1
        # A rank that skips must still finish its step, since the others wait for it in their collectives.
        self._watcher = Watcher(self._policy, self._device, prevent=self._distributed and self._policy.skips)
        undoes = self._policy.skips or self._watcher.deferred
        self._train = Lane(Journal(trainer, results=undoes, learns=True))
        self._eval = Lane(Journal(trainer, results=True) if undoes else None)
        self._updates = Updates(trainer, settings, self._watcher, triage, self._train)
        self._recorder, self._dice = Recorder(), Dice(self._device)
        self._transforms = bool(_lightning.transfer_owners(trainer))
        self._replays = self._watcher.deferred and "device-error" in self._policy.rules
        self._checks_losses = "nonfinite-loss" in self._policy.rules
        self._curves = (
            Curves(trainer, reporter.counts)
            if trainer.loggers and trainer.is_global_zero and trainer.training
            else None
        )
        self._flight = Flight.of_supervisor(trainer, triage.inquiry.capsules, reporter)
        self._record: Record | None = None  # Of the batch that has been loaded and not yet stepped.
        self._on_host: Any = None
        self._sanity_shapes: set[str] = set()
        self._fresh = True

    @contextmanager
    def installed(self) -> Iterator[Steps]:
        trainer = self._trainer
        with ExitStack() as stack:
            if _lightning.is_sharded(trainer):
                self._reporter.remark("the model is sharded, so a failing step is neither saved nor run again.")
            stack.callback(self._watcher.close)
            stack.enter_context(self._watcher.watching_metrics(self._module))
            stack.enter_context(wrapped(trainer.precision_plugin, "convert_input", self._receive))
            stack.enter_context(_lightning.steps_wrapped(trainer, self._step))
            if trainer.training:
                stack.enter_context(self._updates.installed())
            if self._policy.skips:
                tracking.rescuers.append(self._triage.rescue)
                stack.callback(tracking.rescuers.remove, self._triage.rescue)
            if self._flight is not None:
                stack.enter_context(self._flight)
            stack.callback(self._sum_up)
            stack.callback(self._spare_batches)
            yield self

    def finish(self) -> None:
        if self._train.window:
            self._updates.verify_weights()

    def _spare_batches(self) -> None:
        if self._triage.device_failed and not devices.alive(self._device):
            held = [record for lane in (self._train, self._eval) for record in (*lane.window, lane.control)]
            devices.never_free([self._on_host, *(record.batch for record in (*held, self._record) if record)])

    def _sum_up(self) -> None:
        if self._curves is not None:
            self._curves.close()
        if skipped := self._triage.skipped:
            named = ""
            for title, training in (("Samples", True), ("Samples in evaluation", False)):
                chosen = (finding for finding in skipped if (finding.stage == "train") == training)
                if samples := sorted({*finding.samples for finding in chosen}):
                    named += f" {title}: {listed(samples, 50)}."
            self._reporter.remark(
                f"rank {self._trainer.global_rank} skipped steps for {counted(len(skipped), 'fault')}.{named} "
                f"All are in {self._reporter.folder}"
            )

    # Before the step

    def _receive(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        """The first call that Lightning makes with a loaded batch."""
        trainer = self._trainer
        if self._triage.inquiry.busy:
            return convert(batch)
        record = self._record = self._recorder.record(batch, *_lightning.position(trainer))
        if self._transforms:
            record.before_transfer = self._dice.state()
        self._triage.arriving = record
        self._on_host = convert(batch)
        return self._on_host

    def _begin(self, record: Record | None) -> Lane:
        """Enter a batch in its window, unless it is there already."""
        triage = self._triage
        training = self._trainer.training if record is None else record.stage == "train"
        lane = triage.lane = self._train if training else self._eval
        if record is not None and triage.arriving is not record:
            return lane
        if not lane.open:
            if lane.window and not lane.dropped:
                lane.control = lane.window[-1]
            lane.window, lane.open, lane.dropped = [], True, False
            if lane.journal is not None:
                lane.journal.mark()
        lane.updated, triage.arriving, triage.spoiled_batch = [], None, False
        if record is not None:
            record.step = self._trainer.global_step
            lane.window.append(record)
            for source in record.sources:
                if source.fault is not None:
                    triage.skip(source.fault)
        return lane

    def check_batch(self, batch: Any) -> None:
        contract, record = self._settings.contract, self._record
        if not contract.terms or "contract" not in self._policy.rules:
            return
        if record is None:
            return self._reporter.remark("this step draws its own batches, so the contract is not checked.")
        self._begin(record)
        faults = []
        for check in contract.checks(batch if self._transforms else self._on_host, record.stage, record.dataloader):
            if isinstance(check, Fault):
                faults.append(check)
            else:
                self._watcher.judge(RULES["contract"], check, site=NOWHERE)
        # Only fields that transfer hooks have left on the device cost a wait. The step must not get a bad one.
        self._triage.settle(faults + self._watcher.take())

    # The step

    def _step(self, step: Callable[..., Any], *args: Any) -> Any:
        triage, record, self._record, self._on_host = self._triage, self._record, None, None
        lane = self._begin(record)
        training = lane is self._train
        if triage.monitor is not None:
            triage.check_peers()
        if triage.spoiled_batch:
            if not self._distributed:
                return self._abandon(lane)
            args = self._with_sound_batch(args, lane)
        if record is not None:
            record.arguments, record.before_step = _lightning.step_arguments(record.stage, args), self._dice.state()
            if self._flight is not None:
                self._flight.note(record)
        if self._fresh:
            self._updates.before_first_step()
        if training and self._curves is not None and _lightning.logs_now(self._trainer):
            self._watcher.on_loss = self._curves.watch()
        evaluates = self._checks_losses and not training and not self._trainer.predicting
        totals = _lightning.logged_losses(self._trainer) if evaluates else {}
        try:
            output = self._watched(step, args, record)
            if evaluates:
                self._updates.check_loss(loss_of(output))
                for key, total in _lightning.logged_losses(self._trainer).items():
                    self._updates.check_loss(total, totals.get(key))
            if faults := self._updates.faults():
                triage.settle(faults)
            if self._replays and not self._watcher.waited:  # Or its error would surface in a later step.
                torch.zeros((), device=self._device).item()
        except Exception as error:
            if not triage.failed(error, in_step=True, found=self._updates.faults):
                raise
        else:
            if triage.stopped is not None:  # The user's step has caught it.
                raise triage.stopped
            self._passed(record, args, lane)
            return None if lane.dropped and not training else output
        return self._abandon(lane)  # Outside the handler, where the traceback no longer holds the step's memory.

    def _watched(self, step: Callable[..., Any], args: tuple[Any, ...], record: Record | None) -> Any:
        self._watcher.start()
        try:
            if record is not None and record.stage == "sanity_check":
                shapes = f"{record.dataloader} {batches.shapes(record.batch)}"
                # Its results are thrown away, so it can show what compilation hides. A batch of new shapes cannot,
                # because what is compiled for it decides what is compiled later.
                if self._checks_losses and shapes in self._sanity_shapes:
                    with _torch.eager(), self._watcher.marking_activations():
                        return step(*args)
                self._sanity_shapes.add(shapes)
            return step(*args)
        finally:
            self._watcher.stop()
            self._watcher.on_loss = None

    def _with_sound_batch(self, args: tuple[Any, ...], lane: Lane) -> tuple[Any, ...]:
        if lane.control is None:
            return args
        with self._triage.inquiry.occupied():
            batch = _lightning.transferred(self._trainer, batches.cloned(lane.control.batch), lane.control.dataloader)
        return _lightning.with_batch(lane.control.stage, args, batch)

    # After the step

    def _passed(self, record: Record | None, args: tuple[Any, ...], lane: Lane) -> None:
        if record is not None and not lane.dropped:
            self._triage.largest.note(record.batch)
            if (record.stage, record.dataloader) not in self._recorder.changes:
                self._recorder.learn(record, _lightning.step_batch(record.stage, args))
                self._triage.settle(
                    environment.after_first_batch(record, _lightning.active_loaders(self._trainer), self._policy)
                )
        self._fresh = False
        if lane is not self._train:
            return self._end(lane, closes=True)
        if self._module.automatic_optimization:
            self._end(lane, closes=not _lightning.accumulating(self._trainer))
        else:
            self._end(lane, closes=self._updates.attempted or len(lane.window) >= _LONGEST_MANUAL_WINDOW)
        self._updates.after_step()
        if self._triage.monitor is not None:
            self._triage.monitor.agreement.count_batches()
        if self._curves is not None and self._curves.seen is not None:
            self._curves.log()

    def _abandon(self, lane: Lane) -> Any:
        """Stand in for a step that was not run, or not to its end."""
        if lane is not self._train:
            return self._end(lane, closes=True)
        closes = not (self._module.automatic_optimization and _lightning.accumulating(self._trainer))
        _lightning.untoggle(self._module)
        for optimizer in self._trainer.optimizers:
            self._updates.forget(optimizer)
        self._end(lane, closes)
        if closes and not lane.updated:
            _lightning.count_step(self._trainer)
        torch.cuda.empty_cache()
        return {"loss": torch.tensor(math.nan, device=self._device)}

    def _end(self, lane: Lane, closes: bool) -> None:
        if lane.dropped:
            lane.roll_back()
        if closes:
            lane.skips = lane.skips + 1 if lane.dropped else 0
            if lane.dropped:
                self._reporter.counts["skip"] += 1
            if lane.skips > self._settings.max_skips:
                self._triage.stop_skipping()
            lane.open = False
