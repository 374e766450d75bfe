"""How a message names samples."""

import bisect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from lightning_guard.batches import children
from lightning_guard.finding import Fault
from lightning_guard.samples.tracking import Source
from lightning_guard.wording import listed

_FILE = re.compile(r"[^\n]{1,300}\.\w{2,5}")


def underneath(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset and the index that subsets and concatenations lead to."""
    while isinstance(dataset, (Subset, ConcatDataset)):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part]
    return dataset, index


def file_of(dataset: Any, index: int) -> str | None:
    """A sample's file, if the dataset has a list with a path for each sample, as torchvision's have."""
    for entries in getattr(dataset, "__dict__", {}).values():
        if isinstance(entries, (list, tuple)) and len(entries) == len(dataset):
            entry = entries[index]
            for value in (entry, *children(entry).values()):
                if isinstance(value, os.PathLike) or (isinstance(value, str) and _FILE.fullmatch(value)):
                    return str(value)
    return None


@dataclass(frozen=True)
class Naming:
    """The options `sample_id` and `sample_name`."""

    id_field: str | None = None
    name: Callable[[Any, int], object] | None = None

    def blame(
        self, fault: Fault, source: Source | None, positions: Sequence[int], part: Any = None, number: int | None = None
    ) -> None:
        """Enter the samples at these positions of a batch as the guilty ones."""
        indices, ids = source and source.indices, self._ids(part)
        if source is not None and indices:
            fault.samples = tuple(sorted({indices[p] for p in positions if isinstance(indices[p], int)}))
            by_index = {indices[p] if fault.samples else str(indices[p]): p for p in positions}
            notes = [
                (index, self.notes(source.loader.dataset, index) + ids[p : p + 1])
                for index, p in sorted(by_index.items())
            ]
            title = "Sample" if len(notes) == 1 else "Samples"
            where = f" of loader {'.'.join(source.path)!r}" if source.path else ""
        else:
            notes = [(p, ids[p : p + 1]) for p in positions]
            title = "Position" if len(notes) == 1 else "Positions"
            where = f" of batch {number}"
        names = [f"{index} ({', '.join(said)})" if said else str(index) for index, said in notes]
        fault.data = f"{title}{where}: {listed(names, 3 if notes and notes[0][1] else 12)}"

    def notes(self, dataset: Any, index: Any) -> list[str]:
        if dataset is None or not isinstance(index, int):
            return []
        try:
            base, inner = underneath(dataset, index)
            notes = [f"{type(base).__name__}[{inner}]"] * (base is not dataset)
            name = self.name(base, inner) if self.name else file_of(base, inner)
        except Exception as error:  # The sample's index matters more than its name.
            return [f"no name: {type(error).__name__}"]
        return notes + [str(name)] * (name is not None)

    def _ids(self, part: Any) -> list[str]:
        if self.id_field is None or part is None:
            return []
        for key in self.id_field.split("."):
            part = children(part).get(key)
        values = part.tolist() if hasattr(part, "tolist") else part
        values = values if isinstance(values, (list, tuple)) else [] if values is None else [values]
        return [f"{self.id_field}={value!r}" for value in values]


def contents(source: Source | None, number: int | None) -> str:
    """What a batch holds, for when no sample can be singled out."""
    indices = source and source.indices
    batch = "The batch" if number is None else f"Batch {number}"
    return (
        f"{batch} holds samples {listed(indices, 10)}." if indices else "" if number is None else f"In batch {number}."
    )
