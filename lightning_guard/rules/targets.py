"""Labels, targets and probabilities outside the domain of a loss or a metric."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_guard.finding import WARNING
from lightning_guard.rules.base import Call, Check, Within, extremes, offenders, rule
from lightning_guard.rules.indexing import marker_advice
from lightning_guard.wording import described, listed

NO_REDUCTION, MEAN = 0, 1
_ROUNDING = 0.01  # Above one unit of bfloat16 at 1.
_OVERSHOOT = 0.5  # Bicubic resizing of a 0/1 mask overshoots by 0.45 at most.
_NAMES = {"cross_entropy_loss": "cross_entropy", "nll_loss_nd": "nll_loss"}


def loss_name(call: Call) -> str:
    return _NAMES.get(call.op, call.op)


def class_dim(scores: Tensor) -> int:
    return min(scores.ndim - 1, 1)


def _label_advice(labels: Tensor, bad: Tensor, classes: int, ignored: int | None) -> str:
    wrong = set(labels[bad].unique().tolist())
    affected = labels[bad.flatten(1).any(1)] if labels.ndim > 1 else labels
    if classes <= 2 and set(affected.unique().tolist()) <= {0, 255}:
        return "Likely cause: the mask is stored as 0 and 255. Divide it by 255."
    if len(wrong) == 1 and wrong <= {-1, -100, 255} - {classes}:
        return (
            f"Likely cause: {min(wrong)} marks what to leave out, and ignore_index is {ignored}. "
            f"Pass ignore_index={min(wrong)}."
        )
    most = max(wrong)
    more = (
        f"Either the labels are wrong, or there must be at least {most + 1} classes."
        if most > 0
        else "Labels cannot be negative."
    )
    return marker_advice(labels, bad, classes) or more


@rule("class-range", "LossGuard", asserts="cross_entropy_loss nll_loss_nd multi_margin_loss multilabel_margin_loss")
def class_range(call: Call) -> Iterator[Check]:
    """A label is neither one of the classes nor the `ignore_index`."""
    labels, name, ignored = call["target"], loss_name(call), call.get("ignore_index")
    if labels.is_floating_point():
        return
    classes = call["self"].shape[class_dim(call["self"])]
    low = -1 if call.op == "multilabel_margin_loss" else 0

    def words(bad: Tensor) -> tuple[str, str]:
        return (
            f"{name} has scores for {classes} classes, so labels must be in [{low}, {classes - 1}].\n"
            f"{offenders(labels, bad)} target: {described(labels)}",
            _label_advice(labels, bad, classes, ignored),
        )

    yield Within(labels, low, classes - 1, words, ("target",), allow=() if ignored is None else (ignored,))


@rule("metric-label-range", "LossGuard", WARNING, silent="Metric.update")
def metric_label_range(call: Call) -> Iterator[Check]:
    """A multiclass metric of torchmetrics gets a label that is neither a class nor its `ignore_index`."""
    metric, labels = call["metric"], call["target"]
    classes, ignored = metric.num_classes, metric.ignore_index

    def words(bad: Tensor) -> tuple[str, str]:
        return (
            f"{type(metric).__name__} has {classes} classes, so labels must be in [0, {classes - 1}], "
            "or its result is wrong.\n"
            f"{offenders(labels, bad)} target: {described(labels)}",
            _label_advice(labels, bad, classes, ignored),
        )

    yield Within(labels, 0, classes - 1, words, allow=() if ignored is None else (ignored,))


@rule("bce-input-range", "LossGuard", asserts="binary_cross_entropy")
def bce_input_range(call: Call) -> Iterator[Check]:
    """The input of `binary_cross_entropy` is outside [0, 1]."""
    scores = call["self"]

    def words(bad: Tensor) -> tuple[str, str]:
        least, most = extremes(scores.nan_to_num(0.5))
        if least >= -_ROUNDING and most <= 1 + _ROUNDING:
            advice = "Clamp what rounding or an added epsilon pushed out, or use binary_cross_entropy_with_logits."
        else:
            advice = "Likely cause: the input holds logits. Use binary_cross_entropy_with_logits, or add a sigmoid."
        return (
            f"binary_cross_entropy needs its input in [0, 1]. {offenders(scores, bad)}\ninput: {described(scores)}",
            advice,
        )

    yield Within(scores, 0, 1, words, ("self",))


def _unit_words(call: Call) -> Check:
    """The check that a target lies in [0, 1], exactly."""
    target, name = call["target"], loss_name(call)

    def words(bad: Tensor) -> tuple[str, str]:
        least, most = extremes(target.nan_to_num(0.5))
        whole = bool((target == target.round())[bad].all())
        if least > -_OVERSHOOT and most < 1 + _OVERSHOOT:
            advice = "Likely cause: resizing or smoothing overshot. Clamp the target to [0, 1]."
        elif least >= 0 and 100 < most <= 255:
            advice = "Likely cause: the target is on a scale of 0 to 255. Divide it by 255."
        elif whole and least < 0:
            advice = f"Likely cause: {least:.0f} is a label or marks a missing one. Map it to 0, or mask it out."
        elif whole:
            advice = "Likely cause: the target holds class numbers. Pass them as integers to cross_entropy."
        elif least < 0:
            advice = (
                "Likely cause: the target holds logits. "
                f"Pass it through a {'sigmoid' if 'binary' in name else 'softmax'}."
            )
        else:
            advice = "Scale the target to [0, 1]."
        return f"{name} needs its target in [0, 1]. {offenders(target, bad)}\ntarget: {described(target)}", advice

    return Within(target, 0, 1, words, ("target",))


def _unchecked_target(call: Call, slack: float, up_to: float = math.inf) -> Iterator[Check]:
    """Targets that torch does not check, where they stray from [0, 1] by more than `slack` and at most `up_to`."""
    target = call["target"]
    if not target.is_floating_point():
        return
    if call.get("on_host"):
        # Both rules ask, and a large mask is worth reading only once.
        least, most = call.get("extremes") or call.setdefault("extremes", extremes(target))
        if -slack <= least and most <= 1 + slack:
            return
    weight = call["weight"] if "binary" in call.op else None

    def bad() -> Tensor:
        stray = (target.detach() - 0.5).abs() - 0.5
        if weight is not None:
            stray = stray * (weight != 0)
        found = stray > slack
        return found & ~(stray > up_to).any() if up_to < math.inf else found

    yield Check(target.detach(), bad, _unit_words(call).words, if_used=call["reduction"] == NO_REDUCTION)


@rule("bce-target-range", "LossGuard", asserts="binary_cross_entropy", silent="binary_cross_entropy_with_logits")
def bce_target_range(call: Call) -> Iterator[Check]:
    """The target of a binary cross-entropy is outside [0, 1]: at all without logits, by more than 0.5 with them."""
    if call.op == "binary_cross_entropy":
        yield _unit_words(call)
    else:
        yield from _unchecked_target(call, _OVERSHOOT)


@rule("soft-target-range", "LossGuard", silent="cross_entropy_loss", soft_targets=True)
def soft_target_range(call: Call) -> Iterator[Check]:
    """Class probabilities given to `cross_entropy` as its target are outside [0, 1] by more than 0.5."""
    return _unchecked_target(call, _OVERSHOOT)


@rule(
    "target-overshoot",
    "LossGuard",
    WARNING,
    silent="binary_cross_entropy_with_logits cross_entropy_loss",
    soft_targets=True,
)
def target_overshoot(call: Call) -> Iterator[Check]:
    """A target leaves [0, 1] by 0.01 to 0.5, as bicubic resizing makes it."""
    return _unchecked_target(call, _ROUNDING, _OVERSHOOT)


@rule("kl-target-range", "LossGuard", silent="kl_div")
def kl_target_range(call: Call) -> Iterator[Check]:
    """The target of `kl_div` is negative, and `log_target` is not set."""
    target = call["target"].detach()

    def words(bad: Tensor) -> tuple[str, str]:
        logs = extremes(target)[1] <= 0
        return (
            (
                "kl_div needs probabilities in [0, 1] as its target, and gives NaN for negative ones. "
                f"{offenders(target, bad)}"
            ),
            "Likely cause: the target holds "
            + ("log-probabilities. Pass log_target=True." if logs else "logits. Pass it through a softmax."),
        )

    if not call["log_target"]:
        check = Within(target, 0, math.inf, words, nan_fails=False)
        check.if_used = call["reduction"] == NO_REDUCTION
        yield check


def _transcripts(call: Call) -> tuple[Tensor, Tensor]:
    """The labels of a CTC call with one row for each sample, and the mask of those that are not padding."""
    labels = call["targets"]
    lengths = torch.as_tensor(call["target_lengths"]).to(labels.device, non_blocking=True).reshape(-1, 1)
    if labels.ndim == 2:
        return labels, torch.arange(labels.shape[1], device=labels.device) < lengths
    steps = torch.arange(int(lengths.max()), device=labels.device)
    return labels[(lengths.cumsum(0) - lengths + steps).clamp(max=len(labels) - 1)], steps < lengths


@rule("ctc-label-range", "LossGuard", silent="ctc_loss")
def ctc_label_range(call: Call) -> Iterator[Check]:
    """A CTC label is not one of the classes. Torch checks this nowhere, and backward writes out of bounds."""
    labels, classes = call["targets"], call["log_probs"].shape[-1]
    lengths = call["target_lengths"]

    def outside() -> Tensor:
        bad = (labels < 0) | (labels >= classes)
        if labels.ndim == 2:
            return bad & _transcripts(call)[1]
        used = lengths.sum() if isinstance(lengths, Tensor) else sum(lengths)
        return bad & (torch.arange(len(labels), device=labels.device) < used)

    def words(bad: Tensor) -> tuple[str, str]:
        negative = extremes(labels[bad])[0] < 0
        return (
            f"ctc_loss has scores for {classes} classes, so labels must be in [0, {classes - 1}].\n"
            f"{offenders(labels, bad)} targets: {described(labels)}",
            "Likely cause: target_lengths counts padding."
            if negative
            else "Likely cause: the output layer lacks room for the blank, or for a character.",
        )

    yield Check(labels, outside, words, ("targets",), lambda bad: torch.where(bad, 0, labels))


@rule("ctc-length", "LossGuard", silent="ctc_loss", explains=True)
def ctc_length(call: Call) -> Iterator[Check]:
    """A CTC input has too few frames for its transcript, and `zero_infinity` is not set."""
    if call["zero_infinity"]:
        return
    labels, used = _transcripts(call)
    frames = torch.as_tensor(call["input_lengths"], device=labels.device).reshape(-1)
    needed = used.sum(1) + ((labels[:, 1:] == labels[:, :-1]) & used[:, 1:]).sum(1)

    def words(bad: Tensor) -> tuple[str, str]:
        pairs = [
            f"{has} frames where {needs} are needed"
            for has, needs in zip(frames[bad].tolist(), needed[bad].tolist(), strict=True)
        ]
        return (
            "ctc_loss needs a frame for each label and one between repeated labels, or the loss is infinite.\n"
            f"Too short: {listed(pairs, 3)}.",
            "Filter out such clips, subsample less, or pass zero_infinity=True.",
        )

    yield Check(frames, lambda: frames < needed, words)


@rule("mean-of-nothing", "LossGuard", silent="cross_entropy_loss nll_loss_nd", explains=True)
def mean_of_nothing(call: Call) -> Iterator[Check]:
    """A mean is NaN because it is taken over no elements, or because every label is ignored."""
    labels, name, ignored = call["target"], loss_name(call), call["ignore_index"]
    if call["reduction"] != MEAN or labels.is_floating_point():
        return
    problem = f"All {labels.numel()} labels of {name} equal ignore_index={ignored}, and a mean over nothing is NaN."
    advice = "Drop samples without labels, as truncation can leave them, or sum and divide by max(count, 1)."
    yield Check(labels, lambda: (labels == ignored).all().expand_as(labels), lambda _: (problem, advice))
