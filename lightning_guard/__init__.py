"""PyTorch Lightning callbacks that say what went wrong, on which line and in which sample."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_guard.finding import Finding, GuardError, GuardWarning

if TYPE_CHECKING:
    from lightning_guard.callbacks.parts import (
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
    from lightning_guard.scanning import scan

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


def __getattr__(name: str) -> Any:
    # Every Trainer imports this package for its entry point, and `show` needs no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'scanning' if name == 'scan' else 'callbacks.parts'}"), name)
