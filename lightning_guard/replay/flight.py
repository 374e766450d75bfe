"""Under `lightning-guard run`: keeps the step that is in flight on disk, for a death that Python never sees."""

import faulthandler
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_guard.record import Record
from lightning_guard.replay.saving import Capsules, position
from lightning_guard.replay.supervisor import VARIABLE

_MODEL_SHARE = 0.01  # Of the run's time, for writing the model.
_STEP_SHARE, _STEP_SECONDS = 0.05, 0.005  # A batch is written if that takes less than either.
_TRIAL_STEPS = 5


def note_end(error: BaseException) -> None:
    """Tell a supervisor that the ranks which a launcher now kills did not die of their own."""
    if root := os.environ.get(VARIABLE):
        with suppress(OSError):
            Path(root, "told" if hasattr(error, "finding") else "raised").touch()


class Flight:
    """A folder that exists while a run does, so that one which is left over marks a hard death."""

    def __init__(self, root: Path, trainer: Any, capsules: Capsules | None, reporter: Any) -> None:
        self._root, self._trainer, self._capsules, self._reporter = root, trainer, capsules, reporter
        self._model_due = self._spent = 0.0
        self._steps = 0

    @classmethod
    def of_supervisor(cls, trainer: Any, capsules: Capsules | None, reporter: Any) -> Flight | None:
        root = os.environ.get(VARIABLE)
        return cls(Path(root), trainer, capsules, reporter) if root and os.path.isdir(root) else None

    def __enter__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="flight-", dir=self._root))
        self._crash, self._state = (
            (self._folder / "crash.txt").open("w"),
            (self._folder / "state.json").open("wb", buffering=0),
        )
        self._had_handler = faulthandler.is_enabled()
        faulthandler.enable(self._crash)
        self._began = time.monotonic()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        faulthandler.disable()
        if self._had_handler and sys.__stderr__:
            faulthandler.enable(sys.__stderr__)
        self._crash.close()
        self._state.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        if error is not None:
            note_end(error)

    def note(self, record: Record) -> None:
        state = position(self._trainer, record) | {
            "rank": self._trainer.global_rank,
            "number": record.number,
            "folder": str(self._reporter.folder),
        }
        with suppress(OSError):
            self._write_state(state)
            if self._capsules is not None and self._saved(self._capsules, record):
                self._write_state(state | {"saved": True})

    def _write_state(self, state: dict[str, Any]) -> None:
        self._state.seek(0)
        self._state.write(json.dumps(state).encode() + b"\n")  # Only the first line counts.

    def _saved(self, capsules: Capsules, record: Record) -> bool:
        try:
            start = time.monotonic()
            if start > self._model_due:
                (self._folder / "model.json").write_text(
                    json.dumps(capsules.write_model(self._folder)), encoding="utf-8"
                )
                taken, start = time.monotonic() - start, time.monotonic()
                self._model_due = start + taken / _MODEL_SHARE
            capsules.write_step(self._folder, [record], None)
        except Exception:
            self._capsules = None
            return False
        self._spent, self._steps = self._spent + time.monotonic() - start, self._steps + 1
        if self._steps > _TRIAL_STEPS and self._spent > max(
            _STEP_SECONDS * self._steps, _STEP_SHARE * (start - self._began)
        ):
            self._capsules = None
            self._reporter.remark(
                "batches are too large to write on every step, so a hard death will be reported without a replay."
            )
        return True
