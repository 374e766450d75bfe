"""From a symptom to its cause."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_guard import _lightning, _torch, batches
from lightning_guard.contract import Contract
from lightning_guard.finding import Fault, lines
from lightning_guard.inspector.blame import blame, comes_from
from lightning_guard.inspector.rerun import Rerun
from lightning_guard.inspector.tracer import Tracer, finite
from lightning_guard.record import Record, Snapshots
from lightning_guard.rules import RULES
from lightning_guard.samples.naming import Naming
from lightning_guard.samples.probe import Failure, load, probed
from lightning_guard.samples.tracking import Loader
from lightning_guard.sites import Site
from lightning_guard.state import Dice
from lightning_guard.wording import counted, listed


def explained(
    rerun: Rerun, symptom: Fault, window: Sequence[Record], control: Record | None, naming: Naming
) -> Fault | None:
    """The cause of a symptom and its samples, if running the window's batches again brings it back."""
    for record in window if symptom.rule.startswith("nonfinite") else window[-1:]:
        fault = rerun.attempt(record, symptom)
        # An exception that the original did not have comes from state that could not be put back.
        # Compiled code, though, leaves out some of torch's own checks.
        if fault is not None and (rerun.error is None or not symptom.survivable or rerun.lens.refused is not None):
            fault.survivable = symptom.survivable
            return with_samples(rerun, fault, symptom, record, control, naming)
    return None


def with_samples(
    rerun: Rerun, fault: Fault, symptom: Fault | None, record: Record, control: Record | None, naming: Naming
) -> Fault:
    """Add the samples to the fault of the last attempt."""
    if fault.in_code:
        return fault
    origin, key, kind = rerun.origin, fault.key, type(rerun.error)
    stored = origin is not None and (origin.in_batch or (origin.parent is not None and origin.parent.in_batch))
    direct = stored or (origin is None and comes_from(fault.values, rerun.batch))

    def shows(other: Record) -> bool:
        again = rerun.attempt(other, symptom, trace=origin is not None)
        return again is not None and again.key == key and type(rerun.error) is kind

    source = blame(fault, record, shows, control, direct, naming)
    if stored and source and fault.samples and source.loader.indexable and not (origin and origin.in_backward):
        (birth,) = probed(source.loader, fault.samples[:1], _birth)
        if isinstance(birth, Fault) and birth.site and birth.site.frames:
            fault.problem = lines(fault.problem, birth.problem)
            fault.site, fault.advice = birth.site, birth.advice
    return fault


def _birth(loader: Loader, index: Any) -> Fault | Failure | None:
    """Load a sample under the tracer, to see whether the dataset's own code makes its NaN."""
    made: list[Fault] = []

    def numpy_made(what: str, _: int) -> None:
        made.append(
            Fault(
                "",
                f"While the sample was loaded, NumPy met: {what}.",
                "Add an epsilon or clamp, or filter the sample out.",
                site=Site.here(),
            )
        )

    with Tracer() as tracer, np.errstate(divide="call", invalid="call", over="call", call=numpy_made):
        sample = load(loader, index)
        batch = loader.collate([sample] if loader.batched else sample)
    for _, tensor in batches.tensors(batch):
        if tensor.is_floating_point() and not finite(tensor):
            origin = tracer.origin(tensor)
            if not origin.stored and not origin.deliberate:
                fault = origin.fault(Fault("", ""))
                return dataclasses.replace(
                    fault, problem=f"While the sample was loaded, {fault.problem}", values=None, bad=None
                )
    return made[0] if made else None


def first_breach(contract: Contract, batch: Any, stage: str, dataloader: int = 0) -> Fault | None:
    for check in contract.checks(batch, stage, dataloader):
        if isinstance(check, Fault):
            return check
        if not check.passes():
            return check.fault(RULES["contract"], check.bad())
    return None


def with_contract_samples(
    trainer: Any, contract: Contract, fault: Fault, record: Record, control: Record | None, naming: Naming
) -> None:
    """Add the samples to a broken contract. That takes the transfer hooks, but not the step."""
    dice = Dice(trainer.strategy.root_device)

    def shows(other: Record) -> bool:
        if record.before_transfer is not None:
            dice.restore(record.before_transfer)
        again = first_breach(
            contract,
            _lightning.transferred(trainer, batches.cloned(other.batch), record.dataloader),
            record.stage,
            record.dataloader,
        )
        return again is not None and again.topic == fault.topic

    with dice.forked():
        blame(fault, record, shows, control, fault.bad is not None and len(record.sources) < 2, naming, resize=False)


def update_fault(module: nn.Module, snapshots: Snapshots, undo: bool, fresh_optimizer: Any = None) -> Fault | None:
    """The fault of an update that has spoiled weights.

    Args:
        undo: Put the snapshot back.
        fresh_optimizer: Has made its first step and no other, so that step can be repeated exactly.
    """
    names = snapshots.spoiled()
    if not names:
        return None
    fault = Fault(
        "nonfinite-update",
        f"An update left NaN or infinity in {counted(len(names), 'parameter')}: {listed(names, 2)}.",
        in_code=True,
    )
    fault.site = Site.of_function(_torch.uncompiled(module.configure_optimizers), "(self.")
    if dict(module.named_parameters())[names[0]].dtype is torch.float16:
        fault.advice = (
            "Likely cause: the weights are float16, in which an epsilon of 1e-8 is 0. Use mixed precision, or eps=1e-4."
        )
    else:
        fault.advice = "Look at the learning rate, the optimizer's epsilon, and any code that changes weights."
    if not undo or not snapshots.tensors:
        fault.data = "The weights are spoiled. Go on from a checkpoint."
        return fault
    snapshots.restore()
    fault.data = f"The weights were put back to those of step {snapshots.step}."
    if fresh_optimizer is None:
        fault.data += " The optimizer's state was not."
    else:
        fault.problem = lines(fault.problem, _first_update(fresh_optimizer, snapshots))
    return fault


def _first_update(optimizer: Any, snapshots: Snapshots) -> str:
    """Repeat it under the tracer, to see which of its operations spoils the weights."""
    parameters = [*group["params"] for group in optimizer.param_groups]
    try:
        optimizer.state.clear()
        with Tracer() as tracer, torch.no_grad():
            optimizer.step()
        origins = (tracer.origin(parameter) for parameter in parameters if not finite(parameter))
        return next((f"In {type(optimizer).__name__}, {origin.fault(Fault('', '')).problem}" for origin in origins), "")
    except Exception:  # It may need its closure.
        return ""
    finally:
        snapshots.restore()
        optimizer.state.clear()
