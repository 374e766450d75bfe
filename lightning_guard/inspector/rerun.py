"""Runs a recorded step again, eagerly and on this rank alone, and leaves no trace of it."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_guard import _lightning, _torch, batches
from lightning_guard.finding import WARNING, Fault, lines
from lightning_guard.inspector.lens import Halt, Lens, Modules
from lightning_guard.inspector.tracer import CollectiveError, Origin, Tracer, finite
from lightning_guard.patching import replaced
from lightning_guard.policy import Policy
from lightning_guard.record import Record, named_tensors
from lightning_guard.rules import structure
from lightning_guard.state import Dice, Journal, attribute_state, running_variances, tensor_state, values_of
from lightning_guard.watch import paused

_CONTEXTS = {"train": "train", "sanity_check": "val", "validate": "val", "test": "test", "predict": "predict"}


def loss_of(output: Any) -> Tensor | None:
    """The loss in what a step returns."""
    loss = output.get("loss") if isinstance(output, dict) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point() else None


def _nonfinite_offender(fault: Fault) -> Tensor | None:
    """The argument that broke a rule, if it did so only by NaN or infinities."""
    values, bad = fault.values, fault.bad
    if values is None or bad is None or bad.shape != values.shape:
        return None
    return None if values[bad].isfinite().any() else values


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Rerun:
    """Within `with`, `attempt` runs a step from the state that the original started in.

    Args:
        journal: Marked at the start of the original step.
        updates: Let optimizers step. Only a replay, which has a process of its own, does.
    """

    def __init__(self, trainer: Any, policy: Policy, journal: Journal | None = None, updates: bool = False) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.device: torch.device = trainer.strategy.root_device
        self.modules = Modules(self.module)
        self.lens = Lens(policy, self.device, self.modules)
        self.parameters: Sequence[Tensor] = list(self.module.parameters())  # Those whose gradients are judged.
        self.losses: list[Tensor] = []
        self.error: Exception | None = None
        self.halt: Halt | None = None
        self.origin: Origin | None = None
        self.batch: Any = None  # As the step of the last attempt received it.
        self._journal, self._updates, self._dice = journal, updates, Dice(self.device)
        self._variances = running_variances(self.module)
        self._tracer: Tracer | None = None
        self._symptom: Fault | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker may get the Trainer along with a dataset, and with it the methods that stand in here."""
        return {}

    def __enter__(self) -> Rerun:
        with ExitStack() as stack:
            for context in (
                paused(),
                self._dice.forked(),
                self._alone(),
                _torch.eager(),
                self._gradients_aside(),
                warnings.catch_warnings(),
            ):
                stack.enter_context(context)
            warnings.simplefilter("ignore")
            stack.callback(self.lens.close)
            stack.enter_context(self.lens.watching_metrics(self.module))
            self._now = Journal(self.trainer, results=True)
            self._now.mark()
            self._reset_attributes = attribute_state(self.module)
            if not self._updates:
                stack.callback(tensor_state(tensor for _, tensor in named_tensors(self.module)))
            stack.callback(self._now.roll_back)
            stack.callback(self._reset_attributes)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """No collective, no log, and no optimizer or scheduler that moves."""
        trainer = self.trainer
        changes: list[tuple[Any, str, Any]] = [(trainer.strategy, "backward", self._backward)]
        # SyncBatchNorm, torchmetrics and Lightning all work locally when there is no process group.
        changes.append((torch.distributed, "is_initialized", lambda: False))
        for child in self.module.modules():
            if hasattr(child, "log_dict"):
                changes += [(child, "log", self._log), (child, "log_dict", self._log_dict)]
        changes += [
            (*hook, _nothing)
            for o in _lightning.lightning_optimizers(trainer)
            for hook in _lightning.step_counter_hooks(o)
        ]
        changes += [(config.scheduler, "step", _nothing) for config in trainer.lr_scheduler_configs]
        changes.append((trainer.precision_plugin, "optimizer_step", self._update))
        if not self._updates:
            changes += [(optimizer, "step", _nothing) for optimizer in trainer.optimizers]
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(replaced(*change))
            yield

    @contextmanager
    def _gradients_aside(self) -> Iterator[None]:
        before = [(p, p.grad, p.requires_grad) for p in self.module.parameters()]
        toggled = _lightning.toggled_off(self.module)
        self._trainable = [(p, toggled.get(p, flag)) for p, _, flag in before]
        try:
            yield
        finally:
            for parameter, gradient, flag in before:
                parameter.grad, parameter.requires_grad = gradient, flag

    def attempt(self, record: Record, symptom: Fault | None, trace: bool = True, fresh: bool = True) -> Fault | None:
        """Run one batch. Returns the first fault that stops it, or that shows the symptom.

        Args:
            symptom: None accepts any fault.
            trace: Follow NaN and infinities to their origin.
            fresh: Start from the original's state, rather than go on from the last attempt.
        """
        if fresh:
            self._reset_attributes()
            self._now.roll_back()
            if self._journal is not None:
                self._journal.roll_back()
            for parameter, flag in self._trainable:
                parameter.grad, parameter.requires_grad = None, flag
        self._symptom, self.losses, self.error, self.halt, self.origin = symptom, [], None, None, None
        # The tracer is also what keeps the step out of collectives.
        self._tracer = Tracer(self.lens.site) if trace or self.trainer.world_size > 1 else None
        self.lens.reset(symptom.rule if symptom else None)
        self.lens.start()
        try:
            with self._tracer or nullcontext(), torch.set_grad_enabled(record.stage == "train"):
                self._play(record)
        except Halt as halt:
            self.halt = halt
        except CollectiveError:
            return None
        except Exception as error:
            self.error = error
        finally:
            self.lens.stop()
        return self._explained()

    def _play(self, record: Record) -> None:
        self._name_tensors(record.batch)
        batch = batches.cloned(record.batch)
        if record.before_transfer is not None:
            self._dice.restore(record.before_transfer)
        self.batch = _lightning.transferred(self.trainer, batch, record.dataloader)
        self._name_tensors(self.batch)
        if record.before_step is not None:
            self._dice.restore(record.before_step)
        with getattr(self.trainer.precision_plugin, f"{_CONTEXTS[record.stage]}_step_context")():
            output = getattr(self.module, _lightning.STEP_HOOKS[record.stage])(self.batch, *record.arguments)
        if (loss := loss_of(output)) is not None and record.stage != "predict":
            if record.stage == "train" and self.module.automatic_optimization:
                self._backward(loss)
            else:
                self.losses.append(loss.detach())
        if self._seeks("nonfinite-loss", "nonfinite-buffer"):
            self._halt_unless_finite(self.losses, Fault("nonfinite-loss", "The loss is not finite.", severity=WARNING))
        if self._seeks("nonfinite-buffer"):
            self._halt_unless_finite(
                values_of(self._variances), Fault("nonfinite-buffer", "The step spoils running statistics.")
            )

    def _name_tensors(self, batch: Any) -> None:
        if self._tracer is not None:
            for name, tensor in named_tensors(self.module):
                self._tracer.name(f"the model's {name!r}", tensor)
            for path, tensor in batches.tensors(batch):
                self._tracer.name(batches.field_name(path), tensor)

    def update(self) -> Fault | None:
        """Step the optimizer on the gradients of the last attempt."""
        try:
            self.trainer.optimizers[0].step()
            spoiled = not all(map(finite, self.parameters))
        except Exception as error:
            self.error = error
            return self.modules.error_fault(error)
        return (
            Fault("nonfinite-update", "The optimizer made weights NaN or infinite from finite gradients.", in_code=True)
            if spoiled
            else None
        )

    # What stands in for the Trainer

    def _log(self, name: str, value: Any, *_: Any, **__: Any) -> None:
        if _lightning.names_a_loss(name) and not self.trainer.training and (loss := loss_of(value)) is not None:
            self.losses.append(loss.detach())

    def _log_dict(self, dictionary: Any, *_: Any, **__: Any) -> None:
        for name, value in dictionary.items():
            self._log(name, value)

    def _update(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        result = closure()
        optimizer.step(**kwargs)
        return result

    def _backward(self, loss: Tensor, _optimizer: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        self.losses.append(loss.detach())
        if self._symptom is not None and self._symptom.rule == "broadcast" and self._tracer is not None:
            for node, fault in structure.columns_minus_rows(loss):
                self.lens.found(fault, self._tracer.forward_sites[_torch.node_number(node)])
        self.module.backward(loss, *args, **kwargs)
        if self._seeks("nonfinite-gradient"):
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            if not all(map(finite, gradients)):
                self._halt_unless_finite([loss, *gradients], Fault("nonfinite-gradient", "A gradient is not finite."))
        return loss

    # What came of it

    def _seeks(self, *rules: str) -> bool:
        return self._symptom is None or self._symptom.rule in rules

    def _halt_unless_finite(self, tensors: Sequence[Tensor], default: Fault) -> None:
        for tensor in tensors:
            if not finite(tensor):
                self.lens.halted = dataclasses.replace(self._symptom or default)
                self.origin = self._tracer.origin(tensor) if self._tracer else None
                raise Halt

    def _explained(self) -> Fault | None:
        fault, lens, tracer = self.lens.halted, self.lens, self._tracer
        if fault is None and self.error is not None:
            fault = self.modules.error_fault(self.error)
            assert fault.site is not None
            if lens.refused and lens.refused.site and lens.refused.site.frames == fault.site.frames:
                fault = lens.refused
            elif tracer is not None:
                self.origin = tracer.recent()
                if fault.site and not fault.site.frames and tracer.failed_at is not None:
                    fault.site, fault.problem = (
                        tracer.failed_at,
                        lines(fault.problem, "It was raised in the backward pass of this line."),
                    )
        if fault is None:
            return None
        if tracer is not None and self.origin is None and (values := _nonfinite_offender(fault)) is not None:
            self.origin = tracer.origin(values, fault.site)
            fault.problem = fault.problem.splitlines()[0] + (f" ({fault.site.location})" if fault.site else "")
        if self.origin is not None:
            symptom, fault = fault, self.origin.fault(fault)
            if fault.site and (better := lens.explanations.get(fault.site)):
                fault = dataclasses.replace(
                    fault,
                    rule=better.rule,
                    problem=lines(symptom.problem, better.problem),
                    advice=better.advice,
                    values=better.values,
                    bad=better.bad,
                )
        fault.reproduced = True
        return fault
