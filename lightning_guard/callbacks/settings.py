"""The options of all the callbacks in one Trainer."""

import os
from dataclasses import dataclass, field

from lightning_guard.callbacks.reporting import Inbox
from lightning_guard.contract import Contract
from lightning_guard.policy import Policy
from lightning_guard.replay.saving import Limits
from lightning_guard.samples.naming import Naming


@dataclass
class Settings:
    policy: Policy
    inboxes: list[tuple[str | None, Inbox]]  # Each with the callback whose rules it takes. None takes all.
    contract: Contract = field(default_factory=lambda: Contract({}))
    naming: Naming = field(default_factory=Naming)
    max_skips: int = 10
    folder: str | os.PathLike[str] | None = None
    limits: Limits | None = None  # None without ReplayGuard.
    compile_action: str | None = None
    timeout: float | None = None
