"""The watcher as a rerun uses it: every rule, judged at once, with the module's name."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard import _torch, batches, devices
from lightning_guard.finding import ERROR, Fault, lines
from lightning_guard.policy import WARN, Policy
from lightning_guard.rules import RULES, Call, Check, Rule
from lightning_guard.sites import Site, error_stack, live_stack
from lightning_guard.watch import Watcher
from lightning_guard.wording import summary


class Halt(BaseException):
    """Ends a rerun at its fault, past the user's `except Exception`."""


class Modules:
    """Knows the modules of a model by name."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(child): name.replace("._orig_mod", "") for name, child in model.named_modules()}

    def site(self, stack: Iterable[tuple[FrameType, int]]) -> Site:
        frames = list(stack)
        call = _torch.module_call(frames)
        if (
            call is None
            or isinstance(call[0], nn.parallel.DistributedDataParallel)
            or self._names.get(id(call[0])) == ""
        ):
            return Site.of(frames)
        name, kind = self._names.get(id(call[0])), type(call[0]).__name__
        return Site.of(frames, f"{name} ({kind})" if name else kind)

    def error_fault(self, error: BaseException) -> Fault:
        """What an exception and its traceback show, without running anything."""
        stack = error_stack(error)
        fault = Fault("step-error", summary(error), site=self.site(stack), survivable=False)
        if fault.site and fault.site.module and (call := _torch.module_call(stack)):
            module, (args, kwargs) = call
            given = {**dict(enumerate(args or ())), **(kwargs or {})}
            layer = f"{type(module).__name__}({module.extra_repr()[:100]})"
            shapes = batches.shapes(next(iter(given.values())) if len(given) == 1 else given)
            fault.problem = lines(fault.problem, f"{layer} got {shapes}." * bool(shapes))
            empty = [tensor for _, tensor in batches.tensors(given) if not tensor.is_nested and not tensor.numel()]
            if empty and isinstance(error, (RuntimeError, ValueError, IndexError)):
                fault.rule, fault.values = "empty-axis", empty[0]
                fault.problem = lines(
                    f"{layer} got an input whose axis {empty[0].shape.index(0)} is empty: {shapes}.", summary(error)
                )
                fault.advice = (
                    "Filter out or pad samples that are too short to leave anything, "
                    "and guard against empty selections."
                )
        return fault


class Lens(Watcher):
    """Halts at the first fault that would stop a run, or that breaks the rule `sought`."""

    def __init__(self, policy: Policy, device: torch.device, modules: Modules) -> None:
        super().__init__(policy, device, prevent=True)
        self.deferred, self._modules = False, modules
        self.reset(None)

    def reset(self, sought: str | None) -> None:
        self.sought = sought
        self.halted: Fault | None = None
        self.refused: Fault | None = None  # The last call that was left to raise by itself, as the user may catch that.
        self.explanations: dict[Site, Fault] = {}
        self.warnings: list[Fault] = []

    def chosen_rules(self) -> Iterable[Rule]:
        return (rule for rule in RULES.values() if rule.explains or rule.name in self.policy.rules)

    def intercepted(self, keyset: Any) -> bool:
        return False

    def site(self) -> Site:
        return self._modules.site(live_stack())

    def judge(
        self,
        rule: Rule,
        check: Check,
        call: Call | None = None,
        site: Site | None = None,
        weights: Tensor | None = None,
    ) -> None:
        if rule.explains:
            if not check.passes():
                self.explanations[self.site()] = check.fault(rule, check.bad())
        elif call is not None and call.op in rule.asserts and not devices.asynchronous(check.values.device):
            if not check.passes() and (self.refused is None or self.refused.site != self.site()):
                self.refused = check.fault(rule, check.bad())
                self.refused.site, self.refused.survivable = self.site(), False
        else:
            super().judge(rule, check, call, site, weights)

    def found(self, fault: Fault, site: Site) -> None:
        fault.site = site
        stops = fault.severity == ERROR and (self.policy.action(fault) != WARN or not fault.survivable)
        if stops or fault.rule == self.sought:
            self.halted = fault
            raise Halt
        self.warnings.append(fault)
