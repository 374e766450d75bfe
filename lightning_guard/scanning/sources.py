"""`lightning-guard scan`: from config files or import paths to loaders and a model."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import jsonargparse
import torch
import yaml
from pytorch_lightning import seed_everything
from torch.utils.data import DataLoader, Dataset

from lightning_guard import _lightning, _torch
from lightning_guard.contract import Contract
from lightning_guard.files import is_yaml, read_mapping
from lightning_guard.finding import Finding
from lightning_guard.samples.naming import Naming
from lightning_guard.scanning.survey import Survey

_HOOKS = {
    "train": "train_dataloader",
    "validate": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}


def _imported(path: str) -> Any:
    module, colon, name = path.rpartition(":")
    if colon and module.endswith(".py"):
        sys.path.insert(0, str(Path(module).absolute().parent))
        path = f"{Path(module).stem}:{name}"
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {path!r}: {error}. Write it as package.module:name or file.py:name.") from None


def _built(configs: list[dict[str, Any]], section: str, path: str | None) -> Any:
    """A section of the configs, as LightningCLI builds it. `path` is the class of a section that names none."""
    parts = [config[section] for config in configs if config.get(section)]
    named = any("class_path" in part for part in parts)
    if not named and not path:
        if parts:
            raise ValueError(f"the config's {section} has no class_path. Name its class with --{section} MODULE:NAME.")
        return None
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    if named:
        parser.add_subclass_arguments(_lightning.DATA_HOOKS, section, fail_untyped=False)
    else:
        parser.add_class_arguments(_imported(path or ""), section, fail_untyped=False)
    parser.add_argument("--config", action="config")
    try:
        parsed = parser.parse_args([f"--config={yaml.safe_dump({section: part})}" for part in parts])
    except argparse.ArgumentError as error:
        raise ValueError(f"the config's {section}: {error}") from None
    return parser.instantiate_classes(parsed)[section]


def _called(value: Any) -> Any:
    return value() if callable(value) and not isinstance(value, torch.nn.Module) else value


def _declared(configs: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The options of the configs' guards."""
    for trainer in (config.get("trainer") or {} for config in configs):
        for callbacks in (trainer.get("callbacks"), trainer.get("callbacks+")):
            for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
                if isinstance(callback, dict) and str(callback.get("class_path")).endswith("Guard"):
                    yield callback.get("init_args") or {}


def _contract(file: Path | None, declared: list[dict[str, Any]]) -> Contract:
    """That of a file, which may be a config too, or else that of the configs' guards."""
    if file is not None:
        content = read_mapping(file)
        declared = list(_declared([content])) or [{"batch": content}]
    contract = Contract({})
    contract.terms = [*Contract(options.get("batch") or {}).terms for options in declared]
    return contract


def _ranks(configs: list[dict[str, Any]]) -> int:
    trainer = {key: value for config in configs for key, value in (config.get("trainer") or {}).items()}
    devices = trainer.get("devices", 1)
    count = (
        len(devices)
        if isinstance(devices, list)
        else int(devices)
        if str(devices).isdecimal()
        else len(str(devices).strip(",").split(","))
    )
    return count * int(trainer.get("num_nodes", 1))


def _loaders(data: Any, stages: list[str] | None, batch_size: int | None) -> Iterator[tuple[str, str, Any]]:
    """Each with its name and its stage."""
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size or 32, shuffle=not isinstance(data, torch.utils.data.IterableDataset))
    if isinstance(data, DataLoader):
        yield "loader", (stages or ["train"])[0], data
        return
    if not isinstance(data, _lightning.DATA_HOOKS):
        raise ValueError(
            f"there is nothing to scan in {type(data).__name__}: "
            "give a DataLoader, a dataset, a datamodule or a config with one."
        )
    overridden = _lightning.namespace(data).utilities.model_helpers.is_overridden
    stages = stages or [stage for stage in ("train", "validate") if overridden(_HOOKS[stage], data)]
    if not stages or not all(overridden(_HOOKS[stage], data) for stage in stages):
        raise ValueError(f"{type(data).__name__} lacks {' or '.join(_HOOKS[stage] for stage in stages or ['train'])}.")
    data.prepare_data()
    for call in dict.fromkeys("fit" if stage in ("train", "validate") else stage for stage in stages):
        data.setup(call)
    for stage in stages:
        loaders = _torch.tree_leaves(getattr(data, _HOOKS[stage])())
        yield from (
            (stage if len(loaders) == 1 else f"{stage} {number}", stage, loader)
            for number, loader in enumerate(loaders)
        )


def scan_all(args: argparse.Namespace) -> list[tuple[str, Finding]]:
    sys.path.insert(0, os.getcwd())
    if not args.source and is_yaml(args.model or ""):  # As in `scan --model config.yaml`.
        args.source, args.model = [args.model], ""
    files = list(filter(is_yaml, args.source))
    if (len(files) != len(args.source) and len(args.source) > 1) or not args.source:
        raise ValueError("give either config files or one import path.")
    configs = [config.get("fit", config) for config in map(read_mapping, files)]
    declared = list(_declared(configs))
    ignore = [*args.ignore, *_torch.tree_leaves([each.get("ignore") or [] for each in declared])]
    survey = Survey(_contract(args.contract, declared), ignore, Naming(), args.write_contract, progress=True)
    findings: list[tuple[str, Finding]] = []
    with redirect_stdout(sys.stderr):  # The user's code may print, and the output may be JSON.
        # Seeded and built in LightningCLI's order, so that a random split comes out the same.
        for config in configs:
            if type(seed := config.get("seed_everything")) is int:
                seed_everything(seed, verbose=False)
        model = None
        if files and (args.model is not None or not (args.data or any(config.get("data") for config in configs))):
            model = _built(configs, "model", args.model)
        data = _built(configs, "data", args.data) if files else _called(_imported(args.source[0]))
        if not files and args.model is not None:
            model = _called(_imported(args.model)) if args.model else data
        if (args.model is not None or data is None) and not hasattr(model, "training_step"):
            raise ValueError("there is no LightningModule. Name one with --model MODULE:NAME, or in the config.")
        data = model if data is None else data
        model = None if args.model is None else model
        datamodule = data if isinstance(data, _lightning.DATA_HOOKS) and not hasattr(data, "training_step") else None
        for name, stage, loader in _loaders(data, args.stage, args.batch_size):
            runs = model is not None and (
                stage == "predict"
                or _lightning.namespace(model).utilities.model_helpers.is_overridden(
                    _lightning.STEP_HOOKS[stage], model
                )
            )
            ranks = _ranks(configs) if args.ranks is None else args.ranks
            findings += [
                (name, finding)
                for finding in survey.run(loader, model if runs else None, stage, args.batch_size, ranks, datamodule)
            ]
    survey.write_draft()
    return findings
