"""From the loss to the update: gradients are judged last, after the user's hooks have had their chance to mend them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_guard import _lightning, _torch, devices
from lightning_guard.callbacks.lane import Lane
from lightning_guard.callbacks.settings import Settings
from lightning_guard.callbacks.triage import Triage
from lightning_guard.finding import Fault
from lightning_guard.inspector.rerun import loss_of
from lightning_guard.patching import wrapped
from lightning_guard.rules import RULES, Check, structure
from lightning_guard.sites import NOWHERE
from lightning_guard.state import running_variances, values_of
from lightning_guard.watch import Watcher
from lightning_guard.wording import counted, listed, number

_COLLAPSED = 1e-4  # A GradScaler gets here from its usual start after 30 skips in a row.


class _Drop(BaseException):
    """Leaves an optimizer's step after its closure, before it has changed anything."""


class Updates:
    def __init__(self, trainer: Any, settings: Settings, watcher: Watcher, triage: Triage, lane: Lane) -> None:
        self._trainer, self._watcher, self._triage, self._lane = trainer, watcher, triage, lane
        self._module, self._device, self._rules = trainer.lightning_module, watcher.device, settings.policy.rules
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._distributed = trainer.world_size > 1
        self._votes = self._distributed and settings.policy.skips
        self._checks_gradients = "nonfinite-gradient" in self._rules
        self._variances = running_variances(self._module) if "nonfinite-buffer" in self._rules else []
        self._found: list[Fault] = []
        self._unseen = len(trainer.optimizers) * ("broadcast" in self._rules)  # Losses whose graph is yet to be read.
        self._unverified: set[int] = set()  # Optimizers that have not stepped in this run.
        self._stepping = False
        self.attempted = False  # An optimizer was asked to step in this batch.

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, precision = self._trainer, self._trainer.precision_plugin
        with ExitStack() as stack:
            stack.enter_context(wrapped(precision, "backward", self._backward))
            if _lightning.hides_gradients(trainer):
                self._triage.reporter.remark(
                    f"{type(trainer.strategy).__name__} hides the gradients, so they are not checked and no step "
                    "can be skipped."
                )
            else:
                stack.enter_context(wrapped(precision, "optimizer_step", self._optimizer_step))
                stack.enter_context(_lightning.gradients_ready_wrapped(trainer, self._gradients_ready))
                for optimizer in (
                    () if self._module.automatic_optimization else filter(_torch.takes_hooks, trainer.optimizers)
                ):
                    stack.callback(optimizer.register_step_pre_hook(self._before_bare_step).remove)
            yield

    # Losses

    def check_loss(self, loss: Tensor | None, before: Tensor | None = None) -> None:
        """`before` is what a running total was before this step, which is not to blame for an earlier NaN."""
        if loss is not None and (self._watcher.deferred or not math.isfinite(loss.item())):
            value = loss.detach()
            check = Check(
                value,
                lambda: (value - value).isnan() if before is None else ~value.isfinite() & before.isfinite(),
                lambda _: (f"The loss is {number(value.sum().item()).replace('nan', 'NaN')}.", ""),
            )
            self._watcher.judge(RULES["nonfinite-loss"], check, site=NOWHERE)

    def _backward(self, backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        watcher = self._watcher
        if "nonfinite-loss" in self._rules:
            self.check_loss(loss_of(loss))
        if self._unseen:
            self._unseen -= 1
            self._found += [fault for _, fault in structure.columns_minus_rows(loss)]
        if self._distributed and not self._votes:
            loss = watcher.poisoned(loss)
        if watcher.deferred:
            watcher.send()
        backward(loss, *args, **kwargs)
        if watcher.deferred or watcher.faults:
            for fault in watcher.take():  # The device is busy with the backward pass meanwhile.
                self._found += self._after_bad_loss(fault) if fault.rule == "nonfinite-loss" else [fault]

    def _after_bad_loss(self, fault: Fault) -> list[Fault]:
        """Gradients that are spoiled too are judged later, unless a GradScaler will pass over them in silence."""
        if spoiled := self._spoiled_buffers(f"{fault.problem[:-1]}, and the step"):
            return spoiled
        gradients = [p.grad for p in self._module.parameters() if p.grad is not None]
        return [fault] if self._scaler is not None or devices.all_finite(gradients, self._device) else []

    def _spoiled_buffers(self, subject: str = "The step") -> list[Fault]:
        assert self._lane.journal is not None
        spoiled = {id(buffer) for buffer in self._lane.journal.spoiled()}
        names = [name for name, buffer in self._module.named_buffers() if id(buffer) in spoiled]
        return [Fault("nonfinite-buffer", f"{subject} spoiled {listed(names, 2)}.")] if names else []

    def faults(self) -> list[Fault]:
        """All that has been found since the last call."""
        found, self._found = self._found, []
        if self._watcher.deferred or self._watcher.faults:
            found += self._watcher.take()
        return found

    # Gradients

    def _optimizer_step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        first = id(optimizer) in self._unverified
        stateless = first and not optimizer.state
        self._stepping = True
        try:
            result = step(optimizer, *args, **kwargs)
        except _Drop:
            return self.forget(optimizer)
        finally:
            self._stepping = False
        self._lane.updated.append(id(optimizer))
        if first:
            self._unverified.discard(id(optimizer))
            self.verify_weights(optimizer if stateless else None)
        return result

    def _gradients_ready(self, hooks: Callable[..., None], model: Any, optimizer: Any) -> None:
        hooks(model, optimizer)
        if self._drops(optimizer):
            raise _Drop

    def _before_bare_step(self, optimizer: Any, *_: Any) -> None:
        """For an optimizer that is stepped past Lightning. Without gradients it does nothing."""
        if self._stepping or self._triage.inquiry.busy:
            return
        if self._drops(optimizer):
            self.forget(optimizer)
        else:
            self._lane.updated.append(id(optimizer))

    def _drops(self, optimizer: Any) -> bool:
        self.attempted = True
        triage, lane, faults = self._triage, self._lane, self.faults()
        shared = None
        if self._checks_gradients and not lane.dropped:
            gradients = [g for group in optimizer.param_groups for p in group["params"] if (g := p.grad) is not None]
            variances = values_of(self._variances) if self._variances else []
            if not devices.all_finite(gradients + variances, self._device):
                stops = self._scaler is None or self._scaler.get_scale() < _COLLAPSED
                if stops and not (variances and devices.all_finite(gradients, self._device)):
                    shared = self._gradient_fault(optimizer)
                    faults = [fault for fault in faults if fault.rule not in ("nonfinite-loss", "nonfinite-buffer")]
                    faults.append(shared)
                elif variances and all(fault.rule != "nonfinite-buffer" for fault in faults):
                    faults += self._spoiled_buffers()
            for group in optimizer.param_groups:
                if type(lr := group.get("lr")) is float and not math.isfinite(lr):
                    problem = "The learning rate is not finite."
                    faults.append(Fault("nonfinite-update", problem, "Look at the scheduler.", in_code=True))
        if faults:
            triage.settle(faults, optimizer)
        if self._votes or triage.unexplained is not None:
            triage.agree(self._votes, explained=shared is not None and triage.unexplained is None)
        return lane.dropped

    def _gradient_fault(self, optimizer: Any) -> Fault:
        owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
        gradients = (
            (name, p.grad) for name, p in self._module.named_parameters() if id(p) in owned and p.grad is not None
        )
        names = [name for name, gradient in gradients if not _torch.dense_part(gradient).isfinite().all()]
        problem = f"Gradients are not finite in {counted(len(names), 'parameter')}: {listed(names, 1)}."
        if self._scaler is not None:
            problem += (
                f" The GradScaler skips step after step, and its scale is down to {number(self._scaler.get_scale())}."
            )
        return Fault("nonfinite-gradient", problem)

    def forget(self, optimizer: Any) -> None:
        """Leave an optimizer as if its step had taken place without effect."""
        optimizer.zero_grad(set_to_none=True)
        _torch.count_as_stepped(optimizer)
        if self._scaler is not None:
            _torch.forget_step(self._scaler, optimizer)

    # Weights

    def before_first_step(self) -> None:
        if (snapshots := self._triage.inquiry.snapshots) is not None:
            snapshots.take(self._trainer.global_step)
            self._unverified = {id(optimizer) for optimizer in self._trainer.optimizers}

    def after_step(self) -> None:
        self.attempted = False
        snapshots = self._triage.inquiry.snapshots
        if snapshots is None or self._lane.open:
            return
        if (now := time.monotonic()) > snapshots.due:
            self.verify_weights()
            snapshots.take(self._trainer.global_step, since=now)
        elif self._trainer.is_last_batch:  # A checkpoint may follow.
            self.verify_weights()

    def verify_weights(self, fresh_optimizer: torch.optim.Optimizer | None = None) -> None:
        """Reading all weights after every update would double the guard's cost, and the next loss shows them anyway."""
        if fault := self._triage.inquiry.spoiled_weights(fresh_optimizer):
            self._triage.settle([fault])
