"""The public callbacks. They hold options and findings; one `Session` does the work of all in a Trainer."""

# No postponed annotations: LightningCLI reads these signatures.

import os
from collections.abc import Callable, Sequence
from typing import Any

from lightning_guard import _lightning
from lightning_guard.callbacks.reporting import Inbox
from lightning_guard.callbacks.session import Session
from lightning_guard.callbacks.settings import Settings
from lightning_guard.contract import Contract
from lightning_guard.finding import Finding
from lightning_guard.policy import Policy, parse_actions, parse_exemptions
from lightning_guard.replay.saving import Limits
from lightning_guard.samples.naming import Naming
from lightning_guard.wording import unknown

Batch = dict[Any, Any] | str | os.PathLike | None  # type: ignore[type-arg]
OnFault = str | dict[str, str] | None
Ignore = str | list[str] | tuple[str, ...] | None


def _at_least(least: float, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= least):
            raise ValueError(f"{name} must be a number of at least {least}, not {value!r}.")


class Part(_lightning.Callback):
    """What all the callbacks share.

    Args:
        on_fault: "raise", "skip" or "warn", or one of them for each rule and for "default". Unless it is given, that of
            the `Guard` in the same Trainer holds, or else "raise".
        ignore: Rules to turn off, each as `rule`, `rule@file.py` or `rule@file.py:LINE`.
        max_skips: The run stops once more steps than this are skipped in a row. 10 unless it is given.
    """

    def __init__(self, on_fault: OnFault = None, ignore: Ignore = (), max_skips: int | None = None) -> None:
        _at_least(0, max_skips=max_skips)
        self._actions, self._exemptions, self._max_skips = parse_actions(on_fault), parse_exemptions(ignore), max_skips
        self._inbox = Inbox()
        self._session: Session | None = None

    @property
    def findings(self) -> list[Finding]:
        """What this callback has reported."""
        return self._inbox.read()

    def _configure(self, settings: Settings) -> None:
        """Enter the options that are this callback's own."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        callbacks = [callback for callback in trainer.callbacks if isinstance(callback, Part)]
        if self is callbacks[0]:
            self._close()
            settings = settings_of(callbacks)
            self._session = Session(trainer, settings, lambda: self in trainer.callbacks)
            for callback in callbacks:
                idle = None if callback is self and settings.contract.terms else Part.on_train_batch_start
                self._session.hold(_lightning.hooks_skipped(callback, idle))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._session is not None:
            self._session.interrupted(exception)
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("on_")} | {"_session": None}

    # The first of the callbacks checks the contract for all, so that it is checked once.

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if self._session is not None:
            self._session.check_batch(batch)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start


class BatchGuard(Part):
    """Checks shapes, dtypes and value ranges of each batch against a contract.

    Args:
        batch: Maps each field to what must hold, as in `{"label": {"shape": "b", "range": [0, 9]}}`. Or a YAML file
            that does.
    """

    def __init__(
        self,
        batch: Batch = None,
        on_fault: OnFault = None,
        ignore: Ignore = (),
        max_skips: int | None = None,
    ) -> None:
        super().__init__(on_fault, ignore, max_skips)
        self._contract = Contract({} if batch is None else batch)

    def _configure(self, settings: Settings) -> None:
        settings.contract.terms += self._contract.terms


class LossGuard(Part):
    """Checks the arguments of losses and metrics, and stops non-finite gradients before the optimizer moves."""


class IndexGuard(Part):
    """Checks indices into embeddings, gathers, scatters and brackets, before a kernel can assert on them."""


class DataGuard(Part):
    """Explains failures of datasets, collate functions, workers and steps, by the samples that caused them.

    Args:
        sample_id: A field of the batch that identifies each sample, such as "__key__".
        sample_name: Gives a sample's name from the dataset and the index, below any Subset or ConcatDataset.
    """

    def __init__(
        self,
        sample_id: str | None = None,
        sample_name: Callable[[Any, int], Any] | None = None,
        on_fault: OnFault = None,
        ignore: Ignore = (),
        max_skips: int | None = None,
    ) -> None:
        super().__init__(on_fault, ignore, max_skips)
        self._naming = Naming(sample_id, sample_name)

    def _configure(self, settings: Settings) -> None:
        settings.naming = self._naming


class CompileGuard(Part):
    """Looks after `torch.compile` under DDP.

    Args:
        action: "auto" steps in when compilation fails, "warn" only tells that compiled code runs under DDP, and
            "disable" runs it eagerly.
    """

    def __init__(self, action: str = "auto", ignore: Ignore = ()) -> None:
        super().__init__(None, ignore)
        if action not in (valid := ("auto", "warn", "disable")):
            raise ValueError(unknown("action", action, valid))
        self.action = action

    def _configure(self, settings: Settings) -> None:
        settings.compile_action = self.action


class ReplayGuard(Part):
    """Saves a failing step as a capsule, and after a CUDA error runs it again in a fresh process.

    Args:
        folder: Where each run makes a folder for its capsules and findings. "guard" in the Trainer's root by default.
        time_limit: Seconds for the automatic replay. 0 turns it off.
        max_gigabytes: The most that a capsule holds of the model, and the host holds as a snapshot of it.
        keep: How many capsules a run keeps. 0 saves none.
    """

    def __init__(
        self,
        folder: str | os.PathLike | None = None,  # type: ignore[type-arg]
        time_limit: float = 120,
        max_gigabytes: float = 2,
        keep: int = 3,
        on_fault: OnFault = None,
        ignore: Ignore = (),
        max_skips: int | None = None,
    ) -> None:
        super().__init__(on_fault, ignore, max_skips)
        _at_least(0, time_limit=time_limit, max_gigabytes=max_gigabytes, keep=keep)
        if "://" in str(folder):
            raise ValueError(f"folder must be on a local or mounted disk, not {folder!r}.")
        self._folder, self._limits = folder, Limits(max_gigabytes * 2**30, keep, time_limit)

    def _configure(self, settings: Settings) -> None:
        settings.folder, settings.limits = self._folder or settings.folder, self._limits


class RankGuard(Part):
    """Explains ranks that hang or fall out of step.

    Args:
        timeout: Seconds without a step on any rank, after which it says where each rank is and ends the job. Unless it
            is given, it reports after 10 minutes and lets the job go on.
    """

    def __init__(self, timeout: float | None = None, ignore: Ignore = ()) -> None:
        super().__init__(None, ignore)
        _at_least(1, timeout=timeout)
        self.timeout = timeout

    def _configure(self, settings: Settings) -> None:
        settings.timeout = self.timeout


class EnvironmentGuard(Part):
    """Warns of mixed CUDA libraries, an unsupported GPU, and too little memory or shared memory."""


class Guard(Part):
    """All the callbacks of the pack. One of them that is passed beside it replaces its own.

    Args:
        batch: The contract, as for `BatchGuard`.
        on_fault: "raise", "skip" or "warn", or one of them for each rule and for "default".
        ignore: Rules to turn off, each as `rule`, `rule@file.py` or `rule@file.py:LINE`.
        max_skips: The run stops once more steps than this are skipped in a row. 10 unless it is given.
        folder: Where each run makes a folder for its capsules and findings. "guard" in the Trainer's root by default.
        sample_id: A field of the batch that identifies each sample, such as "__key__".
        sample_name: Gives a sample's name from the dataset and the index, below any Subset or ConcatDataset.
    """

    def __init__(
        self,
        batch: Batch = None,
        on_fault: OnFault = "raise",
        ignore: Ignore = (),
        max_skips: int | None = None,
        folder: str | os.PathLike | None = None,  # type: ignore[type-arg]
        sample_id: str | None = None,
        sample_name: Callable[[Any, int], Any] | None = None,
    ) -> None:
        super().__init__(on_fault, ignore, max_skips)
        self._parts = [
            BatchGuard(batch),
            DataGuard(sample_id, sample_name),
            ReplayGuard(folder),
            LossGuard(),
            IndexGuard(),
        ]
        self._parts += [CompileGuard(), RankGuard(), EnvironmentGuard()]


class SupervisorGuard(Guard):
    """The `Guard` that `lightning-guard run` adds. It gives way to the script's own."""


def _kind(part: Part) -> str:
    return next(base.__name__ for base in type(part).__mro__ if base.__module__ == __name__)


def settings_of(callbacks: Sequence[Part]) -> Settings:
    """The options of a Trainer's callbacks, taken together. Where two set the same option, the later one holds."""
    guards = [callback for callback in callbacks if isinstance(callback, Guard)]
    guards = [guard for guard in guards if not isinstance(guard, SupervisorGuard)] or guards
    given = [callback for callback in callbacks if not isinstance(callback, Guard)]
    inherited = {rule: action for guard in guards for rule, action in guard._actions.items()}
    own = [*guard._parts for guard in guards]
    parts = [part for part in own if _kind(part) not in map(_kind, given)] + given
    exemptions = [*callback._exemptions for callback in callbacks]
    policy = Policy({_kind(part): inherited | part._actions for part in parts}, exemptions)
    settings = Settings(policy, [(None if isinstance(c, Guard) else _kind(c), c._inbox) for c in callbacks])
    settings.folder = next((part._folder for part in own[::-1] if isinstance(part, ReplayGuard) and part._folder), None)
    for callback in (*guards, *parts):
        callback._configure(settings)
        settings.max_skips = settings.max_skips if callback._max_skips is None else callback._max_skips
    return settings
