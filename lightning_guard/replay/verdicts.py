"""Replays a capsule in fresh processes, and claims no more than their outcomes show."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from lightning_guard.finding import Fault, Finding, lines
from lightning_guard.replay import capsule
from lightning_guard.sites import Site
from lightning_guard.wording import death

# A replay is no rank of the job, and no child of its supervisor.
_OF_THE_JOB = re.compile(
    r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_\w+|(SLURM|TORCHELASTIC|LSB|OMPI|PMI|PL)_\w+|LIGHTNING_GUARD_\w+"
)


@dataclass(frozen=True)
class Outcome:
    finding: Finding | None = None
    loss: float | None = None
    obstacle: str = ""  # Why the step could not be run.


@dataclass(frozen=True)
class Verdict:
    kind: str  # "data or code", "device", "transient", "inconclusive" or "not run".
    text: str
    finding: Finding | None = None
    loss: float | None = None

    def __str__(self) -> str:
        loss = "" if self.loss is None else f"Loss: {self.loss!r}"
        return lines(f"{self.finding}\n" if self.finding else "", f"Verdict: {self.kind}. {self.text}", loss)

    def applied_to(self, original: Finding) -> Finding:
        """The finding of the run, with what the replay adds to it."""
        found, told = self.finding, f"Replay: {self.kind}. {self.text}"
        if found is None:
            return dataclasses.replace(original, advice=lines(told, original.advice))
        problem = lines(*dict.fromkeys([original.problem.splitlines()[0], *found.problem.splitlines()]))
        return dataclasses.replace(
            original,
            problem=problem,
            location=found.location,
            where=found.where,
            samples=found.samples,
            data=found.data or original.data,
            advice=lines(told, found.advice),
        )


def attempt(
    folder: Path, device: str, seconds: float | None = None, debug: bool = False, blocking: bool = True
) -> Outcome:
    """Run the step once. `blocking` makes a GPU report each error at the line that caused it."""
    variables = {name: value for name, value in os.environ.items() if not _OF_THE_JOB.fullmatch(name)}
    variables |= {"CUDA_LAUNCH_BLOCKING": "1"} if blocking else {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = [
            sys.executable,
            "-m",
            "lightning_guard.replay.attempt",
            str(folder.absolute()),
            device,
            str(result),
            *["debug"] * debug,
        ]
        streams = None if debug else subprocess.DEVNULL
        try:
            # In a session of its own it outlives a launcher that kills the job's process group.
            code = subprocess.run(
                command,
                env=variables,
                stdin=streams,
                stdout=streams,
                stderr=streams,
                timeout=seconds,
                start_new_session=not debug,
            ).returncode
        except subprocess.TimeoutExpired:
            return Outcome(obstacle="it took longer than its time limit")
        except OSError as error:
            return Outcome(obstacle=f"no process could be started ({error})")
        if result.exists():
            fields = json.loads(result.read_text(encoding="utf-8"))
            return Outcome(**fields | {"finding": fields.get("finding") and Finding.from_dict(fields["finding"])})
        crash = result.with_suffix(".crash")
        if not crash.exists():
            return Outcome(obstacle=f"its process ended with {death(code)} before the step")
        return Outcome(
            Fault(
                "hard-death", f"The step ended its process with {death(code)}.", site=Site.of_crash(crash.read_text())
            ).finding()
        )


def replay(folder: Path, device: str | None = None, seconds: float | None = None, debug: bool = False) -> Verdict:
    """Run a capsule on its own kind of device and on the CPU, or only on `device`."""
    manifest = capsule.read(folder)
    if manifest["weights"]["source"] == "none":
        return Verdict(
            "not run",
            "The capsule holds the batch but no weights. Raise ReplayGuard's max_gigabytes, or save checkpoints.",
        )
    end = None if seconds is None else time.monotonic() + seconds
    own = device or manifest["device"]
    asked_for_cpu = device == "cpu"
    first = attempt(folder, own, seconds, debug, blocking=not asked_for_cpu)
    # A CUDA error of a run on the CPU comes from code that uses a GPU by itself.
    used_gpu = own != "cpu" or (first.finding is not None and first.finding.rule == "device-error")
    if asked_for_cpu or not used_gpu or not (first.finding or first.obstacle) or (debug and first.finding):
        return _judged(manifest, first, first if own == "cpu" else None, whole=own == manifest["device"])
    return _judged(
        manifest,
        first,
        attempt(folder, "cpu", end and max(end - time.monotonic(), 0.1), debug, blocking=False),
        whole=not first.obstacle,
    )


def _judged(manifest: capsule.Manifest, first: Outcome, on_cpu: Outcome | None, whole: bool) -> Verdict:
    """`whole`: the step ran on the kind of device that it failed on."""
    loss = first.loss if first.loss is not None or on_cpu is None else on_cpu.loss
    if on_cpu is not None and on_cpu.finding is not None:
        # A CPU has its own reasons to fail, such as a kernel that it lacks.
        if first.finding is None or first.finding.location == on_cpu.finding.location:
            return Verdict("data or code", "It fails on the CPU, in a fresh process.", on_cpu.finding, loss)
        return Verdict(
            "inconclusive",
            f"It fails here on the GPU, and at {on_cpu.finding.location} on the CPU.",
            first.finding,
            loss,
        )
    if first.finding is not None:
        if on_cpu is None or on_cpu.obstacle:
            return Verdict(
                "inconclusive",
                "It fails again on the GPU, and was not run on the CPU. Try --device cpu.",
                first.finding,
                loss,
            )
        return Verdict(
            "device", "It fails on the GPU and not on the CPU: a kernel, a library or memory.", first.finding, loss
        )
    if first.obstacle and (on_cpu is None or on_cpu.obstacle):
        return Verdict("not run", f"The step could not be run: {first.obstacle}.")
    if not whole:
        return Verdict(
            "inconclusive",
            f"It passes on the CPU, and was not run on the GPU{f': {first.obstacle}' * bool(first.obstacle)}.",
            None,
            loss,
        )
    if not manifest["weights"]["exact"]:
        how = (
            "For an exact replay, run the job again with CUDA_LAUNCH_BLOCKING=1, "
            "or with a checkpoint at the step before."
        )
        return Verdict(
            "inconclusive", f"It passes, but the weights are a {capsule.weights_age(manifest)}.\n{how}", None, loss
        )
    if manifest.get("compiled"):
        return Verdict(
            "inconclusive",
            (
                "It passes with the exact weights, but eagerly, and the run was compiled. "
                "Try the run without torch.compile."
            ),
            None,
            loss,
        )
    return Verdict(
        "transient",
        "It passes with the exact weights and batch. Unless the code was mended since, suspect memory or hardware.",
        None,
        loss,
    )
