"""Tells the finding when torch's C++ code aborts the process over a dead device.

NCCL's watchdog does that within a tenth of a second, and so does freeing a tensor that a second stream has used, as
DDP's gradients are. Both end in `std::terminate`, which calls a handler first.
"""

import atexit
import ctypes
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from lightning_guard import devices
from lightning_guard.callbacks.triage import Triage
from lightning_guard.ranks.monitor import exit_now
from lightning_guard.replay.flight import note_end

_Handler = ctypes.CFUNCTYPE(None)
_PATIENCE = 3.0  # Seconds for the training thread to get there by itself.
_TO_SAVE = 120.0  # Seconds, on top of the replay's.


class LastWords:
    """Any other abort takes its usual course.

    Args:
        replay_seconds: The time limit of a replay.
    """

    def __init__(self, device: torch.device, triage: Triage, replay_seconds: float) -> None:
        self._device, self._triage, self._seconds = device, triage, replay_seconds + _TO_SAVE
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._speaking = self._exiting = False
        self._set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        self._set_terminate.restype = _Handler

    def __enter__(self) -> None:
        self._handler = _Handler(self._terminate)
        self._usual = self._set_terminate(self._handler)

    def __exit__(self, *_: object) -> None:
        if self._triage.device_failed and devices.fatal_error(self._device):
            devices.never_free(self)  # Whatever is freed from now on may abort, up to the process's last moment.
            atexit.register(self._at_exit)
        else:
            self._set_terminate(self._usual)
            del self._handler

    def _at_exit(self) -> None:
        """Python has printed the finding. A watchdog that is held up here would never let its group be destroyed."""
        self._exiting = True
        if self._speaking:
            exit_now()

    def _terminate(
        self, forget: Callable[[], None] = ctypes.pythonapi.PyErr_Clear, leave: Callable[[int], None] = os._exit
    ) -> None:
        """The defaults outlive this module's globals."""
        forget()  # An exception may be on its way, and no Python code runs right beside one.
        if self._exiting:
            leave(1)
        try:
            if os.getpid() == self._process and (error := devices.fatal_error(self._device)):
                self._speak(error)
        finally:
            self._usual()

    def _speak(self, error: RuntimeError) -> None:
        self._speaking = True
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=2)  # An abort must not become a hang.
        aside = threading.get_ident() != self._thread
        time.sleep(_PATIENCE * aside)
        with suppress(SystemExit):
            self._triage.failed(error, in_step=False)
        if (stopped := self._triage.stopped) is not None:
            quiet = isinstance(stopped, SystemExit)  # Another rank tells it.
            time.sleep(_PATIENCE * (aside or quiet))
            if not quiet:
                print(f"\n{stopped.finding}", file=sys.stderr)  # type: ignore[attr-defined]
            note_end(stopped)
            exit_now()
