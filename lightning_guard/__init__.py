"""PyTorch Lightning callbacks that say what went wrong, on which line and in which sample."""

from lightning_guard.finding import Finding, GuardError, GuardWarning

# Every Trainer imports this package for its entry point, and `show` needs no torch.
lazy from lightning_guard.callbacks.parts import (
    BatchGuard,
    CompileGuard,
    DataGuard,
    EnvironmentGuard,
    Guard,
    IndexGuard,
    LossGuard,
    RankGuard,
    ReplayGuard,
)
lazy from lightning_guard.scanning import scan

__all__ = [
    "BatchGuard",
    "CompileGuard",
    "DataGuard",
    "EnvironmentGuard",
    "Finding",
    "Guard",
    "GuardError",
    "GuardWarning",
    "IndexGuard",
    "LossGuard",
    "RankGuard",
    "ReplayGuard",
    "scan",
]
