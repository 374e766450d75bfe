"""Says which samples made a dataset, a collate function or a worker fail, and why."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lightning_guard.batches import ARRAYS, fields, shapes
from lightning_guard.finding import Fault, lines
from lightning_guard.samples.naming import Naming, contents, underneath
from lightning_guard.samples.probe import Failure, collate_alone, collated, others, probed
from lightning_guard.samples.tracking import Loader, Source
from lightning_guard.sites import Site, error_stack
from lightning_guard.wording import counted, death, described, listed, summary

Layout = dict[str, str]


def layout(sample: Any) -> Layout:
    """For each field, what must agree between samples for the default collate function."""
    return {path: described(leaf) if isinstance(leaf, ARRAYS) else _kind(leaf) for path, leaf in fields(sample)}


def _kind(value: Any) -> str:
    return (
        "None"
        if value is None
        else "a number"
        if isinstance(value, (int, float)) or hasattr(value, "dtype")
        else f"a {type(value).__name__}"
    )


def difference(odd: Layout, usual: Layout) -> str:
    path = next(path for path in (*usual, *odd) if odd.get(path) != usual.get(path))
    name = f"Field {path!r}" if path else "The sample"
    return f"{name} is {odd.get(path, 'missing')} where the others have {usual.get(path, 'no such field')}."


def dataset_site(loader: Loader, index: Any) -> Site | None:
    dataset = underneath(loader.dataset, index)[0] if isinstance(index, int) else loader.dataset
    return Site.of_function(type(dataset).__getitem__ if loader.indexable else type(dataset).__iter__)


def collate_site(loader: Loader) -> Site | None:
    return Site.of_function(loader.collate, " if ")


def unreadable(failure: Failure) -> Fault:
    problem = f"The dataset could not load a sample.\n{failure.text}"
    return Fault(
        "unreadable-sample",
        problem,
        "Mend or remove the sample. `lightning-guard scan` finds all like it.",
        site=failure.site,
    )


def none_sample(loader: Loader, index: Any) -> Fault:
    problem = "The dataset returned None, which the collate function cannot take."
    advice = "Return a sample on every path of __getitem__, or filter such samples out of the dataset."
    return Fault("none-sample", problem, advice, site=dataset_site(loader, index))


def load_fault(error: BaseException, source: Source, naming: Naming) -> Fault:
    """Explain an exception of a DataLoader, by loading its samples again."""
    indices, loader = source.indices, source.loader
    if indices and (loader.batched or len(indices) == 1):
        samples = probed(loader, indices)
        if found := _diagnosed(loader, indices, samples):
            naming.blame(found[0], source, found[1])
            found[0].data = found[0].data if found[1] else contents(source, None)
            return found[0]
    # A worker's exception carries its own traceback as text, which ends with the cause.
    cause = summary(error) if loader.start_method is None else str(error).strip().splitlines()[-1]
    again = " Loading its samples again worked, so the cause is random or lies outside the data." if indices else ""
    problem = f"The DataLoader failed on a batch.{again}\n{cause}"
    return Fault("unreadable-sample", problem, site=Site.of(error_stack(error)), data=contents(source, None))


def worker_fault(source: Source, code: int, naming: Naming) -> Fault:
    """Explain the death of a worker."""
    how = death(code)
    advice = {
        "SIGKILL": "Likely cause: the host ran out of memory. Use fewer workers or a lower prefetch_factor.",
        "SIGBUS": (
            "Likely cause: shared memory is full. Enlarge /dev/shm (docker run --shm-size), or use fewer workers."
        ),
    }.get(how, "Likely cause: a native decoder crashed. Mend or remove the sample.")
    fault = Fault("unreadable-sample", f"A DataLoader worker died of {how}.", advice, data=contents(source, None))
    # Doing again what exhausted the memory could take more than the worker with it.
    if source.indices and how not in ("SIGKILL", "SIGBUS"):
        results = probed(source.loader, source.indices)
        if isinstance(results[-1], Failure) and results[-1].site is None:
            naming.blame(fault, source, [len(results) - 1])
            fault.site = dataset_site(source.loader, source.indices[len(results) - 1])
    return fault


def _diagnosed(loader: Loader, indices: list[Any], samples: list[Any]) -> tuple[Fault, list[int]] | None:
    """The fault and the positions of the guilty samples, if the failure comes back."""
    if failed := [position for position, sample in enumerate(samples) if isinstance(sample, Failure)]:
        return unreadable(samples[failed[0]]), failed
    failure = collated(loader, samples)
    if not isinstance(failure, Failure):
        there = probed(loader, indices, collate_alone) if loader.start_method and loader.stacks else []
        if not (failed := [position for position, result in enumerate(there) if result is not None]):
            return None
        problem = f"The samples of a batch cannot be collated.\n{there[failed[0]].text}"
        return Fault("collate-error", problem, site=dataset_site(loader, indices[failed[0]])), failed
    alone = [p for p, sample in enumerate(samples) if isinstance(collated(loader, [sample]), Failure)]
    fault = Fault("collate-error", f"The samples of a batch cannot be collated.\n{failure.text}", site=failure.site)
    spare = [s for s in probed(loader, others(loader, indices, 8)) if not isinstance(s, Failure)]
    if len(alone) == len(samples):
        if spare and all(isinstance(collated(loader, [sample] * len(samples)), Failure) for sample in spare):
            fault.advice = (
                "It fails on other samples too, so look at the collate function and at what the dataset returns."
            )
            return fault, []
        if loader.batched and not loader.stacks and collated(loader, []) == failure:
            fault.problem = lines(
                (
                    f"The collate function dropped all {counted(len(samples), 'sample')} of a batch, "
                    "and failed on the empty rest."
                ),
                failure.text,
                f"The first is {shapes(samples[0]) or repr(samples[0])[:80]}.",
            )
            fault.advice = "Filter such samples out of the dataset. Any shuffle can fill a batch with them."
            return fault, alone
    nones = [position for position in alone if samples[position] is None]
    if nones and isinstance(collated(loader, [*spare[:1], None]), Failure):
        return none_sample(loader, indices[nones[0]]), nones
    guilty = [position for position in alone if samples[position] is not None]
    return _odd_ones(fault, loader, indices, samples, spare, guilty)


def _odd_ones(
    fault: Fault, loader: Loader, indices: list[Any], samples: list[Any], spare: list[Any], guilty: list[int]
) -> tuple[Fault, list[int]]:
    """The error blames whichever sample differs from the first. The guilty ones differ from most."""
    everyone = [sample for sample in (*samples, *spare) if sample is not None]
    layouts = [layout(sample) for sample in everyone]
    usual = Counter(tuple(each.items()) for each in layouts).most_common(1)[0][0]
    model = everyone[layouts.index(dict(usual))]
    guilty = guilty or [p for p, sample in enumerate(samples) if isinstance(collated(loader, [model, sample]), Failure)]
    fault.site = fault.site if fault.site and fault.site.frames else dataset_site(loader, indices[(guilty or [0])[0]])
    if loader.stacks and layouts.count(dict(usual)) * 2 <= len(layouts):
        fault.problem += f"\nThey have many shapes: {listed(list(dict.fromkeys(map(shapes, everyone))), 3)}."
        fault.advice = "Resize or pad them in the dataset, or pass a collate_fn that does."
        return fault, []
    if guilty and (odd := layout(samples[guilty[0]])) != dict(usual):
        fault.problem = f"The samples of a batch cannot be collated.\n{difference(odd, dict(usual))}"
    fault.advice = "Mend the sample, or convert every sample to one form in the dataset."
    return fault, guilty


def stand_in(source: Source) -> list[Any]:
    """A sound batch of the same size as one that failed, in a list of one if there is any."""
    indices: Sequence[Any] = source.indices or ()
    for sample in probed(source.loader, others(source.loader, indices, 8)):
        if not isinstance(sample, Failure) and not isinstance(
            batch := collated(source.loader, [sample] * len(indices)), Failure
        ):
            return [batch]
    return []
