"""Writes capsules. docs/replay.md describes the format; the pickles hold no class of this package."""

import copy
import os
import shutil
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_guard import _lightning, _torch, batches, devices, environment
from lightning_guard.finding import Finding
from lightning_guard.record import Record, Snapshots, named_tensors
from lightning_guard.replay import capsule
from lightning_guard.replay.pickling import Packed
from lightning_guard.sites import is_users_file
from lightning_guard.state import Journal
from lightning_guard.wording import size

_SMALL = 2**20  # Bytes. Tensors up to this size are stored even for a model that is past the limit.


@dataclass(frozen=True)
class Limits:
    most_bytes: float = 2 * 2**30
    keep: int = 3
    seconds: float = 120


class Capsules:
    """The capsules of one run on one rank."""

    def __init__(self, trainer: Any, limits: Limits, snapshots: Snapshots) -> None:
        self._trainer, self._limits, self._snapshots = trainer, limits, snapshots
        self._device: torch.device = trainer.strategy.root_device
        self._kept: list[Path] = []

    def save(
        self, parent: Path, finding: Finding, window: Sequence[Record], control: Record | None, journal: Journal | None
    ) -> Path:
        """Write a capsule under a temporary name, and give it its own once it is whole."""
        parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".partial-", dir=parent))  # Only its owner can read it.
        try:
            alive = devices.alive(self._device)
            with journal.rewound() if journal is not None and alive else nullcontext():
                manifest = self.write_model(draft, alive)
            manifest |= self.write_step(draft, window, control)
            capsule.seal(draft, capsule.completed(manifest, finding))
            name = f"step-{window[-1].step}-rank{self._trainer.global_rank}"
            taken = len(list(parent.glob(f"{name}*")))
            folder = draft.rename(
                parent / (f"{name}-{window[-1].stage}-{window[-1].number}-{taken}" if taken else name)
            )
        finally:
            capsule.remove(draft)
        self._kept = [kept for kept in self._kept if kept.exists()] + [folder]
        if len(self._kept) > self._limits.keep:
            capsule.remove(self._kept.pop(0))
        return folder

    def write_model(self, folder: Path, alive: bool = True) -> capsule.Manifest:
        trainer, module, most = self._trainer, self._trainer.lightning_module, self._limits.most_bytes
        names = {id(tensor): name for name, tensor in reversed(list(named_tensors(module)))}
        datamodule = trainer.datamodule if trainer.datamodule in _lightning.transfer_owners(trainer) else None

        def packed(with_state: bool) -> Packed:
            optimizers = [copy.copy(optimizer) for optimizer in trainer.optimizers]
            for optimizer in () if with_state else optimizers:
                optimizer.state = defaultdict(dict)
            model = {"module": module, "datamodule": datamodule, "optimizers": optimizers}
            holders = [*module.modules(), *filter(None, [datamodule])]
            return Packed(
                model,
                names,
                map(id, (trainer, *trainer.loggers, *_lightning.compiler_state(module))),
                holders,
                _lightning.toggled_off(module),
            )

        model = packed(with_state=alive)
        if model.nbytes > most:
            model = packed(with_state=False)
        fits = model.nbytes <= most
        if fits and 2 * model.nbytes > (free := shutil.disk_usage(folder).free):
            raise OSError(f"it needs {size(model.nbytes)}, and the disk has only {size(free)} free")
        older = {} if alive else self._snapshots.tensors

        def values(tensor: Tensor, name: str) -> Tensor | None:
            if not alive and devices.asynchronous(tensor.device):
                return older.get(name)
            return tensor.detach().cpu() if fits or tensor.nbytes <= min(_SMALL, most / len(model.tensors)) else None

        missing = model.write(folder / "model", values)
        weights: dict[str, Any] = {"source": "weights", "step": trainer.global_step, "whole": not missing}
        if not alive and older:
            weights |= {"source": "snapshot", "step": self._snapshots.step}
        elif missing:
            weights |= _lightning.latest_checkpoint(trainer) or {"source": "none"}
        return {
            "model": f"{type(module).__module__}.{type(module).__qualname__}",
            "hyperparameters": {str(name): repr(value)[:200] for name, value in _plain(module.hparams).items()},
            "weights": weights,
            "compiled": model.compiled or any(map(_torch.is_compiled_in_place, module.modules())),
            "left_out": model.left_out,
            "device": self._device.type,
            "precision": str(trainer.precision),
            "torch": _torch_settings(),
            "versions": environment.versions(),
            "environment": environment.variables(),
            "code": _code(),
        }

    def write_step(self, folder: Path, window: Sequence[Record], control: Record | None) -> capsule.Manifest:
        last = window[-1]
        names = {
            id(t): f"batch {record.number} {path}".strip()
            for record in window
            for path, t in batches.tensors(record.batch)
        }
        step = Packed(
            {"window": [_stored(record) for record in window], "control": control and _stored(control)}, names
        )
        if step.nbytes > self._limits.most_bytes and (control or len(window) > 1):
            return self.write_step(folder, [last], None)
        if step.nbytes > max(self._limits.most_bytes, _SMALL):
            raise OSError(f"its batch of {size(step.nbytes)} is past max_gigabytes")
        step.write(folder / "step", lambda tensor, _: tensor.detach().cpu())
        return position(self._trainer, last)


def position(trainer: Any, record: Record) -> capsule.Manifest:
    samples = [
        index if isinstance(index, int) else str(index) for source in record.sources for index in source.indices or ()
    ]
    return {"stage": record.stage, "epoch": trainer.current_epoch, "step": record.step, "samples": samples}


def _stored(record: Record) -> dict[str, Any]:
    sources = [
        {
            "indices": s.indices,
            "path": s.path,
            "batched": s.loader.batched,
            "batch_size": s.loader.batch_size,
            "stacks": s.loader.stacks,
        }
        for s in record.sources
    ]
    fields = ("batch", "stage", "dataloader", "number", "step", "arguments", "before_transfer", "before_step")
    return {name: getattr(record, name) for name in fields} | {"sources": sources}


def _plain(hparams: Any) -> dict[Any, Any]:
    """Those that can be shown without touching a device."""
    return {name: value for name, value in batches.children(hparams).items() if not any(batches.tensors(value))}


def _torch_settings() -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "matmul_precision": _matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }


def _matmul_precision() -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some releases call it deprecated.
            return torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for one backend only.
        return "high"


def _code() -> dict[str, Any]:
    """Where the user's modules are, since the pickles refer to them by name."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    own = {
        name: os.path.abspath(file)
        for name, file in files.items()
        if isinstance(file, str) and is_users_file(name, file)
    }
    return {"folder": os.getcwd(), "path": [os.path.abspath(entry) for entry in sys.path], "modules": own}
