"""Where findings go: the callbacks' lists, warnings, exceptions and the run's folder."""

import os
import secrets
import sys
import tempfile
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_guard.finding import Fault, Finding, GuardWarning, append_finding, read_findings
from lightning_guard.ranks.exchange import Exchange
from lightning_guard.rules import RULES


class Inbox:
    """A callback's findings. Under `ddp_spawn` and `ddp_notebook` they are made in other processes, and sent back."""

    def __init__(self) -> None:
        self._findings: list[Finding] = []
        self._owner = os.getpid()
        self._file = Path(tempfile.gettempdir(), f"lightning-guard-{secrets.token_hex(8)}.jsonl")
        weakref.finalize(self, _discard, self._file, self._owner)

    def add(self, finding: Finding, send: bool) -> None:
        self._findings.append(finding)
        if send and os.getpid() != self._owner:
            with suppress(OSError):
                append_finding(self._file, finding)

    def read(self) -> list[Finding]:
        if os.getpid() == self._owner and self._file.exists():
            self._findings += read_findings(self._file)
            self._file.unlink()
        return self._findings


def _discard(file: Path, owner: int) -> None:
    if os.getpid() == owner:
        file.unlink(missing_ok=True)


class Reporter:
    """Turns faults into findings and tells each once, whichever rank meets it first."""

    def __init__(
        self, trainer: Any, inboxes: Sequence[tuple[str | None, Inbox]], folder: str | os.PathLike[str] | None
    ) -> None:
        self._trainer, self._inboxes = trainer, inboxes
        root = str(trainer.default_root_dir).removeprefix("file://")
        self._parent = Path(folder or Path("." if "://" in root else root, "guard")).expanduser().absolute()
        self._name: str | None = None
        self._told: set[str] = set()
        self.exchange: Exchange | None = None
        self.counts: Counter[str] = Counter()

    @property
    def folder(self) -> Path:
        """This run's folder. It is made only when there is something to put in it."""
        if self._name is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            self._name = self.exchange.agreed("folder", name) if self.exchange else name
        return self._parent / self._name

    def finding(self, fault: Fault, **context: Any) -> Finding:
        trainer = self._trainer
        stage = trainer.state.stage.value.replace("_", " ") if trainer.state.stage else "setup"
        now = {"step": trainer.global_step, "rank": trainer.global_rank, "stage": stage, "epoch": trainer.current_epoch}
        return fault.finding(**now | context)

    def keep(self, finding: Finding, write: bool = True) -> None:
        """List a finding, and with `write` also enter it in the run's folder."""
        self.counts[finding.severity] += 1
        for part, inbox in self._inboxes:
            if part in (None, RULES[finding.rule].part) or (finding.capsule and part == "ReplayGuard"):
                inbox.add(finding, send=write)
        if write:
            rank = f"-rank{self._trainer.global_rank}" * (self._trainer.world_size > 1)
            with suppress(OSError):  # The message itself matters more.
                append_finding(self.folder / f"findings{rank}.jsonl", finding)

    def is_new(self, fault: Fault) -> bool:
        return repr((fault.key, fault.topic)) not in self._told

    def _first(self, key: str) -> bool:
        new = key not in self._told
        self._told.add(key)
        return new and (self.exchange is None or self.exchange.first(key))

    def warn(self, fault: Fault, repeats: bool = False, **context: Any) -> None:
        """Warn once for each rule and line. With `repeats`, later ones are listed without a warning."""
        new, first = self.is_new(fault), self._first(repr((fault.key, fault.topic)))
        if new or repeats:
            finding = self.finding(fault, **context)
            self.keep(finding, write=first or repeats)
            if first:
                _warn(str(finding))

    def remark(self, text: str) -> None:
        """Tell once what is no finding, such as which checks are off."""
        if self._first(text):
            print(f"lightning_guard: {text}", file=sys.stderr)


def _warn(message: str) -> None:
    # The message names the user's line. That of this call would only mislead.
    # A filter for the module "lightning" would also match this package's name.
    warnings.warn_explicit(f"\n{message}\n", GuardWarning, "lightning_guard", 0, module="guard")


def attach(error: BaseException, finding: Finding) -> None:
    """Put a finding beside an exception that keeps its type, so that it is printed last."""
    error.finding = finding  # type: ignore[attr-defined]
    error.add_note(f"\n{finding}")
