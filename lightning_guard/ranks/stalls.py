"""Where each rank is when none moves, and what that says."""

import re
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import Any

from lightning_guard import _lightning
from lightning_guard.finding import WARNING, Fault, lines
from lightning_guard.sites import Frame, Site, live_stack
from lightning_guard.wording import listed

Answer = dict[str, Any]

# The innermost frame whose "module function" matches says what a rank is doing.
_DOING = {
    r"torch\._(dynamo\.(convert_frame|output_graph)|inductor\.compile_fx) ": "compiling",
    r"(torch\.serialization|fsspec|.*\.plugins\.io)\S* ": "writing a file",
    r"torch\.utils\.data\.dataloader ": "loading a batch",
    r".*logger_connector\.result ": "reducing a logged value",
    r"torchmetrics\.metric _?sync": "reducing a metric",
    r"torch\.autograd\S* ": "in the backward pass",
    r".* barrier$": "at a barrier",
    r".* broadcast$": "in a broadcast",
    r".* (all_gather|all_reduce|reduce)$": "in a collective",
    r"torch\.nn\.parallel\.distributed _(sync|pre_forward)": "in DDP's forward pass",
}
_SLOW_BY_NATURE = ("compiling", "writing a file")


def whereabouts(trainer: Any, frame: FrameType, idle: float, unshared: list[tuple[str, Site]]) -> Answer:
    stack = list(live_stack(frame))
    names = [f"{each.f_globals.get('__name__')} {each.f_code.co_name}" for each, _ in stack]
    doings = [doing for name in names for pattern, doing in _DOING.items() if re.match(pattern, name)]
    return {
        "frames": Site.of(stack).frames,
        "doing": "reducing a logged value" if "reducing a logged value" in doings else next(iter(doings), ""),
        "stage": trainer.state.stage.value if trainer.state.stage else "setup",
        "batches": [trainer.current_epoch, _lightning.batches_begun(trainer)],
        "idle": idle,
        "unshared": [(key, site.frames) for key, site in unshared],
    }


def _site(frames: Sequence[Any]) -> Site:
    return Site(tuple(Frame(*frame) for frame in frames))


def _place(answer: Answer | None) -> str:
    if answer is None:
        return "no answer: the process has ended, is frozen, or holds the interpreter lock"
    own = _site(answer["frames"]).own
    epoch, batches = answer["batches"]
    parts = (
        f"{own} in {own.function}" if own else "",
        answer["doing"],
        f"{answer['stage']}, epoch {epoch}, {batches} training batches begun",
    )
    return ", ".join(filter(None, parts))


def stall_fault(answers: Sequence[Answer | None], timeout: float, lenient: bool) -> Fault | None:
    """None if some rank still makes steps, or, with `lenient`, does something that is known to take long."""
    given = [answer for answer in answers if answer]
    if any(answer["idle"] < timeout / 2 or (lenient and answer["doing"] in _SLOW_BY_NATURE) for answer in given):
        return None
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, answer in enumerate(answers):
        groups[_place(answer)].append(rank)

    def ordinariness(ranks: list[int]) -> tuple[int, bool, bool]:
        """Of two groups of one size, the odd one does something of its own rather than wait in the framework."""
        answer = answers[ranks[0]]
        return len(ranks), answer is not None and not answer["unshared"], answer is not None and not answer["frames"]

    ordered = sorted(groups.items(), key=lambda group: ordinariness(group[1]))
    rows = [f"    rank{'s' * (len(ranks) > 1)} {listed(ranks, 6)}: {place}" for place, ranks in ordered[:5]]
    odd_ranks = ordered[0][1]
    odd = answers[odd_ranks[0]]
    fault = Fault(
        "rank-stall", lines(f"No rank has begun a step for {timeout:g} s.", *rows), severity=WARNING, in_code=True
    )
    fault.site = _site(odd["frames"]) if odd else None
    if len(groups) > 1 and ordinariness(odd_ranks) < ordinariness(ordered[1][1]):
        fault.problem += f"\nThe odd one out is rank {listed(odd_ranks, 6)}."
    if unshared := [(rank, entry) for rank, answer in enumerate(answers) if answer for entry in answer["unshared"]]:
        rank, (key, frames) = unshared[0]
        fault.site = _site(frames)
        fault.advice = (
            f"Likely cause: rank {rank} logs {key!r} with sync_dist=True, and not all ranks do. "
            "Log it on all, or pass rank_zero_only=True instead."
        )
    elif len({tuple(answer["batches"]) for answer in given}) > 1 and all(
        answer["doing"] not in ("", "loading a batch") for answer in given
    ):
        fault.advice = "Likely cause: the ranks have different numbers of batches, or one skipped a collective."
    elif len(groups) > 1:
        fault.advice = (
            "Every rank must reach the same collectives in the same order. "
            "Look for code that depends on the rank or on the data."
        )
    return fault
