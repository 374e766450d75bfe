"""Indices, and the other arguments that a GPU kernel asserts on."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_guard.rules.base import Call, Check, Within, extremes, offenders, rule
from lightning_guard.wording import described

_FROM_THE_END = ("index", "index_put", "index_fill", "take", "put")


def marker_advice(values: Tensor, bad: Tensor, count: int) -> str:
    """The usual cause of integers outside [0, count), where their values show it."""
    wrong = set(values[bad].unique().tolist())
    if wrong <= {-1, -100, 255}:
        marker = min(wrong)
        return (
            f"Likely cause: {marker} marks padding or void. Replace it with a valid value first, and mask the result."
        )
    if wrong == {count} and extremes(values)[0] >= 1:
        return (
            f"No value here is 0. If they count from 1, subtract 1. If not, mend the data or make room for {count + 1}."
        )
    return ""


def _indices(call: Call, slot: tuple[str] | tuple[str, int], index: Tensor, dim: int | None) -> Within:
    op, shape = call.op.rstrip("_"), list(call["self"].shape)
    count = math.prod(shape) if dim is None or not shape else shape[dim]
    low = -count if op in _FROM_THE_END else 0

    def words(bad: Tensor) -> tuple[str, str]:
        name = "Indexing with brackets" if len(slot) == 2 else op
        axis = f"the {count} elements" if dim is None else f"dimension {dim % max(len(shape), 1)}, of size {count},"
        return (
            f"{name} needs indices in [{low}, {count - 1}] for {axis} of a tensor of shape {shape}.\n"
            f"{offenders(index, bad)} index: {described(index)}",
            marker_advice(index, bad, count)
            or "Check where the indices come from, and that the tensor has the shape you expect.",
        )

    return Within(index, low, count - 1, words, slot)


@rule(
    "index-range",
    "IndexGuard",
    asserts="""index index_put index_put_ index_select index_add index_add_ index_copy index_copy_ index_fill
    index_fill_ index_reduce index_reduce_ gather scatter scatter_ scatter_add scatter_add_ scatter_reduce
    scatter_reduce_ take put put_""",
)
def index_range(call: Call) -> Iterator[Check]:
    """An index is outside the dimension that it indexes."""
    if "indices" not in call:
        yield _indices(call, ("index",), call["index"], call.get("dim"))
        return
    dim = 0
    for position, index in enumerate(call["indices"]):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _indices(call, ("indices", position), index, dim)
        dim += index.ndim if is_mask else 1


@rule("embedding-range", "IndexGuard", asserts="embedding embedding_renorm_ _embedding_bag _embedding_bag_forward_only")
def embedding_range(call: Call) -> Iterator[Check]:
    """An id has no row in its embedding table, or the offsets of an embedding bag are out of order."""
    ids, rows = call["indices"], len(call["weight"] if "weight" in call else call["self"])

    def words(bad: Tensor) -> tuple[str, str]:
        least, most = extremes(ids)
        if least < 0:
            advice = marker_advice(ids, bad, rows) or "Ids cannot be negative, not even as padding."
        elif ids.numel() > 3 and any(_counts_up(ids, dim) for dim in range(ids.ndim)):
            advice = (
                "Likely cause: these are positions, and the sequence is longer than the table. "
                f"Truncate it, or give the table {most + 1} rows."
            )
        else:
            advice = (
                "Likely cause: the vocabulary is larger than the table, as after adding tokens. "
                f"Give the table at least {most + 1} rows."
            )
        return (
            (
                f"The embedding table has {rows} rows, so ids must be in [0, {rows - 1}].\n"
                f"{offenders(ids, bad)} ids: {described(ids)}"
            ),
            advice,
        )

    yield Within(ids, 0, rows - 1, words, ("indices",))
    if "offsets" in call and call["offsets"].numel():
        offsets, total = call["offsets"], ids.numel()

        def disordered() -> Tensor:
            bad = (offsets < offsets.cummax(0).values) | (offsets > total)
            bad[0] = offsets[0] != 0
            return bad

        problem = f"An embedding bag's offsets must start at 0, never decrease, and stay within its {total} ids."
        yield Check(
            offsets,
            disordered,
            lambda bad: (f"{problem}\n{offenders(offsets, bad)}", "Offsets are where each bag starts, not its length."),
            ("offsets",),
            lambda bad: offsets * ~bad.any(),
        )


def _counts_up(ids: Tensor, dim: int) -> bool:
    """Whether the run of ids that holds the largest one mostly goes up in ones."""
    runs = ids.movedim(dim, -1).reshape(-1, ids.shape[dim])
    steps = runs[runs.amax(1).argmax()].diff()
    return len(steps) > 2 and bool((steps == 1).float().mean() > 0.7)


@rule("one-hot-range", "IndexGuard", asserts="one_hot")
def one_hot_range(call: Call) -> Iterator[Check]:
    """A label given to `one_hot` is negative or not below `num_classes`."""
    labels, classes = call["self"], call["num_classes"]
    valid = f"in [0, {classes - 1}] for {classes} classes" if classes > 0 else "that are not negative"

    def words(bad: Tensor) -> tuple[str, str]:
        advice = marker_advice(labels, bad, classes) or "Check the labels against num_classes."
        return f"one_hot needs labels {valid}. {offenders(labels, bad)}\nlabels: {described(labels)}", advice

    yield Within(labels, 0, classes - 1 if classes > 0 else math.inf, words, ("self",))


@rule("unpool-range", "IndexGuard", asserts="max_unpool2d max_unpool3d")
def unpool_range(call: Call) -> Iterator[Check]:
    """An index of a max-unpooling is outside its output."""
    indices, plane = call["indices"], list(call["output_size"])

    def words(bad: Tensor) -> tuple[str, str]:
        return (
            f"Unpooling to size {plane} needs indices in [0, {math.prod(plane) - 1}]. {offenders(indices, bad)}",
            "Likely cause: pooling rounded an odd size down. Pass the size before pooling as output_size.",
        )

    yield Within(indices, 0, math.prod(plane) - 1, words, ("indices",))


@rule("masked-scatter-count", "IndexGuard", asserts="masked_scatter masked_scatter_")
def masked_scatter_count(call: Call) -> Iterator[Check]:
    """The mask of `masked_scatter` selects more elements than the source has."""
    mask, available = call["mask"], call["source"].numel()
    copies = math.prod(torch.broadcast_shapes(mask.shape, call["self"].shape)) // max(mask.numel(), 1)

    def words(_: Tensor) -> tuple[str, str]:
        return (
            f"The mask of masked_scatter selects {int(mask.sum()) * copies} elements, and its source has {available}.",
            "Check that there are as many features as placeholders for them.",
        )

    yield Check(mask, lambda: mask.sum() * copies > available, words, ("mask",), lambda bad: mask & ~bad)


@rule("repeat-count", "IndexGuard", asserts="repeat_interleave")
def repeat_count(call: Call) -> Iterator[Check]:
    """The counts of `repeat_interleave` are negative or do not add up to `output_size`."""
    repeats, total = call["repeats"], call["output_size"]
    # Without output_size the host reads the counts, and raises in time. A single count stands for many.
    if total is None or not isinstance(repeats, Tensor) or ("self" in call and repeats.numel() == 1):
        return

    def words(_: Tensor) -> tuple[str, str]:
        return (
            f"repeat_interleave needs counts that are not negative and add up to output_size={total}. "
            f"They add up to {int(repeats.sum())}, and the least is {int(repeats.min())}.",
            "Compute output_size from the same counts.",
        )

    def mend(bad: Tensor) -> Tensor:
        harmless = torch.zeros_like(repeats)
        harmless[:1] = total
        return torch.where(bad.any(), harmless, repeats)

    yield Check(repeats, lambda: (repeats < 0) | (repeats.sum() != total), words, ("repeats",), mend)


@rule("sampling-range", "IndexGuard", asserts="multinomial bernoulli bernoulli_ poisson")
def sampling_range(call: Call) -> Iterator[Check]:
    """The weights, probabilities or rates of a random draw are outside their domain."""
    name = "p" if "p" in call else "self"
    values, op = call[name], call.op.rstrip("_")
    if not isinstance(values, Tensor):
        return
    if op != "multinomial":
        high, valid = (1, "probabilities in [0, 1]") if op == "bernoulli" else (math.inf, "rates that are not negative")
        advice = (
            "Pass the values through a sigmoid." if op == "bernoulli" else "Pass the rates through exp or softplus."
        )
        yield Within(values, 0, high, lambda bad: (f"{op} needs {valid}. {offenders(values, bad)}", advice), (name,))
        return

    def words(bad: Tensor) -> tuple[str, str]:
        return (
            "multinomial needs weights that are finite and not negative, with one above 0 in each row.\n"
            f"{offenders(values, bad)} weights: {described(values)}",
            "If these are logits, pass them through a softmax. If they are stored, mend the data.",
        )

    yield Check(
        values,
        lambda: ~((values >= 0) & (values < math.inf)) | (values == 0).all(-1, keepdim=True),
        words,
        ("self",),
        lambda bad: torch.where(bad, 1, values),
    )
