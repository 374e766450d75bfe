"""Every private name of torch that the package uses."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from multiprocessing import reduction
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import dataloader
lazy from torch._dynamo import eval_frame as dynamo
lazy from torch._dynamo.convert_frame import CatchErrorsWrapper
lazy from torch._dynamo.exc import BackendCompilerFailed

from lightning_guard.patching import replaced, wrapped

DispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
norms = torch._foreach_norm
copy_all = torch._foreach_copy_

# Operations and their kernels

_Key: Any = torch._C.DispatchKey
_PYTHON_BIT = torch._C.DispatchKeySet(_Key.Python).raw_repr()
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)


@cache
def overloads(name: str) -> list[Any]:
    """The overloads of an aten operation that eager code reaches."""
    packet = getattr(torch.ops.aten, name)
    usual = (getattr(packet, o) for o in packet.overloads() if "dimname" not in o.lower() and "hacked" not in o)
    return [op for op in usual if torch._C._dispatch_has_kernel(op.name())]


def op_name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def parameters_of(op: Any) -> dict[str, Any]:
    """An operation's parameters in order, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an in-place or `out=` operation writes to."""
    given = {**dict(zip(parameters_of(op), args, strict=False)), **kwargs}
    return [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def dispatch_key(device: torch.device) -> str:
    """Where a kernel sees an operation whole and above autograd. Inference mode leaves the autograd keys out."""
    if torch.is_inference_mode_enabled():
        return "BackendSelect"
    return f"Autograd{torch._C._dispatch_key_for_device(device.type)}"


@contextmanager
def kernel_installed(op: Any, key: str, make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Put `make(original)` in front of an operation. Both take the key set first."""

    def below(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return op.redispatch(keyset & _BELOW_BACKEND_SELECT, *args, **kwargs)

    kernel = make(below if key == "BackendSelect" else torch.library.get_kernel(op, key).call_boxed)
    never_compile(kernel)
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl(op, kernel, key, with_keyset=True)
        yield
    finally:
        library._destroy()


def never_compile(function: Callable[..., Any], callees: bool = True) -> None:
    """Keep Dynamo off a function that runs between compiled graphs, at no cost for each call."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def is_intercepted(keyset: Any) -> bool:
    """Whether a dispatch mode or a tensor subclass handles this call, as all tracing does."""
    return bool(keyset.raw_repr() & _PYTHON_BIT)


def is_tracing() -> bool:
    return (
        CompileContext.try_get() is not None
        or torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._functorch.peek_interpreter_stack() is not None
    )


def is_generated_call(caller: FrameType | None) -> bool:
    """Whether a kernel was called by a derivative formula or by Inductor's code, which the user did not write."""
    while caller is not None and caller.f_globals.get("__name__") == "torch._ops":
        caller = caller.f_back
    if caller is None or caller.f_code.co_name == "_engine_run_backward":
        return True
    return str(caller.f_globals.get("__name__")).startswith("torch._inductor.")


def functional_shapes(stack: Iterable[tuple[FrameType, int]]) -> tuple[torch.Size, torch.Size] | None:
    """The shapes that a loss of `torch.nn.functional` was given, before it broadcast them."""
    for frame, _ in stack:
        if frame.f_globals.get("__name__") == "torch.nn.functional":
            return frame.f_locals["input"].shape, frame.f_locals["target"].shape
    return None


def module_call(stack: Iterable[tuple[FrameType, int]]) -> tuple[nn.Module, Any] | None:
    """The innermost module that is being called, and its arguments."""
    for frame, _ in stack:
        if frame.f_code.co_name == "_call_impl" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            return module, (frame.f_locals.get("args"), frame.f_locals.get("kwargs"))
    return None


# Tensors and autograd


def dense_part(tensor: Any) -> Any:
    """The values that this process holds of a sparse or distributed tensor."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


class _ScriptedBuffers:
    """TorchScript keeps them in something that is not quite a dictionary."""

    def __init__(self, buffers: Any) -> None:
        self._buffers, self.get = buffers, buffers.__getitem__

    def __setitem__(self, name: str, value: Any) -> None:
        self._buffers[name] = value


def buffer_slots(module: nn.Module) -> list[tuple[Any, str]]:
    holders: Iterator[Any] = (child._buffers for child in module.modules())
    return [
        (buffers if isinstance(buffers, dict) else _ScriptedBuffers(buffers), name)
        for buffers in holders
        for name, _ in buffers.items()
    ]


def version(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def newest_node() -> int:
    """The number of the autograd node that was made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> Any:
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_shape(node: Any, output: int = 0) -> tuple[int, ...]:
    """The shape of the forward result that an autograd node stands for."""
    return tuple(node._input_metadata[output].shape)


def forget_step(scaler: Any, optimizer: Any) -> None:
    """Let a GradScaler unscale again after a step that never reached it."""
    scaler._per_optimizer_states.pop(id(optimizer), None)


def takes_hooks(optimizer: Any) -> bool:
    """A wrapper such as Lookahead may never have called `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def count_as_stepped(optimizer: Any) -> None:
    """Spare the user a scheduler's warning that it was stepped before the optimizer."""
    optimizer._opt_called = True


# DataLoader iterators

LoaderIterator = dataloader._BaseDataLoaderIter


@contextmanager
def loaders_observed(on_draw: Callable[..., None], on_next: Callable[..., Any]) -> Iterator[None]:
    """Call `on_draw(iterator, ticket, index)` for each draw, and `on_next(iterator, load)` for each `next`."""
    draw, load = LoaderIterator._next_index, LoaderIterator.__next__

    def next_index(self: Any) -> Any:
        index = draw(self)
        on_draw(self, getattr(self, "_send_idx", 0), index)
        return index

    def next_batch(self: Any) -> Any:
        return on_next(self, load)

    with replaced(LoaderIterator, "_next_index", next_index), replaced(LoaderIterator, "__next__", next_batch):
        yield


def outstanding(iterator: Any) -> Any:
    """The tickets whose batches are still with the workers or waiting their turn."""
    return getattr(iterator, "_task_info", ())


def loader_parts(iterator: Any) -> dict[str, Any]:
    """How an iterator's DataLoader makes its batches."""
    workers = getattr(iterator, "_workers", None)
    return {
        "dataset": iterator._dataset,
        "collate": iterator._collate_fn,
        "batched": iterator._auto_collation,
        "batch_size": getattr(iterator._index_sampler, "batch_size", None),
        "start_method": (workers[0]._start_method or torch.multiprocessing.get_start_method()) if workers else None,
        "worker_init": getattr(iterator, "_worker_init_fn", None),
    }


def loader_being_pickled(stack: Iterable[tuple[FrameType, int]]) -> Any:
    """The DataLoader whose worker was being sent its job, if any."""
    frames = [frame for frame, _ in stack]
    pickling = any(frame.f_code is reduction.dump.__code__ for frame in frames)
    starting = (frame for frame in frames if frame.f_code is dataloader.DataLoader._get_iterator.__code__)
    return next((frame.f_locals["self"] for frame in starting if pickling), None)


def dead_workers(iterator: Any) -> Iterator[tuple[int, list[int], int]]:
    """For each worker that died, its pid, the tickets that it has not delivered and its exit code."""
    for number, worker in enumerate(getattr(iterator, "_workers", ())):
        waiting = [ticket for ticket, task in outstanding(iterator).items() if task == (number,)]
        if worker.exitcode and waiting:
            yield worker.pid, waiting, worker.exitcode


# Compilation


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled code eagerly. A dispatch mode would otherwise leave it eager for good."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Importing it takes a second, and without it nothing is compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def compiled_calls_observed(on_call: Callable[[], None]) -> Any:
    """A context that calls `on_call` whenever compiled code is entered, however it was compiled."""

    def observe(original: Callable[[Any], Any], callback: Any) -> Any:
        if callback:
            on_call()
        return original(callback)

    return wrapped(dynamo, "_callback_from_stance", observe)


def frame_compiles_wrapped(wrapper: Callable[[Callable[[], Any]], Any]) -> Any:
    """A context in which each compilation of a frame goes through `wrapper(compile)`. None of the frame has run yet."""
    original = CatchErrorsWrapper.__call__
    return replaced(CatchErrorsWrapper, "__call__", lambda *args: wrapper(partial(original, *args)))


def compile_failure() -> type[Exception]:
    return BackendCompilerFailed


def splits_graphs() -> bool:
    """Whether what is compiled now goes through DDP's graph splitter."""
    inside = nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    return inside and torch._dynamo.utils.get_optimize_ddp_mode() == "ddp_optimizer"


def compiler_setting(**settings: Any) -> Any:
    return torch._dynamo.config.patch(**settings)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def uncompiled(value: Any) -> Any:
    """The module or function that `torch.compile` was applied to, or else the value itself."""
    if isinstance(value, nn.Module):
        return dict(value._modules.items()).get("_orig_mod", value)
    return getattr(value, "__dict__", {}).get("_torchdynamo_orig_callable", value) if callable(value) else value


# Process groups


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def disarm_reducer(model: Any) -> None:
    """Keep the next backward pass from starting DDP's all-reduce."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model.reducer._reset_state()
