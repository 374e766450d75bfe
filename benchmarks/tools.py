"""What is compared. Each entry gives the Trainer's options."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import SpikeDetection
lazy from transformers.debug_utils import DebugUnderflowOverflow

import lightning_guard


class HandWritten(pl.Callback):
    """`isfinite` on the batch, the loss and each gradient."""

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        assert all(value.isfinite().all() for value in batch.values() if value.is_floating_point())

    on_validation_batch_start = on_train_batch_start

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        assert loss.isfinite()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        assert all(p.grad.isfinite().all() for p in module.parameters() if p.grad is not None)


class UnderflowOverflow(pl.Callback):
    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        DebugUnderflowOverflow(module.net)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        for child in module.modules():
            child._forward_hooks.clear()


def _with(callback: Callable[[], pl.Callback]) -> Callable[[], dict[str, Any]]:
    return lambda: {"callbacks": [callback()]}


_PARTS = ("LossGuard", "IndexGuard", "DataGuard", "CompileGuard", "ReplayGuard", "RankGuard", "EnvironmentGuard")
MAIN = ("nothing", "Guard", "hand-written")
TOOLS: dict[str, Callable[[], dict[str, Any]]] = {
    "nothing": dict,
    "Guard": _with(lightning_guard.Guard),
    "hand-written": _with(HandWritten),
    "BatchGuard": _with(partial(lightning_guard.BatchGuard, {"x": {"shape": "b ..."}, "y": {"range": [0, 2**14]}})),
    **{name: _with(getattr(lightning_guard, name)) for name in _PARTS},
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "SpikeDetection": _with(partial(SpikeDetection, warmup=10, rtol=1e9)),
    "DebugUnderflowOverflow": _with(UnderflowOverflow),
}
