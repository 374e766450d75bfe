"""Follows each NaN and infinity from where it is born, so that the one that did harm can be traced back."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_guard import _torch, devices
from lightning_guard.finding import Fault, lines
from lightning_guard.rules import nonfinite
from lightning_guard.sites import Site
from lightning_guard.wording import described

_RECENT = 25  # Operations between a look at a NaN and the exception that it leads to.


class CollectiveError(BaseException):
    """The step needs the other ranks, which are not running it again."""


@dataclass
class Origin:
    problem: str
    advice: str
    site: Site | None
    values: Tensor
    bad: Tensor
    rule: str | None = None
    parent: Origin | None = (
        None  # The infinity that a NaN was made from, or what a gradient took from the forward pass.
    )
    deliberate: bool = False
    in_backward: bool = False
    stored: bool = False  # No operation that was traced made it.
    in_batch: bool = False

    def fault(self, symptom: Fault) -> Fault:
        """The symptom, told from its root."""
        root, notes = self, []
        if self.parent is not None:
            place = self.parent.site and self.parent.site.location
            if self.in_backward:
                notes = [
                    f"{self.parent.problem.splitlines()[0]}"
                    + (f" ({place})" if place and self.parent.site != self.site else "")
                ]
            elif self.parent.deliberate:
                notes = [f"The infinity was set at {place}."] * bool(place and self.parent.site != self.site)
            else:
                root = self.parent
                notes = (
                    [f"It became NaN at {self.site.location}."]
                    if self.site and self.site.location and self.site != root.site
                    else []
                )
        source = self.parent if self.in_backward and self.parent else root
        return Fault(
            root.rule or symptom.rule,
            lines(symptom.problem, root.problem, *notes),
            root.advice,
            symptom.severity,
            root.site or symptom.site,
            source.values,
            source.bad,
            survivable=symptom.survivable,
            symptom=symptom.rule,
        )


def _floats(values: Any) -> list[Tensor]:
    leaves = (leaf for leaf in _torch.tree_leaves(values) if isinstance(leaf, Tensor))
    dense = (leaf for leaf in leaves if not leaf.is_nested and not leaf.is_meta)
    return [_torch.dense_part(t) for t in dense if (t.is_floating_point() or t.is_complex()) and t.element_size() > 1]


def finite(tensor: Tensor) -> bool:
    return devices.all_finite([tensor.detach()], torch.device("cpu"))


class Tracer(_torch.DispatchMode):
    """Marks the storage of every tensor that is not finite with its `Origin`.

    A mark passes from inputs to outputs and ends where the values are masked out. So deliberate infinities, and NaN
    that is selected away, are never blamed for another.
    """

    def __init__(self, here: Callable[[], Site] = Site.here) -> None:
        super().__init__()
        self._here = here
        self._marks: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self.names: dict[int, str] = {}  # Of tensors from before the step, by the address of their storage.
        self.forward_sites: dict[int, Site] = {}
        self.failed_at: Site | None = None
        self._count, self._looked_at = 0, (-_RECENT, None)  # type: int, tuple[int, Origin | None]

    def name(self, name: str, tensor: Tensor) -> None:
        for values in _floats(tensor):
            self.names[values.untyped_storage().data_ptr()] = name

    def origin(self, tensor: Tensor, site: Site | None = None) -> Origin:
        """Where the values of a tensor that is not finite came from."""
        values = _torch.dense_part(tensor).detach()
        if (known := self._marks.get(values.untyped_storage())) is not None:
            return known
        name, kind, bad = (
            self.names.get(values.untyped_storage().data_ptr()),
            nonfinite.kind(values),
            ~values.isfinite(),
        )
        in_batch = name is not None and "batch" in name.split()
        subject = name[0].upper() + name[1:] if name else "A tensor from outside torch's operations"
        return Origin(
            f"{subject} holds {kind} in {int(bad.sum())} of {bad.numel()} values: {described(values)}.",
            "Mend or drop the sample. If the value marks something missing, replace it before it is used."
            if in_batch
            else "It was there before this step. Look at the checkpoint, the initialisation or whatever wrote it last.",
            site,
            values,
            bad,
            deliberate=kind == "-inf" and not in_batch,
            stored=True,
            in_batch=in_batch,
        )

    def recent(self) -> Origin | None:
        """The origin of a NaN that the last few operations worked on."""
        count, origin = self._looked_at
        return origin if self._count - count < _RECENT else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise CollectiveError
        name = _torch.op_name(op)
        # A checkpointed block is computed again inside the backward pass, with gradients on.
        node = None if torch.is_grad_enabled() else _torch.running_node()
        if node is None:
            site: Site | None = self._here()
            self.forward_sites.setdefault(_torch.newest_node(), site)  # type: ignore[arg-type]
        else:
            site = self.forward_sites.get(_torch.node_number(node))
        if op.is_view or "empty" in name or name in ("resize_", "set_"):
            return op(*args, **kwargs)
        self._count += 1
        written = _floats(_torch.written_by(op, args, kwargs))
        inputs = _floats((args, {key: value for key, value in kwargs.items() if key != "out"}))
        # The schema does not tell that these are written.
        statistics = (
            _floats([a for key, a in zip(_torch.parameters_of(op), args, strict=False) if key == "running_var"])
            if "batch_norm" in name and not node
            else []
        )
        overwritten = {id(t): t.clone() for t in written + statistics}
        if name in ("copy_", "fill_"):
            inputs = inputs[1:]
        try:
            result = op(*args, **kwargs)
        except Exception:
            self.failed_at = site
            raise
        carriers = None
        for output in (written or _floats(result)) + statistics:
            if not finite(output):
                before = [overwritten.get(id(t), t) for t in inputs]
                carriers = carriers or [
                    (old, self.origin(t, site)) for t, old in zip(inputs, before, strict=True) if not finite(old)
                ]
                constant = any(isinstance(a, float) and not math.isfinite(a) for a in (*args, *kwargs.values()))
                origin = (
                    _in_backward(node.name(), output, carriers, site)
                    if node
                    else _in_forward(name, before, output, carriers, site, constant and "norm" not in name)
                )
                self._marks[output.untyped_storage()] = origin
            elif output.nbytes == output.untyped_storage().nbytes():
                self._marks.pop(output.untyped_storage(), None)
        for values in inputs:
            known = values.untyped_storage() in self._marks or values.untyped_storage().data_ptr() in self.names
            if known and name in ("isnan", "isfinite", "eq", "ne", "ge", "gt", "le", "lt") and values.isnan().any():
                self._looked_at = self._count, self.origin(values, site)
        return result


Carriers = list[tuple[Tensor, Origin]]


def _likeliest(carriers: Carriers, output: Tensor) -> Origin:
    """Of several inputs that are not finite, one that is so in the same places as the output, and not on purpose."""

    def doubt(carrier: tuple[Tensor, Origin]) -> tuple[bool, bool]:
        values, origin = carrier
        values = values.to(output.device)
        elsewhere = values.shape == output.shape and not (~values.isfinite() & ~output.isfinite()).any()
        return elsewhere, origin.deliberate

    return min(carriers, key=doubt)[1]


def _in_forward(
    op: str, inputs: list[Tensor], output: Tensor, carriers: Carriers, site: Site | None, constant: bool
) -> Origin:
    kind = nonfinite.kind(output)
    alike = [c for c in carriers if (c[0].isnan() if kind == "NaN" else c[0].isinf()).any()]
    if alike:
        return _likeliest(alike, output)
    bad = output.isnan() if kind == "NaN" else ~output.isfinite()
    if constant:
        advice = "Use a large finite value instead, or keep these positions out of the loss."
        return Origin(
            f"{op} set {int(bad.sum())} of {bad.numel()} values to {kind}.", advice, site, output, bad, deliberate=True
        )
    problem, advice, rule = nonfinite.birth(op, inputs, output)
    parent = _likeliest(carriers, output) if carriers else None
    return Origin(problem, advice, site, inputs[0] if inputs else output, bad, rule, parent)


def _in_backward(node: str, output: Tensor, carriers: Carriers, site: Site | None) -> Origin:
    if passed_on := [carrier for carrier in carriers if carrier[1].in_backward]:
        return _likeliest(passed_on, output)
    bad = ~output.isfinite()
    if not carriers:
        return Origin(*nonfinite.derivative(node, output), site, output, bad, in_backward=True)
    problem = (
        f"The gradient of {nonfinite.operation_of(node)} is {nonfinite.kind(output)}, "
        "from values of its forward pass that the loss leaves out."
    )
    return Origin(
        problem, nonfinite.MASK_FIRST, site, output, bad, parent=_likeliest(carriers, output), in_backward=True
    )
