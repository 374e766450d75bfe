"""The callbacks, and what turns Lightning's hooks into calls of the layers below."""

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

__all__ = [
    "BatchGuard",
    "CompileGuard",
    "DataGuard",
    "EnvironmentGuard",
    "Guard",
    "IndexGuard",
    "LossGuard",
    "RankGuard",
    "ReplayGuard",
]
