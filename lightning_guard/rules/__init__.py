"""The table of rules. The modules beside this one enter those that check an operation."""

from lightning_guard.finding import WARNING
from lightning_guard.rules import indexing, structure, targets
from lightning_guard.rules.base import RULES, Call, Check, Rule

__all__ = ["RULES", "Call", "Check", "Rule", "indexing", "structure", "table", "targets"]

RULES.update(
    (rule.name, rule)
    for rule in (
        Rule("nonfinite-gradient", "LossGuard", "A gradient is NaN or infinite just before the update."),
        Rule(
            "nonfinite-loss",
            "LossGuard",
            "A loss is NaN or infinite, and no gradient carries it into the weights.",
            WARNING,
        ),
        Rule(
            "nonfinite-buffer",
            "LossGuard",
            "A step spoils BatchNorm's statistics, or another buffer along with its loss.",
        ),
        Rule("nonfinite-update", "LossGuard", "The optimizer makes weights NaN or infinite from finite gradients."),
        Rule(
            "contract",
            "BatchGuard",
            "A field of the batch is missing, or has another shape, dtype or range than declared.",
        ),
        Rule("unreadable-sample", "DataGuard", "The dataset raises for a sample, or a worker dies on it."),
        Rule("unpicklable-loader", "DataGuard", "Workers cannot start, since a part of the loader cannot be pickled."),
        Rule("none-sample", "DataGuard", "The dataset returns None, and the collate function cannot take it."),
        Rule("collate-error", "DataGuard", "Samples cannot be collated, or the collate function drops all of a batch."),
        Rule("empty-axis", "DataGuard", "A tensor without elements reaches a layer that cannot take it."),
        Rule("short-batch", "DataGuard", "A step fails only because its batch is smaller than the others."),
        Rule("step-error", "DataGuard", "Any other exception in a step."),
        Rule("nonfinite-sample", "DataGuard", "A sample holds NaN or an infinity. Only `scan` reports it.", WARNING),
        Rule("empty-sample", "DataGuard", "A sample holds an array without elements. Only `scan` reports it.", WARNING),
        Rule(
            "dropped-sample", "DataGuard", "The collate function leaves a sample out. Only `scan` reports it.", WARNING
        ),
        Rule("device-error", "ReplayGuard", "A CUDA, cuBLAS or cuDNN error."),
        Rule("out-of-memory", "ReplayGuard", "The device or the host is out of memory."),
        Rule("hard-death", "ReplayGuard", "The process is ended by a signal. Only `lightning-guard run` reports it."),
        Rule("compile-ddp", "CompileGuard", "Compiled code runs, or fails to compile, under DDP.", WARNING),
        Rule("rank-stall", "RankGuard", "The ranks make no progress.", WARNING),
        Rule("uneven-batches", "RankGuard", "Ranks have different numbers of training batches.", WARNING),
        Rule("sync-keys", "RankGuard", "Ranks log different keys with `sync_dist=True`.", WARNING),
        Rule("unused-parameters", "RankGuard", "DDP fails because some parameters get no gradient."),
        Rule(
            "mixed-libraries",
            "EnvironmentGuard",
            "Parts of one CUDA library are loaded from different folders.",
            WARNING,
        ),
        Rule(
            "unsupported-gpu",
            "EnvironmentGuard",
            "This torch has no code for the GPU, or the driver is too old for it.",
            WARNING,
        ),
        Rule("low-memory", "EnvironmentGuard", "Little GPU or host memory is free when the run starts.", WARNING),
        Rule(
            "shared-memory",
            "EnvironmentGuard",
            "Shared memory cannot hold the batches that the workers prepare.",
            WARNING,
        ),
    )
)


def table() -> str:
    """The rules as a Markdown table."""
    rules = sorted(RULES.values(), key=lambda rule: rule.part)
    rows = [f"| `{rule.name}` | {rule.part} | {rule.severity} | {rule.summary} |" for rule in rules]
    return "\n".join(["| Rule | Callback | Severity | Fires when |", "|---|---|---|---|", *rows])
