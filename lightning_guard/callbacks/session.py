"""One call of fit, validate, test or predict: installs what the callbacks need, and removes it however that ends."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from lightning_guard import _lightning, compiling, devices, environment
from lightning_guard.callbacks.last_words import LastWords
from lightning_guard.callbacks.reporting import Reporter
from lightning_guard.callbacks.settings import Settings
from lightning_guard.callbacks.steps import Steps
from lightning_guard.callbacks.triage import Triage
from lightning_guard.ranks.exchange import Exchange
from lightning_guard.ranks.monitor import Monitor
from lightning_guard.samples.tracking import TRACKING


class Session:
    """Starts in the callbacks' `setup`, since a Trainer may start its loaders before it starts its loops.

    Args:
        active: False while the Tuner has set the callbacks aside, to provoke errors on purpose.
    """

    def __init__(self, trainer: Any, settings: Settings, active: Callable[[], bool]) -> None:
        self._trainer, self._settings = trainer, settings
        self._reporter = Reporter(trainer, settings.inboxes, settings.folder)
        self._triage = Triage(trainer, settings, self._reporter, active)
        self._steps: Steps | None = None
        self._triage.settle(environment.before_run(trainer.strategy.root_device, settings.policy))
        self._stack = ExitStack()
        self._stack.enter_context(TRACKING)
        self._stack.enter_context(_lightning.run_wrapped(trainer, self._run))

    def _run(self, run: Callable[[], Any]) -> Any:
        trainer, settings, triage = self._trainer, self._settings, self._triage
        with self._stack as stack:
            if exchange := Exchange.of_process_group():
                self._reporter.exchange = exchange
                triage.monitor = stack.enter_context(
                    Monitor(trainer, exchange, settings.policy, settings.timeout, self._reporter)
                )
            device = trainer.strategy.root_device
            if sys.platform == "linux" and devices.asynchronous(device) and "device-error" in settings.policy.rules:
                stack.enter_context(LastWords(device, triage, settings.limits.seconds if settings.limits else 0))
            if settings.compile_action and _lightning.is_ddp(trainer):
                stack.enter_context(compiling.guarded(settings.compile_action, triage.mention))
            self._steps = stack.enter_context(Steps(trainer, settings, triage, self._reporter).installed())
            try:
                result = run()
                self._steps.finish()
            except Exception as error:
                triage.failed(error, in_step=False)
                raise
            finally:
                self._steps = None
            return result

    def hold(self, context: AbstractContextManager[Any]) -> None:
        """Enter a context for the length of the session."""
        self._stack.enter_context(context)

    def check_batch(self, batch: Any) -> None:
        if self._steps is not None:
            self._steps.check_batch(batch)

    def interrupted(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            with suppress(Exception):  # Raising from this hook would keep Lightning from cleaning up.
                self._triage.failed(error, in_step=False)
        finding = getattr(self._triage.stopped, "finding", None)
        if self._triage.device_failed or (finding and finding.rule == "unpicklable-loader"):
            self._quieten_teardown()

    def _quieten_teardown(self) -> None:
        """Lightning fails again over a dead device or a loader that never started, which would bury the finding."""
        once = ExitStack()

        def teardown(original: Callable[[], None]) -> None:
            with once, suppress(RuntimeError):
                original()

        once.enter_context(_lightning.teardown_wrapped(self._trainer, teardown))

    def close(self) -> None:
        self._stack.close()
