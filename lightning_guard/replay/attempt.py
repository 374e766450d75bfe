"""One run of a capsule on one device. This is the fresh process: `python -m lightning_guard.replay.attempt`."""

import faulthandler
import importlib.abc
import importlib.util
import json
import logging
import os
import pdb
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from lightning_guard import _lightning, devices
from lightning_guard.finding import ERROR, Fault
from lightning_guard.inspector.explain import with_samples
from lightning_guard.inspector.rerun import Rerun
from lightning_guard.policy import Policy
from lightning_guard.record import Record
from lightning_guard.replay import capsule
from lightning_guard.replay.pickling import unpack
from lightning_guard.rules import RULES
from lightning_guard.samples.naming import Naming
from lightning_guard.samples.tracking import Loader, Source
from lightning_guard.sites import Site, error_stack
from lightning_guard.wording import summary


class _UsersModules(importlib.abc.MetaPathFinder):
    """Finds the modules that were loaded by their file's path."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> Any:
        file = self._files.get(name, "")
        return importlib.util.spec_from_file_location(name, file) if os.path.isfile(file) else None


def _prepare(manifest: capsule.Manifest) -> None:
    code, settings = manifest["code"], manifest["torch"]
    if os.path.isdir(code["folder"]):
        os.chdir(code["folder"])
    # The folders of another installation would bring its torch along.
    sys.path += [entry for entry in code["path"] if "-packages" not in entry]
    sys.meta_path.append(_UsersModules(code["modules"]))
    torch.set_num_threads(settings["threads"])
    torch.set_default_dtype(getattr(torch, settings["default_dtype"]))
    torch.set_float32_matmul_precision(settings["matmul_precision"])
    torch.use_deterministic_algorithms(settings["deterministic"])


def _record(stored: dict[str, Any]) -> Record:
    sources = [
        Source(
            Loader(None, default_collate if s["stacks"] else None, s["batched"], s["batch_size"]),
            s["indices"],
            tuple(s["path"]),
        )
        for s in stored["sources"]
    ]
    stored["sources"] = sources
    return Record(**stored)


def _staged(folder: Path, manifest: capsule.Manifest, device: torch.device) -> Any:
    """A Trainer that holds the capsule's model as the original held it."""
    others = None
    if manifest["weights"]["source"] == "checkpoint":
        others = torch.load(manifest["weights"]["path"], "cpu", weights_only=False, mmap=True)["state_dict"]
    model = unpack(folder / "model", device, others)
    trainer = _lightning.bare_trainer(
        model["module"], device, manifest["precision"], benchmark=manifest["torch"]["cudnn_benchmark"]
    )
    torch.use_deterministic_algorithms(manifest["torch"]["deterministic"])
    trainer.datamodule = model["datamodule"]
    _lightning.stage_alone(
        trainer, model["module"], manifest["stage"], manifest["epoch"], manifest["step"], model["optimizers"]
    )
    return trainer


def _to_users_frame(error: BaseException) -> Any:
    """The traceback, cut off below the user's line so that the debugger opens there."""
    own, entry = Site.of(error_stack(error)).own, error.__traceback__
    while entry is not None:
        if own and (entry.tb_frame.f_code.co_filename, entry.tb_lineno) == own[:2]:
            entry.tb_next = None
        entry = entry.tb_next
    return error.__traceback__


def run(folder: Path, device: torch.device, debug: bool = False) -> dict[str, Any]:
    """The outcome, as the fields of `verdicts.Outcome`."""
    manifest = capsule.read(folder)
    _prepare(manifest)
    trainer, step = _staged(folder, manifest, device), unpack(folder / "step", device)
    window, control = list(map(_record, step["window"])), step["control"] and _record(step["control"])
    policy = Policy({rule.part: {} for rule in RULES.values()})
    original = manifest["finding"]
    sought = (
        Fault(original["rule"], "")
        if original["rule"] in RULES and RULES[original["rule"]].severity != ERROR and RULES[original["rule"]].check
        else None
    )
    with Rerun(trainer, policy, updates=True) as rerun:
        for record in window:
            fault = rerun.attempt(record, sought, fresh=record is window[0])
            if fault is not None:
                break
        loss = rerun.losses[0].sum().item() if rerun.losses and devices.alive(device) else None
        if (
            fault is None
            and record.stage == "train"
            and trainer.optimizers
            and trainer.lightning_module.automatic_optimization
        ):
            fault = rerun.update()
        error = rerun.error
        if debug and (raised := error or rerun.halt) is not None:
            print(fault.finding() if fault else "")
            pdb.post_mortem(_to_users_frame(raised))
        if error is not None and devices.is_out_of_memory(error, device) and original["rule"] != "out-of-memory":
            return {
                "obstacle": (
                    "it ran out of memory, which another process may still hold "
                    f"({summary(error).splitlines()[0][:80]})"
                )
            }
        if fault is not None and error is not None and devices.is_device_error(error):
            fault.rule = "device-error"
        if fault is not None and devices.alive(device) and not (error and devices.is_out_of_memory(error, device)):
            with_samples(rerun, fault, sought, record, control, Naming())
    return {"finding": fault and fault.finding().as_dict(), "loss": loss}


def main(folder: str, device: str, result: str, debug: str = "") -> None:
    faulthandler.enable(Path(result).with_suffix(".crash").open("w"))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    try:
        if device != "cpu" and not getattr(torch, device).is_available():
            outcome = {"obstacle": f"there is no {device} device here"}
        else:
            outcome = run(Path(folder), torch.device(device if device == "cpu" else f"{device}:0"), bool(debug))
    except Exception as error:
        outcome = {"obstacle": f"the capsule could not be loaded ({summary(error)})"}
    Path(result).write_text(json.dumps(outcome), encoding="utf-8")
    sys.stdout.flush()
    os._exit(0)  # Freeing tensors of a dead device may abort.


if __name__ == "__main__":
    main(*sys.argv[1:])
