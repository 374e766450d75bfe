"""What is known of the steps that are under way."""

from dataclasses import dataclass, field

from lightning_guard.finding import Fault
from lightning_guard.record import Record
from lightning_guard.state import Journal


@dataclass
class Lane:
    """Training has one and evaluation another, since validation may interrupt an accumulation window."""

    journal: Journal | None = None  # Marked when the window began.
    window: list[Record] = field(default_factory=list)  # The batches that make up one update.
    control: Record | None = None  # An earlier batch that passed.
    open: bool = False  # The window takes more batches.
    dropped: bool = False
    updated: list[int] = field(default_factory=list)  # The optimizers that have stepped in this batch.
    skips: int = 0  # In a row.
    last_skipped: Fault | None = None

    def roll_back(self) -> None:
        if self.journal is not None and self.open:
            self.journal.roll_back()
