"""Every private name of Lightning and torchmetrics that the package uses."""

import importlib
import importlib.util
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from lightning_guard.patching import replaced, wrapped

STEP_HOOKS = {
    "train": "training_step",
    "sanity_check": "validation_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_EVERY_STEP = re.compile(r"on_\w+_(batch_start|batch_end|backward|zero_grad|optimizer_step)")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
    DATA_HOOKS: Any = (pytorch_lightning.core.hooks.DataHooks,)
else:
    import lightning.pytorch

    DATA_HOOKS = (pytorch_lightning.core.hooks.DataHooks, lightning.pytorch.core.hooks.DataHooks)

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """Each LightningCLI accepts only the callbacks of its own namespace."""


def namespace(value: Any) -> Any:
    """`pytorch_lightning` or `lightning.pytorch`, whichever a Trainer, module or datamodule comes from."""
    unified = any(base.__module__.startswith("lightning.") for base in type(value).__mro__)
    return importlib.import_module("lightning.pytorch" if unified else "pytorch_lightning")


# Where the guard steps in


def run_wrapped(trainer: Any, wrapper: Callable[..., Any]) -> Any:
    """Around the loops of one fit, validate, test or predict call, in each process and however they end."""
    return wrapped(trainer, "_run_stage", wrapper)


def teardown_wrapped(trainer: Any, wrapper: Callable[..., Any]) -> Any:
    return wrapped(trainer, "_teardown", wrapper)


@contextmanager
def steps_wrapped(trainer: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Around each step. A training step includes its backward pass and its update."""
    loop = trainer.fit_loop.epoch_loop
    owners = [(loop.automatic_optimization, "run"), (loop.manual_optimization, "run")]
    owners += [(trainer.strategy, hook) for hook in ("validation_step", "test_step", "predict_step")]
    with ExitStack() as stack:
        for owner, name in owners:
            stack.enter_context(wrapped(owner, name, wrapper))
        yield


def gradients_ready_wrapped(trainer: Any, wrapper: Callable[..., Any]) -> Any:
    """Around the hooks and the clipping that come last before an update."""
    return wrapped(trainer.precision_plugin, "_after_closure", wrapper)


def keep_sigterm_local(trainer: Any) -> None:
    """Lightning broadcasts a SIGTERM to the other ranks, which fails loudly once one of them has left."""
    with suppress(AttributeError, ValueError):  # Its handler is not in place.
        handlers = signal.getsignal(signal.SIGTERM).signal_handlers  # type: ignore[union-attr]
        handlers.remove(trainer._signal_connector._sigterm_notifier_fn)


def epoch_end_wrapped(trainer: Any, wrapper: Callable[..., Any]) -> Any:
    """Around the reset of logged values, which follows their reduction over ranks at the end of an epoch."""
    return wrapped(trainer._logger_connector, "reset_results", wrapper)


@contextmanager
def hooks_skipped(callback: Any, idle: Any) -> Iterator[None]:
    """Spare Lightning the calls, on every step, of hooks that do nothing: its own defaults, and `idle`."""
    with ExitStack() as stack:
        for name in filter(_EVERY_STEP.fullmatch, vars(pytorch_lightning.Callback)):
            hook = getattr(getattr(callback, name), "__func__", None)
            if hook is not None and hook in (idle, getattr(Callback, name)):
                stack.enter_context(replaced(callback, name, None))
        yield


# Steps


def step_arguments(stage: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What follows the batch in a step's arguments, from those of the call that `steps_wrapped` wraps."""
    return tuple(args[-1].values())[1:] if stage == "train" else args[1:]


def step_batch(stage: str, args: tuple[Any, ...]) -> Any:
    return args[-1]["batch"] if stage == "train" else args[0]


def with_batch(stage: str, args: tuple[Any, ...], batch: Any) -> tuple[Any, ...]:
    return (*args[:-1], args[-1] | {"batch": batch}) if stage == "train" else (batch, *args[1:])


def transferred(trainer: Any, batch: Any, dataloader: int) -> Any:
    """A batch from the loader as a step receives it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader)


def transfer_owners(trainer: Any) -> list[Any]:
    """The module and the datamodule, where they have transfer hooks of their own."""
    overridden = namespace(trainer).utilities.model_helpers.is_overridden
    owners = filter(None, (trainer.lightning_module, trainer.datamodule))
    return [owner for owner in owners if any(overridden(hook, owner) for hook in _TRANSFER_HOOKS)]


def position(trainer: Any) -> tuple[str, int, int]:
    """The stage, and the numbers of the dataloader and of the batch, that the running loop is at."""
    if (stage := trainer.state.stage._value_) == "train":
        return stage, 0, trainer.fit_loop.epoch_loop.batch_progress.current.processed
    cursor = trainer._active_loop._data_fetcher.iterator._iterator
    return stage, cursor._iterator_idx, max(cursor._idx - 1, 0)


def batches_begun(trainer: Any) -> int:
    """In this training epoch."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def has_length(trainer: Any) -> bool:
    """Whether the number of training batches is more than a limit or a stream's own estimate."""
    return not any(isinstance(getattr(loader, "dataset", None), IterableDataset) for loader in active_loaders(trainer))


def active_loaders(trainer: Any) -> list[Any]:
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return combined.flattened if combined is not None else []


def accumulating(trainer: Any) -> bool:
    """Whether more batches will add to the gradients of this one."""
    return trainer.accumulate_grad_batches != 1 and trainer.fit_loop._should_accumulate()


def count_step(trainer: Any) -> None:
    """Advance the global step past an update that did not take place."""
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    progress = loop.automatic_optimization.optim_progress.optimizer.step if automatic else None
    progress = progress or loop.manual_optimization.optim_step_progress
    progress.total.completed += 1
    progress.current.completed += 1


def toggled_off(module: Any) -> dict[Tensor, bool]:
    """The parameters that `toggle_optimizer` has frozen, and whether each required a gradient before."""
    return dict(module._param_requires_grad_state)


def compiler_state(module: Any) -> list[Any]:
    """What Lightning keeps of `torch.compile` on a module that was compiled as a whole."""
    return [module._compiler_ctx] if module._compiler_ctx else []


def untoggle(module: Any) -> None:
    for parameter, flag in toggled_off(module).items():
        parameter.requires_grad = flag
    module._param_requires_grad_state = {}


def _strategy_is(trainer: Any, *kinds: str) -> bool:
    return any(kind in base.__name__ for base in type(trainer.strategy).__mro__ for kind in kinds)


def is_sharded(trainer: Any) -> bool:
    """Whether no process holds the whole model, so that no step can run without the other ranks."""
    return _strategy_is(trainer, "FSDP", "DeepSpeed", "ModelParallel", "XLA")


def hides_gradients(trainer: Any) -> bool:
    return _strategy_is(trainer, "DeepSpeed", "XLA")


def is_ddp(trainer: Any) -> bool:
    """Outside `fit` the model is not wrapped, and compiled code is not split."""
    return isinstance(trainer.strategy.model, DistributedDataParallel)


def latest_checkpoint(trainer: Any) -> dict[str, Any] | None:
    """The newest local checkpoint of this run, or the one that it resumed from."""
    saved = [
        (c._last_global_step_saved, c._last_checkpoint_saved)
        for c in trainer.checkpoint_callbacks
        if hasattr(c, "_last_checkpoint_saved")
    ]
    found = [(step, str(path)) for step, path in (*saved, (None, trainer.ckpt_path)) if path and os.path.isfile(path)]
    if not found:
        return None
    step, path = max(found, key=lambda entry: entry[0] or -1)
    return {"source": "checkpoint", "step": step, "path": os.path.abspath(path)}


def bare_trainer(module: Any, device: Any, precision: Any, **options: Any) -> Any:
    """A Trainer of one process that writes and prints nothing."""
    package = namespace(module)
    plugins = [importlib.import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()]
    devices = 1 if device.index is None else [device.index]
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return package.Trainer(
        accelerator=device.type, devices=devices, precision=precision, plugins=plugins, max_epochs=1, **off, **options
    )


def has_trainer(module: Any) -> bool:
    return module._trainer is not None


@contextmanager
def borrowed(module: Any) -> Iterator[None]:
    """Afterwards a module has the Trainer and the modes that it had."""
    trainer, modes = module._trainer, [(child, child.training) for child in module.modules()]
    try:
        yield
    finally:
        module.trainer = trainer
        for child, mode in modes:
            child.training = mode


def stage_alone(trainer: Any, module: Any, stage: str, epoch: int, step: int, optimizers: list[Any]) -> None:
    """Put a new Trainer in the state of a running one, without calling any hook of the module."""
    states = namespace(trainer).trainer.states
    trainer.strategy.connect(module)
    module.trainer = trainer
    trainer.state.fn = states.TrainerFn({"train": "fit", "sanity_check": "fit"}.get(stage, stage))
    trainer.state.stage = states.RunningStage(stage)
    trainer.strategy.optimizers = optimizers
    trainer.strategy.model_to_device()
    trainer.precision_plugin.convert_module(module)
    trainer._data_connector.attach_datamodule(module, trainer.datamodule)
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.epoch_progress.current.processed = epoch
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step


def lightning_optimizers(trainer: Any) -> list[Any]:
    return list(trainer.strategy._lightning_optimizers)


def step_counter_hooks(optimizer: Any) -> list[tuple[Any, str]]:
    """The attributes by which an optimizer advances the global step under manual optimization."""
    return [(optimizer, "_on_before_step"), (optimizer, "_on_after_step")]


# Logged values and metrics


def logs_now(trainer: Any) -> bool:
    """Whether the training step that is about to run is one that Lightning logs."""
    interval = trainer.log_every_n_steps
    return bool(interval) and (trainer.fit_loop.epoch_loop._batches_that_stepped + 1) % interval == 0


def log_step(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def _results(trainer: Any) -> dict[str, Any]:
    results = getattr(trainer._active_loop, "_results", None)
    return {} if results is None else results


def names_a_loss(name: str) -> bool:
    """The best loss so far starts out infinite."""
    return "loss" in (name := name.lower()) and "best" not in name


def logged_losses(trainer: Any) -> dict[str, Tensor]:
    """The running totals of what is logged under a name with "loss" in it."""
    return {
        key: result.value
        for key, result in _results(trainer).items()
        if result.is_tensor and names_a_loss(result.meta.name) and result.meta.is_mean_reduction
    }


def logged_state(trainer: Any) -> Callable[[], None]:
    """A function that takes back everything logged from now on. Lightning never changes these values in place."""
    results = _results(trainer)
    before = {key: (result, dict(vars(result))) for key, result in results.items()}

    def restore() -> None:
        # In evaluation a rank skips by itself, and must still join the others in reducing each key.
        alone = trainer.world_size > 1 and not trainer.training
        live = {key: result for key, result in results.items() if alone and not result.has_reset}
        owed = {key: result for key, result in live.items() if result.meta.sync.should or not result.is_tensor}
        for key, result in owed.items():
            if key not in before and result.is_tensor:
                result.reset()
        results.clear()
        results.update(owed)
        for key, (result, state) in before.items():
            vars(result).update(state)
            results[key] = result
        for result in owed.values():
            result.has_reset = False

    return restore


def synced_keys_observed(trainer: Any, on_key: Callable[[str, str], None]) -> Any:
    """A context that calls `on_key(name, hook and name)` when a value is first logged with `sync_dist`."""
    kind = importlib.import_module(
        f"{namespace(trainer).__name__}.trainer.connectors.logger_connector.result"
    )._ResultMetric
    original = kind.__init__

    def made(self: Any, metadata: Any, is_tensor: bool) -> None:
        original(self, metadata, is_tensor)
        if is_tensor and metadata.sync.should and not metadata.sync.rank_zero_only:
            on_key(metadata.name, f"{metadata.fx}.{metadata.name}")

    return replaced(kind, "__init__", made)


def metric_slots(metric: Any) -> list[tuple[dict[str, Any], str]]:
    return [(vars(metric), name) for name in (*metric._defaults, "_update_count", "_computed", "_forward_cache")]
