"""Mistakes in how a loss is wired up. They raise nothing, and the model trains badly."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_guard import _torch
from lightning_guard.finding import WARNING, Fault
from lightning_guard.rules.base import Call, Check, extremes, rule
from lightning_guard.rules.targets import NO_REDUCTION, class_dim, loss_name
from lightning_guard.sites import live_stack
from lightning_guard.wording import described, number

_KEEPS_VALUES = re.compile(
    r"(Unsafe)?View|Reshape|(Uns|S)queeze|Transpose|Permute|TBack|Select|Slice|Index(Back|Select)|MaskedSelect|Gather"
    r"|Clone|ToCopy|Expand|Alias|Clamp|Upsample|Split|Unbind"
)
_ACTIVATIONS = {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}
_ON_PURPOSE = re.compile("Unsqueeze|AccumulateGrad|Diag")
# Past these, a matrix of all pairs is an input of the model or a ranking loss, and no longer an error term.
_MIXES = re.compile(
    "Mm|Addmm|Bmm|Convolution|(Log)?Softmax|Logsumexp|Logcumsumexp|Exp|Relu|Clamp|Sigmoid|Softplus|Min|Max|Amin|Amax"
)
_TOLERANCE = 0.02


def _maker(node: Any) -> Any:
    """The autograd node that computed a tensor's values, past those that only moved them."""
    while node is not None and _KEEPS_VALUES.match(node.name()):
        node = node.next_functions[0][0]
    return node


def _factors(node: Any) -> list[Any]:
    """If a node is a product, the makers of those of its factors that have a gradient."""
    is_product = node is not None and node.name().startswith(("MulBackward", "NativeDropout"))
    return [_maker(source) for source, _ in node.next_functions if source is not None] if is_product else []


def _is_logarithm(node: Any) -> bool:
    return node is not None and node.name().startswith("Log")


def _activation(node: Any) -> str | None:
    return None if node is None else _ACTIVATIONS.get(node.name())


def _is_distribution(values: Tensor, dim: int) -> Tensor:
    slack = max(4 * torch.finfo(values.dtype).eps, 1e-4)
    return (values.amin() >= 0) & ((values.sum(dim, dtype=torch.float32) - 1).abs().amax() < slack)


@rule(
    "doubled-activation",
    "LossGuard",
    WARNING,
    once=True,
    silent="cross_entropy_loss binary_cross_entropy_with_logits binary_cross_entropy",
)
def doubled_activation(call: Call) -> Iterator[Check | Fault]:
    """A loss that applies its own softmax or sigmoid gets values that have passed one already."""
    scores, name = call["self"], loss_name(call)
    node = _maker(scores.grad_fn)
    applied = _activation(node) or call.get("activation")
    # Dropout is a product. A scaled sigmoid, though, is a way to bound logits.
    if [_activation(factor) for factor in _factors(node)] == ["softmax"]:
        applied = "softmax"
    if call.op == "binary_cross_entropy":
        if applied == "sigmoid" and node is not None and (first := _activation(_maker(node.next_functions[0][0]))):
            problem = f"The input of {name} passed a {first} and then a sigmoid, so it never falls below 0.5."
            yield Fault("doubled-activation", problem, "Remove one of the two.", WARNING, in_code=True)
        return

    def words(applied: str) -> tuple[str, str]:
        own = "sigmoid" if "binary" in name else "softmax"
        return (
            f"{name} applies a {own} itself, and its input holds probabilities from a {applied} already.\n"
            f"The loss cannot get near 0, and gradients are damped. input: {described(scores)}",
            f"Remove the {applied} before the loss, and pass the raw scores.",
        )

    if applied:
        yield Fault("doubled-activation", *words(applied), WARNING, in_code=True)
    elif call.op == "cross_entropy_loss" and scores.shape[class_dim(scores)] > 1:
        yield Check(scores, lambda: _is_distribution(scores.detach(), class_dim(scores)), lambda _: words("softmax"))


@rule("missing-log-softmax", "LossGuard", WARNING, once=True, silent="nll_loss_nd kl_div ctc_loss")
def missing_log_softmax(call: Call) -> Iterator[Check]:
    """NLL, KL or CTC gets values that are not log-probabilities over the classes."""
    name = loss_name(call)
    if call.op == "nll_loss_nd" and call["reduction"] == NO_REDUCTION:
        return  # A common way to pick one value from each row.
    scores = call["log_probs" if call.op == "ctc_loss" else "self"]
    if any(map(_is_logarithm, _factors(_maker(scores.grad_fn)))):
        return  # Weighted, as by an advantage.
    given = {"input": (scores := scores.detach())}
    if call.get("log_target"):
        given["target"] = call["target"].detach()
    for argument, values in given.items():
        yield _not_logarithms(name, argument, values)
    if call.op != "kl_div":
        yield _other_dimension(name, scores, scores.ndim - 1 if call.op == "ctc_loss" else class_dim(scores))
    elif scores.ndim and scores.shape == (target := call["target"].detach()).shape:
        yield _unlike_target(scores, target if call["log_target"] else target.log())


def _normalised(logs: Tensor) -> Tensor:
    """For each dimension, whether these are log-probabilities over it."""
    return torch.stack([logs.float().logsumexp(dim).abs().amax() < _TOLERANCE for dim in range(logs.ndim)])


def _unlike_target(scores: Tensor, target_logs: Tensor) -> Check:
    ours, theirs = _normalised(scores), _normalised(target_logs)

    def words(_: Tensor) -> tuple[str, str]:
        given, wanted = int(ours.nonzero()[0]), int(theirs.nonzero()[0])
        return (
            f"The input of kl_div is normalised over dimension {given}, and its target over dimension {wanted}.\n"
            f"input: {described(scores)}",
            "Apply log_softmax and softmax over the same dimension, that of the classes.",
        )

    return Check(scores, lambda: ours.any() & theirs.any() & ~(ours & theirs).any(), words)


def _not_logarithms(name: str, argument: str, values: Tensor) -> Check:
    def words(_: Tensor) -> tuple[str, str]:
        least, most = extremes(values)
        probabilities = least >= 0 and most <= 1
        return (
            f"{name} needs log-probabilities as its {argument}, which are never positive. "
            f"It got values from {number(least)} to {number(most)}.\n{argument}: {described(values)}",
            "Likely cause: these are probabilities. Use log_softmax instead of softmax."
            if probabilities
            else "Likely cause: these are raw scores. Pass them through log_softmax.",
        )

    return Check(values, lambda: values.amax() > _TOLERANCE, words)


def _other_dimension(name: str, scores: Tensor, classes: int) -> Check:
    def normalised() -> Tensor:
        along = _normalised(scores)
        return along & ~along[classes]

    def words(along: Tensor) -> tuple[str, str]:
        return (
            f"{name} needs log-probabilities over dimension {classes}, the classes. "
            f"Its input is normalised over dimension {int(along.nonzero()[0])}.\ninput: {described(scores)}",
            f"Apply log_softmax over what becomes dimension {classes}.",
        )

    return Check(scores, normalised, words)


@rule("single-class", "LossGuard", WARNING, once=True, silent="cross_entropy_loss")
def single_class(call: Call) -> Iterator[Fault]:
    """`cross_entropy` gets scores for one class only, so the loss is always 0."""
    scores = call["self"]
    if scores.ndim > 1 and scores.shape[1] == 1 and scores.numel() > 1:
        problem = (
            f"cross_entropy got scores for one class, {described(scores)}. Their softmax is 1 and the loss is always 0."
        )
        advice = "Use binary_cross_entropy_with_logits, or give the model two outputs."
        yield Fault("single-class", problem, advice, WARNING, in_code=True)


def broadcast_fault(name: str, first: tuple[int, ...], second: tuple[int, ...]) -> Fault:
    both = list(torch.broadcast_shapes(first, second))
    return Fault(
        "broadcast",
        f"{name} got shapes {list(first)} and {list(second)}, which broadcast to {both}.\n"
        "Each prediction is compared with several targets, so the model learns their mean.",
        "Give both the same shape, with squeeze or unsqueeze.",
        WARNING,
        in_code=True,
    )


@rule("broadcast", "LossGuard", WARNING, silent="mse_loss l1_loss smooth_l1_loss huber_loss")
def broadcast(call: Call) -> Iterator[Fault]:
    """Prediction and target broadcast, so that each prediction is compared with several targets."""
    # The arguments arrive expanded. One target for many predictions is a usual way to write a constant.
    if 0 in call["self"].stride() and (shapes := _torch.functional_shapes(live_stack())):
        scores, target = shapes
        total = call["self"].numel()
        pairwise = target.numel() < total and call["reduction"] == NO_REDUCTION and len(scores) == len(target)
        swapped = call["target"].requires_grad and not call["self"].requires_grad and target.numel() == total
        if scores.numel() < total and not pairwise and not swapped:
            yield broadcast_fault(call.op, scores, target)


def _crossed(node: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shapes of a node's operands, if it sets each of n predictions against each of n targets by accident."""
    sources = [edge for edge in node.next_functions if edge[0] is not None]
    weighs = [_is_logarithm(factor) for factor in _factors(node)] == [True]  # A hand-written cross-entropy.
    if not weighs and node.name() not in ("SubBackward0", "RsubBackward0"):
        return None
    result = _torch.node_shape(node)
    if len(result) < 2 or not 1 < result[0] == result[1] or any(_ON_PURPOSE.search(s.name()) for s, _ in sources):
        return None
    column, row = (result[0], 1, *result[2:]), result[1:]
    shapes = [_torch.node_shape(*source) for source in sources]
    if len(sources) == 2:  # All pairs of one tensor's values are on purpose.
        apart = _maker(sources[0][0]) is not _maker(sources[1][0]) and not any("View" in s.name() for s, _ in sources)
        return (column, row) if apart and len(result) == 2 and set(shapes) == {column, row} else None
    if shapes == [column]:
        return column, row
    return (row, column) if shapes == [row] and len(result) == 2 and not weighs else None


def columns_minus_rows(loss: Tensor) -> Iterator[tuple[Any, Fault]]:
    """Where a hand-written loss sets a target of shape [n] against a prediction of [n, 1], or the other way round.

    Yields the autograd node and the fault. Only the last few operations before the loss are looked at.
    """
    nodes: set[Any] = {loss.grad_fn}
    for _ in range(10):
        nodes -= {None}
        for node in nodes:
            if shapes := _crossed(node):
                yield node, broadcast_fault("A product" if "Mul" in node.name() else "A subtraction", *shapes)
        nodes = {source for node in nodes if not _MIXES.match(node.name()) for source, _ in node.next_functions}
