"""Why an operation turned finite values into NaN or infinity."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_guard.rules.base import extremes
from lightning_guard.wording import described, number

# An operation's name, then the cause and the cure. They are tried in order.
_FORWARD = {
    r"log1p": ("it needs values above -1", "Clamp the input, or mask the value if it marks something missing."),
    r"x?log(2|10|y)?": (
        "it needs values above 0",
        "Clamp the input or add an epsilon. For probabilities, use log_softmax or logsigmoid.",
    ),
    r"r?sqrt": (
        "it needs values that are not negative, and above 0 to divide by",
        "Clamp the input to a small positive value.",
    ),
    r"a(rc)?(cos|sin|tanh)|logit|erfinv": (
        "its input is at or past the edge of its domain",
        "Clamp the input to just inside.",
    ),
    r"(true_)?div(ide)?|addcdiv|reciprocal|remainder|fmod": (
        "it divides by 0",
        "Add an epsilon to the divisor, or clamp it.",
    ),
    r"pow": ("a negative base has no fractional power, and 0 has no negative one", "Clamp the base."),
    r"(std|var)(_mean)?": (
        "the standard deviation of a single value is undefined",
        "Guard against a single value, or pass correction=0.",
    ),
    r"exp(m1|2)?|cosh|sinh": ("the result overflows", "Clamp the input, or use logsumexp, softplus or log_softmax."),
}
_BACKWARD = {
    r"Sqrt|Rsqrt|Pow": (
        "The derivative of a square root, or of any power below 1, is infinite at 0. Put an epsilon inside: "
        "sqrt(x + 1e-8)."
    ),
    r"Acos|Asin|Atanh": "Its derivative is infinite at -1 and 1. Clamp the input to just inside.",
    r"Std|Norm|Cdist|Hypot|Atan2|Angle": "Its derivative is undefined at 0. Add an epsilon to its input.",
    r"Svd|Eig": "Its derivative is undefined where values repeat. Add a little noise to the diagonal.",
    r"Log(?!Softmax)|Div|Reciprocal": (
        "Its derivative is infinite at 0, even where the result is masked later. Add an epsilon, or mask the input."
    ),
}
MASK_FIRST = (
    "Masking a result keeps NaN out of the loss but not out of the gradients, since 0 * NaN is NaN. "
    "Mask or replace the input instead."
)
_DIVERGED = (
    "Likely cause: training diverged or the inputs are not scaled. "
    "Lower the learning rate, clip gradients, or normalise the inputs."
)


def kind(values: Tensor) -> str:
    return (
        "NaN" if values.isnan().any() else "-inf" if values.is_floating_point() and values.isneginf().any() else "inf"
    )


def _span(values: Tensor) -> str:
    if not values.numel() or values.is_complex():
        return described(values)
    least, most = map(number, extremes(values))
    return f"{described(values)} " + (f"equal to {least}" if least == most else f"from {least} to {most}")


def overflow(dtype: torch.dtype) -> tuple[str, str]:
    limit = f"the result overflows {str(dtype).removeprefix('torch.')}, which ends at {number(torch.finfo(dtype).max)}"
    return limit, "Use bf16-mixed, or run this part in float32." if dtype is torch.float16 else _DIVERGED


def birth(op: str, inputs: Sequence[Tensor], result: Tensor) -> tuple[str, str, str | None]:
    """The problem, the advice, and the name of a rule that fits better than the symptom's."""
    name = op.strip("_").removeprefix("foreach_")
    shown = inputs[-2:] if name.startswith(("add", "badd")) and "mm" in name else inputs[:2]  # The bias comes first.
    given = f"Its input: {'; '.join(map(_span, shown))}." if inputs else ""
    rule = None
    infinite = [values for values in inputs if values.is_floating_point() and values.isinf().any()]
    if any(not values.numel() for values in inputs):
        cause, advice, rule = (
            "it is taken over an empty tensor",
            "Skip the term when nothing is selected, or sum and divide by max(count, 1).",
            "mean-of-nothing",
        )
    elif infinite and re.search("softmax|attention|logsumexp", name) and kind(infinite[0]) == "-inf":
        cause, advice = (
            "a whole row is masked with -inf",
            "Likely cause: a sample is all padding. Drop it, or leave one position unmasked.",
        )
    elif infinite:
        cause, advice = (
            "its input holds an infinity, as in 0 * inf or inf - inf",
            "Mask with torch.where, or with a large finite value.",
        )
    else:
        known = (words for pattern, words in _FORWARD.items() if re.fullmatch(pattern, name))
        cause, advice = next(known, None) or overflow(result.dtype)
        by_zero = any(not values.all() for values in inputs[1:] or inputs)
        if ((name == "pow" or "divides" in cause) and not by_zero and kind(result) != "NaN") or "overflows" in cause:
            cause, advice = overflow(result.dtype)[0], advice if name.startswith("exp") else overflow(result.dtype)[1]
        elif result.dtype is torch.float16 and "epsilon" in advice:
            advice += " In float16, an epsilon below 6e-8 is 0."
    count = int((~result.isfinite()).sum())
    return f"{name} made {kind(result)} in {count} of {result.numel()} values: {cause}.\n{given}".strip(), advice, rule


def derivative(node: str, result: Tensor) -> tuple[str, str]:
    """The problem and the advice for a gradient that went wrong after a sound forward pass."""
    name = operation_of(node)
    known = (advice for pattern, advice in _BACKWARD.items() if re.search(pattern, node))
    advice = next(known, None) or "Here {}. {}".format(*overflow(result.dtype))
    return f"The gradient of {name} is {kind(result)}, although its forward pass was finite.", advice


def operation_of(node: str) -> str:
    """`mse_loss` for `MseLossBackward0`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", node.rpartition(":")[2])).lower()
