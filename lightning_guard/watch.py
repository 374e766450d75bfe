"""The watcher: a kernel in front of each operation that a rule names, and nothing in front of the others."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_guard import _torch, devices
from lightning_guard.finding import ERROR, Fault
from lightning_guard.patching import Shared, replaced
from lightning_guard.policy import RAISE, Policy
from lightning_guard.rules import Call, Check, Rule
from lightning_guard.sites import Site

_ACTIVATIONS = ("sigmoid", "_softmax")
_MOST_SEEN = 10_000


class _Current(threading.local):
    watcher: Watcher | None = None


_current = _Current()
# A GPU's backward pass runs in a thread of its own, and recomputes checkpointed blocks there.
_in_backward: list[Watcher] = []


@cache
def _kernel(op: Any, key: str) -> Shared:
    name, defaults = _torch.op_name(op), _torch.parameters_of(op)

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            watcher = _current.watcher
            if watcher is None and _in_backward and _torch.in_backward():
                watcher = _in_backward[-1]
            if watcher is None or watcher.busy:
                return original(keyset, *args, **kwargs)
            known = watcher.knows(name, args)
            if not known and not watcher.wants(name, keyset):
                return original(keyset, *args, **kwargs)
            watcher.busy = True  # Neither the checks' operations nor the parts of this one are looked at.
            try:
                if known:
                    return original(keyset, *args, **kwargs)
                call = Call(defaults)
                call.update(zip(defaults, args, strict=False), **kwargs)
                call.op = name
                afterwards = watcher.before(call)
                if "mended" in call:
                    args = tuple(call[argument] for argument, _ in zip(defaults, args, strict=False))
                result = original(keyset, *args, **kwargs)
                for finish in afterwards:
                    finish(result)
                return result
            finally:
                watcher.busy = False

        return kernel

    return Shared(partial(_torch.kernel_installed, op, key, make))


class _Verdict(NamedTuple):
    rule: Rule
    check: Check
    site: Site
    failed: Tensor
    weights: Tensor | None


class Watcher:
    """Checks the watched operations that one thread runs between `start` and `stop`.

    It never raises into the user's code. Faults are collected by `take`. On an asynchronous device each check leaves
    its verdict there, and the kernel gets a harmless stand-in for the bad values.

    Args:
        prevent: Also check what would raise by itself on a CPU, and hand it a stand-in.
    """

    def __init__(self, policy: Policy, device: torch.device, prevent: bool = False) -> None:
        self.policy, self.device = policy, device
        self.deferred = devices.asynchronous(device)
        self.prevent = prevent or self.deferred
        self._on_cuda = device.type == "cuda"
        self.busy = False
        self.waited = False  # For the device, since `start`.
        self.on_loss: Callable[[Call], None] | None = None
        self._rules: dict[str, list[Rule]] = {}
        for rule in self.chosen_rules():
            for op in (*rule.silent, *(rule.asserts if self.prevent or rule.part == "LossGuard" else ())):
                wanted = self.prevent or op in rule.silent
                self._rules.setdefault(op, []).extend([rule] * wanted)
        self._by_code_alone = {
            op for op, rules in self._rules.items() if rules and all(rule.once or rule.soft_targets for rule in rules)
        }
        self._kernels, self._key = ExitStack(), ""
        self._outer: Watcher | None = None
        self.faults: list[Fault] = []
        self._verdicts: list[_Verdict] = []
        self._sent: list[tuple[list[_Verdict], Callable[[], list[bool]]]] = []
        self._seen: set[tuple[Any, ...]] = set()
        self._calls = 0
        self._activated: weakref.WeakKeyDictionary[Any, str] | None = None

    def chosen_rules(self) -> Iterable[Rule]:
        return (rule for rule in self.policy.rules.values() if not rule.explains)

    # Turning it on and off

    def start(self) -> None:
        key = "BackendSelect" if torch.is_inference_mode_enabled() else "Autograd"
        if key != self._key:
            self._kernels.close()
            self._kernels.enter_context(self._installed(name for name in self._rules if name != "Metric.update"))
            self._key = key
        self._outer, _current.watcher = _current.watcher, self
        self._calls, self.waited = 0, False
        if self.prevent:
            _in_backward.append(self)

    def stop(self) -> None:
        _current.watcher = self._outer
        if self.prevent:
            _in_backward.remove(self)

    def close(self) -> None:
        self._kernels.close()
        self._key = ""

    @contextmanager
    def _installed(self, names: Iterable[str]) -> Iterator[None]:
        key = _torch.dispatch_key(self.device)
        with ExitStack() as stack:
            for name in names:
                for op in _torch.overloads(name):
                    stack.enter_context(_kernel(op, key))
            yield

    @contextmanager
    def marking_activations(self) -> Iterator[None]:
        """Follow sigmoids and softmaxes, for a step that leaves no autograd graph to find them in."""
        self._activated = weakref.WeakKeyDictionary()
        self._seen.clear()
        try:
            with self._installed(_ACTIVATIONS):
                yield
        finally:
            self._activated = None

    # Checking

    def knows(self, op: str, args: Sequence[Any]) -> bool:
        """Whether this is a loss on integer labels that has been looked at before, with nothing left to check."""
        if op not in self._by_code_alone or self.on_loss is not None or args[1].is_floating_point():
            return False
        known = _place(op, self._calls + 1, args[0]) in self._seen
        self._calls += known
        return known

    def wants(self, op: str, keyset: Any) -> bool:
        if op not in self._rules and (self._activated is None or op not in _ACTIVATIONS):
            return False
        if self.intercepted(keyset) or _torch.is_tracing():
            return False
        if self._on_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return not (self.prevent and _torch.is_generated_call(sys._getframe(1).f_back))

    def intercepted(self, keyset: Any) -> bool:
        return _torch.is_intercepted(keyset)

    def before(self, call: Call) -> list[Callable[[Any], None]]:
        """Check a call and put stand-ins into it. Returns what is to be done with its result."""
        afterwards: list[Callable[[Any], None]] = []
        if call.op in _ACTIVATIONS:
            return [partial(self._mark, call.op.strip("_"))]
        self._calls += 1
        call["on_host"] = not self.deferred
        if self.on_loss is not None:
            self.on_loss(call)
        new = None
        for rule in self._rules[call.op]:
            assert rule.check is not None
            # Arguments that a rule cannot make sense of are for the operation itself to refuse.
            try:
                if rule.once and not (new := self._is_new(call) if new is None else new):
                    continue
                for check in rule.check(call):
                    if isinstance(check, Fault):
                        self.found(check, self.site())
                    elif check.if_used:
                        afterwards.append(partial(self._judge_in_backward, rule, check, self.site()))
                    else:
                        self.judge(rule, check, call)
            except RuntimeError, IndexError, TypeError, ValueError, AttributeError:
                continue
        return afterwards

    def _is_new(self, call: Call) -> bool:
        scores = call["log_probs" if call.op == "ctc_loss" else "self"]
        key = _place(call.op, self._calls, scores)
        if key in self._seen or len(self._seen) > _MOST_SEEN or not scores.numel():
            return False
        self._seen.add(key)
        if self._activated is not None:
            call["activation"] = self._activated.get(scores.untyped_storage())
        return True

    def _mark(self, activation: str, result: Tensor) -> None:
        if self._activated is not None and result.layout is torch.strided and not result.is_nested:
            self._activated[result.untyped_storage()] = activation

    def judge(
        self,
        rule: Rule,
        check: Check,
        call: Call | None = None,
        site: Site | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Decide a check now if its values are on the host, and otherwise queue the verdict."""
        later = self.deferred and devices.asynchronous(check.values.device)
        if not later and check.passes():
            return
        if not later and call is not None and self.deferred and call.op in rule.asserts:
            tensors = (value for value in call.values() if isinstance(value, Tensor))
            if not any(devices.asynchronous(tensor.device) for tensor in tensors):
                return  # It runs on the host and raises there, which the user's code may count on.
        site = site or self.site()
        if self.policy.exempt(rule.name, site):
            return
        bad = _weighted(check, weights)
        if later:
            self._verdicts.append(_Verdict(rule, check, site, bad.any() if bad.ndim else bad, weights))
        elif bad.any():
            self.found(_fault(rule, check, bad), site)
        if call is not None and check.slot is not None and check.mend is not None:
            name, *position = check.slot
            stand_in = check.mend(bad)
            call[name] = (
                [stand_in if i in position else old for i, old in enumerate(call[name])] if position else stand_in
            )
            call["mended"] = True

    def _judge_in_backward(self, rule: Rule, check: Check, site: Site, result: Tensor) -> None:
        def judge(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.judge(rule, check, site=site, weights=gradient)

        if result.requires_grad:
            result.register_hook(judge)

    def site(self) -> Site:
        return Site.here()

    def found(self, fault: Fault, site: Site) -> None:
        fault.site = site
        if len(self.faults) < 100:
            self.faults.append(fault)

    # Reading the verdicts

    def poisoned(self, loss: Tensor) -> Tensor:
        """The loss, or NaN if a fault or a queued verdict will stop this rank. DDP's all-reduce tells the others."""
        if any(not fault.survivable or self.policy.action(fault) == RAISE for fault in self.faults):
            return loss * torch.nan
        stops = [v.failed for v in self._verdicts if v.rule.severity == ERROR and (v.check.slot or self._stops(v))]
        return loss * torch.where(torch.stack(stops).any(), torch.nan, 1).to(loss.dtype) if stops else loss

    def _stops(self, verdict: _Verdict) -> bool:
        return self.policy.action(Fault(verdict.rule.name, "", site=verdict.site)) == RAISE

    def send(self) -> None:
        """Mark the point in the device's queue that `take` has to wait for."""
        if self._verdicts:
            verdicts, self._verdicts = self._verdicts, []
            self._sent.append((verdicts, devices.fetch(torch.stack([v.failed.to(self.device) for v in verdicts]))))

    def take(self) -> list[Fault]:
        """The faults since the last call. This waits for the device if verdicts are out."""
        if self.deferred:
            self.send()
            sent, self._sent = self._sent, []
            for verdicts, arrived in sent:
                self.waited = True
                for verdict, failed in zip(verdicts, arrived(), strict=True):
                    if failed:
                        self._explain(verdict)
        faults, self.faults = self.faults, []
        return faults

    def _explain(self, verdict: _Verdict) -> None:
        rule, check, site, _, weights = verdict
        with paused():
            bad = _weighted(check, weights)
            if bad.any():
                fault = _fault(rule, check, bad)
            else:
                problem = f"{rule.summary} The tensor has been changed in place since."
                fault = Fault(rule.name, problem, severity=rule.severity, survivable=check.slot is None)
        self.found(fault, site)

    # Metrics

    @contextmanager
    def watching_metrics(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for metric in module.modules() if "Metric.update" in self._rules else ():
                multiclass = any(base.__name__.startswith("Multiclass") for base in type(metric).__mro__)
                if multiclass and isinstance(metric, Metric):
                    stack.enter_context(replaced(metric, "update", _watched_update(metric, metric.update)))
            yield


def _place(op: str, number: int, scores: Tensor) -> tuple[Any, ...]:
    """Tells the losses of a step apart, more cheaply than their lines would."""
    return op, number, scores.ndim, type(scores.grad_fn)


def _watched_update(metric: Metric, update: Callable[..., None]) -> Callable[..., None]:
    def watched(*args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            _check_labels(metric, args[1] if len(args) > 1 else kwargs.get("target"))
        update(*args, **kwargs)

    _torch.never_compile(watched, callees=False)
    return watched


def _check_labels(metric: Metric, labels: Any) -> None:
    if (watcher := _current.watcher) is not None and isinstance(labels, Tensor):
        call = Call(metric=metric, target=labels)
        call.op = "Metric.update"
        with suppress(KeyError):
            watcher.before(call)


_torch.never_compile(_check_labels)


def _weighted(check: Check, gradient: Tensor | None) -> Tensor:
    """What breaks a check and, given the gradient of the operation's result, also matters to the loss."""
    bad = check.bad()
    if gradient is None:
        return bad
    used = gradient != 0
    return bad & (used if used.ndim == bad.ndim else used.unsqueeze(min(bad.ndim - 1, 1)))


def _fault(rule: Rule, check: Check, bad: Tensor) -> Fault:
    fault = check.fault(rule, bad)
    fault.survivable = check.slot is None
    return fault


@contextmanager
def paused() -> Iterator[None]:
    """Let the guard's own operations pass unwatched."""
    before, _current.watcher = _current.watcher, None
    try:
        yield
    finally:
        _current.watcher = before
