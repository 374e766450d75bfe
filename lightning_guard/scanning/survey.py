"""`scan`: one pass over a loader, with its findings grouped by cause."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler
from tqdm.auto import tqdm

from lightning_guard import _lightning
from lightning_guard.contract import Contract
from lightning_guard.finding import ERROR, Fault, Finding, lines
from lightning_guard.policy import IGNORE, Policy, parse_exemptions
from lightning_guard.rules import RULES
from lightning_guard.samples import failures, tracking, unpicklable
from lightning_guard.samples.naming import Naming
from lightning_guard.samples.probe import unchanged
from lightning_guard.samples.tracking import Loader, Source
from lightning_guard.scanning.batching import Batching
from lightning_guard.scanning.drafting import Draft
from lightning_guard.scanning.examiner import Examiner, Report
from lightning_guard.scanning.trial import ModelTrial
from lightning_guard.state import Dice
from lightning_guard.wording import counted, listed, unknown


def scan(
    loader: DataLoader[Any],
    model: Any = None,
    batch: Mapping[Any, Any] | str | os.PathLike[str] | None = None,
    *,
    stage: str = "train",
    batch_size: int | None = None,
    ranks: int = 1,
    ignore: str | Sequence[str] = (),
    sample_name: Callable[[Any, int], object] | None = None,
    write_contract: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> list[Finding]:
    """Check every sample of a loader, with its workers and its collate function.

    Args:
        model: A LightningModule. Its step for `stage` runs on every batch, and it is left as it was.
        batch: A contract, as for `BatchGuard`.
        stage: "train", "validate", "test" or "predict".
        batch_size: Of each rank in training, if it is not the loader's.
        ranks: The number of ranks in training.
        ignore: Rules to leave out.
        sample_name: Gives a sample's name from the dataset and the index.
        write_contract: A new YAML file for a draft contract that all sound batches meet.
    """
    survey = Survey(Contract(batch or {}), ignore, Naming(None, sample_name), write_contract, progress)
    findings = survey.run(loader, model, stage, batch_size, ranks)
    survey.write_draft()
    return findings


@dataclass
class _Cause:
    fault: Fault
    samples: list[Any] = field(default_factory=list)


class Survey:
    """The options that several loaders share, and the draft contract of all."""

    def __init__(
        self,
        contract: Contract,
        ignore: str | Sequence[str],
        naming: Naming,
        draft_file: str | os.PathLike[str] | None,
        progress: bool,
    ) -> None:
        self._contract, self._naming, self._progress = contract, naming, progress
        self._policy = Policy({rule.part: {} for rule in RULES.values()}, parse_exemptions(ignore))
        self._draft, self._draft_file = Draft(), Path(draft_file) if draft_file else None
        if self._draft_file and (self._draft_file.exists() or not self._draft_file.parent.is_dir()):
            raise ValueError(f"The draft contract needs a new file in a folder that exists, not {self._draft_file}.")

    def write_draft(self) -> None:
        if self._draft_file:
            self._draft_file.write_text(
                yaml.safe_dump(self._draft.contract(), sort_keys=False, default_flow_style=None, allow_unicode=True),
                encoding="utf-8",
            )

    def run(
        self,
        source: DataLoader[Any],
        model: Any,
        stage: str,
        batch_size: int | None,
        ranks: int,
        datamodule: Any = None,
    ) -> list[Finding]:
        if not isinstance(source, DataLoader):
            raise TypeError(f"scan needs a DataLoader, not a {type(source).__name__}.")
        if stage not in (stages := [name for name in _lightning.STEP_HOOKS if name != "sanity_check"]):
            raise ValueError(unknown("stage", stage, stages))
        if ranks < 1 or (batch_size is not None and batch_size < 1):
            raise ValueError(f"ranks and batch_size must be at least 1, not {ranks} and {batch_size}.")
        if model is not None and not hasattr(model, "training_step"):
            raise TypeError(f"scan needs a LightningModule as its model, not a {type(model).__name__}.")
        loader = Loader.of(source)
        examiner = Examiner(
            loader,
            self._contract,
            stage,
            keeps=model is not None,
            drafts=self._draft_file is not None,
            grouped=_has_own_batches(source),
        )
        causes: dict[Any, _Cause] = {}
        total = 0
        with ExitStack() as stack:
            stack.enter_context(Dice(torch.device("cpu")).forked())
            trial = (
                None
                if model is None
                else stack.enter_context(ModelTrial.of(model, loader, stage, self._policy, datamodule))
            )
            bar = stack.enter_context(
                tqdm(
                    total=_length(source),
                    unit=" samples",
                    desc="Scanning",
                    leave=False,
                    disable=None if self._progress else True,
                )
            )
            for indices, report in _reports(source, examiner):
                for position, fault in (
                    *report.faults,
                    *(trial.faults(report.sound) if trial and report.sound else ()),
                ):
                    cause = causes.setdefault((fault.key, fault.topic), _Cause(fault))
                    if position is not None and not fault.in_code:
                        cause.samples.append(indices[position] if indices else total + position)
                if report.draft is not None:
                    self._draft.merge(report.draft)
                total += report.count
                bar.update(report.count)
            batching = _batching(source, total, batch_size, ranks)
            faults = [self._summed_up(cause, loader, total, batching) for cause in causes.values()]
            if trial and batching and batching.last and (short := trial.short_batch(batching.last)):
                data = (
                    f"With {batching}, the last batch of each epoch holds {counted(batching.last, 'sample')}. "
                    "With more, the step passes."
                )
                advice = "Pass drop_last=True to the DataLoader."
                faults.append(replace(short, rule="short-batch", severity=ERROR, data=data, advice=advice))
        return [fault.finding() for fault in faults if self._policy.action(fault) != IGNORE]

    def _summed_up(self, cause: _Cause, loader: Loader, total: int, batching: Batching | None) -> Fault:
        fault, samples = cause.fault, cause.samples
        samples = list({str(index): index for index in samples}.values())
        if len(samples) == total > 1:
            fault.data = f"All {total} samples are affected, so look at the code first."
            if fault.rule == "step-error":
                fault.advice = "A scan runs the step alone: without other hooks, and without the Trainer's loops."
        elif samples and loader.indexable:
            self._naming.blame(fault, Source(replace(loader, batched=True), samples), range(len(samples)))
            fault.data += f" ({len(samples)} of {total})"
        elif samples:
            fault.data = f"Positions in the stream: {listed(samples, 12)} ({len(samples)} of {total})"
        if fault.rule == "dropped-sample" and batching:
            chance = batching.chance_of_only(samples)
            often = f", or once in {1 / chance:,.0f} epochs" if 1e-9 < chance < 0.5 else ""
            fault.data = lines(
                fault.data,
                (
                    f"With {batching}, the chance per epoch that a batch holds only such samples is "
                    f"{chance * 100:.3g}%{often}."
                ),
            )
        return fault


def _indices(source: DataLoader[Any]) -> Sequence[Any]:
    """Every index that the loader may draw, in any epoch and on any rank."""
    dataset, sampler = source.dataset, getattr(source.batch_sampler, "sampler", source.sampler)
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    if isinstance(sampler, (list, range)) and not isinstance(next(iter(sampler), None), list):
        return sampler
    drawn = source.batch_sampler or ([index] for index in sampler)
    if hasattr(dataset, "__len__") and type(next(iter(next(iter(drawn), [0])), 0)) not in (str, tuple, list):
        return range(len(dataset))  # type: ignore[arg-type]
    return [*indices for indices in source.batch_sampler or ([index] for index in sampler)]


def _has_own_batches(source: DataLoader[Any]) -> bool:
    return source.batch_sampler is not None and type(source.batch_sampler) is not BatchSampler


def _length(source: DataLoader[Any]) -> int | None:
    with suppress(TypeError):
        return len(_indices(source) if Loader.of(source).indexable else source.dataset)  # type: ignore[arg-type]
    return None


def _ended(fault: Fault, why: str = "") -> tuple[None, Report]:
    return None, Report(0, [(None, replace(fault, advice=lines(fault.advice, f"{why}The scan ended here.")))])


def _reports(source: DataLoader[Any], examiner: Examiner) -> Iterator[tuple[Sequence[Any] | None, Report]]:
    loader = examiner.loader
    workers = {
        name: getattr(source, name) for name in ("num_workers", "prefetch_factor", "multiprocessing_context", "timeout")
    }
    if not loader.indexable:
        workers |= {"collate_fn": examiner.examine, "worker_init_fn": source.worker_init_fn}
        try:
            yield from ((None, report) for report in DataLoader(source.dataset, source.batch_size, **workers))
        except Exception as error:
            if unsent := unpicklable.fault_of(error, loader):
                yield _ended(unsent)
            else:
                fault = failures.load_fault(error, Source(loader, None), Naming())
                yield _ended(fault, "A stream cannot go on after an exception. ")
        return
    workers |= {"collate_fn": unchanged, "worker_init_fn": examiner.start_worker}
    indices, step = _indices(source), loader.batch_size or (8 if loader.batched else 1)
    places: Sequence[int] = range(0, len(indices), step)
    own: list[list[Any]] = []
    if _has_own_batches(source):  # It may group samples that only fit together.
        own = [Source(loader, batch).indices or [] for batch in source.batch_sampler or ()]
        drawn = {str(index) for batch in own for index in batch}
        own += [[index] for index in indices if str(index) not in drawn]
        places = range(len(own))
    start, deadly = 0, set[Any]()

    def chunks(start: int) -> Iterator[Sequence[Any]]:
        whole = (own[place] if own else list(indices[place : place + step]) for place in places[start:])
        return ([index for index in chunk if index not in deadly] for chunk in whole) if deadly else whole

    if not source.num_workers:
        yield from ((chunk, examiner[chunk]) for chunk in chunks(0))
        return
    while start < len(places):
        with tracking.TRACKING:
            try:
                reports = iter(DataLoader(examiner, None, sampler=chunks(start), **workers))
            except Exception as error:
                if not (unsent := unpicklable.fault_of(error, loader)):
                    raise
                yield _ended(unsent)
                return
            try:
                for chunk, report in zip(chunks(start), reports, strict=True):
                    start += 1
                    yield chunk, report
            except RuntimeError as error:
                if not (death := tracking.dead_worker(error)):
                    raise
                fault = failures.worker_fault(
                    Source(replace(loader, batched=True), list(death[0].drawn or ())), death[1], Naming()
                )
                if not fault.samples:
                    yield _ended(fault)
                    return
                deadly.update(fault.samples)
                yield fault.samples, Report(1, [(0, fault)])
            finally:
                del reports


def _batching(source: DataLoader[Any], total: int, batch_size: int | None, ranks: int) -> Batching | None:
    """None where a sampler of the user's own decides."""
    size = batch_size or source.batch_size
    usual = isinstance(
        source.sampler, (RandomSampler, SequentialSampler, SubsetRandomSampler, torch.utils.data.DistributedSampler)
    )
    shuffled = getattr(source.sampler, "shuffle", not isinstance(source.sampler, SequentialSampler))
    return Batching(total, size, ranks, source.drop_last, shuffled) if size and total and usual else None
