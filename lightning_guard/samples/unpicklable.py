"""Says what keeps a DataLoader's workers from starting. Unless they are forked, they get their job as a pickle."""

import inspect
import os
import pickle
from itertools import pairwise
from typing import Any

from lightning_guard import _torch
from lightning_guard.batches import ARRAYS
from lightning_guard.finding import Fault, lines
from lightning_guard.samples.tracking import Loader
from lightning_guard.sites import Site, error_stack
from lightning_guard.wording import summary

_ADVICE = (
    "Define functions and classes at the top level of a module, and open files inside the worker.\n"
    'Or, on Linux, pass multiprocessing_context="fork" to the DataLoader.'
)


class _Tracer(pickle.Pickler):
    last: Any = None

    def persistent_id(self, value: Any) -> Any:
        self.last = value
        return isinstance(value, ARRAYS) or None


def fault_of(error: Exception, loader: Loader | None = None) -> Fault | None:
    """None for any other error. `loader` is the user's, where another has been made from its parts."""
    if (started := _torch.loader_being_pickled(error_stack(error))) is None:
        return None
    loader = loader or Loader.of(started)
    problem = f"The DataLoader's workers cannot start. Under {loader.start_method}, all that they run must be pickled."
    parts = {"dataset": loader.dataset, "collate_fn": loader.collate, "worker_init_fn": loader.worker_init}
    site = None
    for name, part in parts.items():
        with open(os.devnull, "wb") as nowhere:
            try:
                (tracer := _Tracer(nowhere)).dump(part)
            except Exception as again:
                if str(again) == str(error):  # A shared lock fails here, and passes while a worker starts.
                    problem, site = lines(problem, f"Its {name} cannot be."), _made_at(tracer.last) or _made_at(part)
                    break
    # From its notes, the innermost attribute and whose it is.
    notes = [note.removeprefix("when serializing ") for note in getattr(error, "__notes__", ())]
    held = [
        f"It is in {owner.removesuffix(' state').rpartition('.')[2]}.{item.removeprefix('dict item ').strip("'")}."
        for item, owner in pairwise(notes)
        if item.startswith("dict item ") and owner.endswith(" state")
        if not owner.startswith(("multiprocessing.", "lightning_guard."))
    ]
    return Fault("unpicklable-loader", lines(problem, summary(error), *held[:1]), _ADVICE, site=site)


def _made_at(value: Any) -> Site | None:
    """A function's line, or that of the first method of a class or of an object's class."""
    kind = value if isinstance(value, type) else type(value)
    functions = filter(inspect.isfunction, (value, *vars(kind).values()))
    return next(filter(None, map(Site.of_function, functions)), None)
