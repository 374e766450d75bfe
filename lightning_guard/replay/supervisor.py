"""`lightning-guard run`: guards an unmodified command, and reports a death that leaves no traceback."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_guard.finding import Fault, Finding, append_finding, lines
from lightning_guard.replay import capsule, verdicts
from lightning_guard.sites import Site
from lightning_guard.wording import death, listed
lazy from lightning_guard.callbacks.parts import SupervisorGuard

VARIABLE = "LIGHTNING_GUARD_RUN"
_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_CAUSES = {
    "SIGKILL": (
        "Likely cause: the host ran out of memory, or a scheduler ended the job. See dmesg and the scheduler's log."
    ),
    "SIGABRT": (
        "Likely cause: native code gave up, as NCCL's watchdog does after a CUDA error. Its own message is above."
    ),
}


def callbacks() -> list[Any]:
    """Lightning asks this for every Trainer that is made."""
    return [SupervisorGuard()] if VARIABLE in os.environ else []


def supervise(command: Sequence[str], seconds: float) -> int:
    """Run a command to its end. Returns its exit status, as a shell gives it."""
    with tempfile.TemporaryDirectory(prefix="lightning-guard-", ignore_cleanup_errors=True) as scratch:
        child = subprocess.Popen(command, env={**os.environ, VARIABLE: scratch})
        received: list[int] = []

        def pass_on(number: int, _: object) -> None:
            received.append(number)
            # A terminal has sent Ctrl-C to the child as well, and a second one would cut its shutdown short.
            if number != signal.SIGINT or not _in_foreground():
                child.send_signal(number)

        numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
        before = [signal.signal(number, pass_on) for number in numbers]
        code = child.wait()
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
        asked_to_end = -code in received or signal.SIGTERM in received or signal.SIGINT in received
        if code and not asked_to_end and (finding := _post_mortem(Path(scratch), code, seconds)):
            print(f"\n{finding}", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    with suppress(OSError):
        return os.name == "nt" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


def _post_mortem(root: Path, code: int, seconds: float) -> Finding | None:
    flights = [file.parent for file in root.glob("flight-*/state.json") if file.stat().st_size]
    if not flights or (root / "told").exists():
        return None
    # Of several ranks, the one that crashed has left a trace. Failing that, take the one that stopped first.
    flight = min(
        flights, key=lambda each: (not (each / "crash.txt").stat().st_size, (each / "state.json").stat().st_mtime)
    )
    state, crash = json.loads((flight / "state.json").read_bytes().splitlines()[0]), (flight / "crash.txt").read_text()
    how = death(code) if code < 0 else crash.partition("\n")[0].rpartition(": ")[2].lower()
    if not how and (root / "raised").exists() and len(flights) > 1:
        return None
    held = f"In flight: batch {state['number']}" + (
        f", samples {listed(state['samples'], 32)}." if state["samples"] else "."
    )
    fault = Fault(
        "hard-death",
        f"The process died without an exception: {how or death(code)}.",
        _CAUSES.get(how, ""),
        site=Site.of_crash(crash),
        data=held,
    )
    finding = fault.finding(
        stage=state["stage"].replace("_", " "), **{name: state[name] for name in ("epoch", "step", "rank")}
    )
    with suppress(OSError):
        run = Path(state["folder"])
        if state.get("saved"):
            finding = _replayed(
                flight, run / f"step-{state['step']}-rank{state['rank']}-death", state, finding, seconds
            )
        append_finding(run / "findings.jsonl", finding)
    return finding


def _replayed(flight: Path, folder: Path, state: dict[str, Any], finding: Finding, seconds: float) -> Finding:
    manifest = json.loads((flight / "model.json").read_bytes()) | {
        name: state[name] for name in ("stage", "epoch", "step", "samples")
    }
    for name in ("model.json", "state.json", "crash.txt"):
        (flight / name).unlink()
    capsule.seal(flight, capsule.completed(manifest, finding))
    folder.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(flight, folder)
    if seconds:
        replayed = verdicts.replay(folder, seconds=seconds).applied_to(finding)
        finding = (
            replayed
            if replayed.where
            else dataclasses.replace(replayed, location=finding.location, where=finding.where)
        )
    finding = dataclasses.replace(
        finding, outcome=lines(f"Run the step again: {capsule.command(folder)}"), capsule=str(folder)
    )
    capsule.amend(folder, finding)
    return finding
