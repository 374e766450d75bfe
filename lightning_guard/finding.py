"""What the guard reports: a `Fault` while it is being explained, a `Finding` once it is told."""

import dataclasses
import json
import os
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_guard.sites import Site

if TYPE_CHECKING:
    from torch import Tensor

ERROR, WARNING = "error", "warning"


@dataclass(frozen=True)
class Finding:
    """One report. `str(finding)` is its message.

    Attributes:
        rule: The rule's name, as `lightning-guard rules` lists it.
        severity: "error" or "warning".
        location: The user's line as "file.py:LINE", if a line is at fault.
        samples: The guilty indices into the dataset that the DataLoader was given.
        step: The Trainer's global step. None outside a run.
        capsule: The folder of the saved step, if one was saved.
    """

    rule: str
    severity: str
    problem: str
    location: str | None = None
    samples: tuple[int, ...] = ()
    step: int | None = None
    rank: int = 0
    stage: str | None = None
    epoch: int | None = None
    where: str = ""
    data: str = ""
    advice: str = ""
    outcome: str = ""
    capsule: str | None = None

    def __str__(self) -> str:
        title = f"lightning_guard: {self.rule}"
        if self.step is not None:
            title += f" at {self.stage} epoch {self.epoch}, step {self.step}, rank {self.rank}"
        blocks = (self.problem, lines(self.where, self.data), lines(self.advice, self.outcome))
        return "\n\n".join([title, *(textwrap.indent(block, "  ") for block in blocks if block)])

    def as_dict(self) -> dict[str, Any]:
        """The finding as plain values, ready for JSON."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Finding:
        """The inverse of `as_dict`."""
        return cls(**{**values, "samples": tuple(values["samples"])})


@dataclass
class Fault:
    """What is known of a fault so far. A rule states the fact, and later stages add the place and the samples."""

    rule: str
    problem: str
    advice: str = ""
    severity: str = ERROR
    site: Site | None = None
    values: Tensor | None = None  # The offending tensor,
    bad: Tensor | None = None  # and which of its elements offend.
    in_code: bool = False  # No sample is to blame.
    survivable: bool = True  # The step ran as it would have without the guard.
    symptom: str | None = None  # The rule that noticed it, where another one explains it.
    reproduced: bool = False
    samples: tuple[int, ...] = ()
    data: str = ""
    topic: str = ""  # Tells apart faults of one rule that have no line.

    @property
    def key(self) -> tuple[str, str | None]:
        """Equal for the same fault met again."""
        return self.rule, self.site.location if self.site else None

    def finding(self, **context: Any) -> Finding:
        return Finding(
            rule=self.rule,
            severity=self.severity,
            problem=self.problem,
            location=self.key[1],
            samples=self.samples,
            where=self.site.describe() if self.site else "",
            data=self.data,
            advice=self.advice,
            **context,
        )


class GuardError(RuntimeError):
    """The guard stopped the run. `finding` says why."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class PeerError(GuardError, SystemExit):
    """The `GuardError` of a rank that another rank stopped. Uncaught, it exits without printing the finding again."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.code = 1


def quiet(finding: Finding, own: Exception | None) -> BaseException:
    """What a rank raises for another's finding: of the type of its own exception, if it has one that allows it."""
    if own is not None:
        with suppress(TypeError):
            error = type(type(own).__name__, (type(own), SystemExit), {})(*own.args)
            error.finding, error.code = finding, 1
            return error  # type: ignore[no-any-return]
    return PeerError(finding)


class GuardWarning(UserWarning):
    """The category of every warning of the guard."""


def lines(*parts: str) -> str:
    """The parts that are not empty, one to a line."""
    return "\n".join(filter(None, parts))


def append_finding(file: Path, finding: Finding) -> None:
    """Add a line of JSON to a file that only its owner can read."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(json.dumps(finding.as_dict()) + "\n")


def read_findings(file: Path) -> list[Finding]:
    return [Finding.from_dict(json.loads(line)) for line in file.read_text(encoding="utf-8").splitlines()]
