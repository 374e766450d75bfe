"""What differs on a device that runs ahead of Python: reading values, and telling whether it still lives."""

import cmath
import ctypes
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
lazy import psutil

from lightning_guard import _torch
from lightning_guard.wording import size

_DEVICE_ERROR = re.compile(
    r"\b(CUDA|HIP)( driver| runtime)? error|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_|CUFFT_|cuDNN error|device-side "
    r"assert|Triton Error \[CUDA\]"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|DefaultCPUAllocator: (can't allocate|not enough)")
_NEARLY_FULL = 128 * 2**20  # cuBLAS and cuDNN take their handles and workspaces from outside torch's pool.


def asynchronous(device: torch.device) -> bool:
    """Whether reading a value makes Python wait, and a bad index is an assert rather than an exception."""
    return device.type in ("cuda", "mps", "xpu")


def fetch(values: Tensor) -> Callable[[], Any]:
    """A function that reads the values. It waits for them, not for the work queued after this call."""
    if values.device.type != "cuda":
        return values.tolist
    side, spare = _reader(values.device)
    try:
        ready = spare.pop()
    except IndexError:
        never_free(ready := torch.cuda.Event())
    ready.record(torch.cuda.current_stream(values.device))

    def wait() -> Any:
        ready.synchronize()
        spare.append(ready)
        # A copy that was started ahead would need pinned memory, which is unsafe to free: see `never_free`.
        with torch.cuda.stream(side):
            return values.tolist()

    return wait


@cache
def _reader(device: torch.device) -> tuple[torch.cuda.Stream, list[torch.cuda.Event]]:
    """A stream with nothing else to do, and the events that are not in use."""
    return torch.cuda.Stream(device, priority=-1), []


def never_free(value: Any) -> None:
    """Beside a dead device, freeing an event prints a warning and freeing a pinned tensor aborts, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def all_finite(tensors: Sequence[Tensor], device: torch.device) -> bool:
    """One pass over the tensors and one wait. A total that overflows by itself is settled element by element."""
    if not tensors:
        return True
    if asynchronous(device):
        tensors = [_torch.dense_part(tensor) for tensor in tensors]
        total = torch.stack([norm.to(device) for norm in _torch.norms(tensors)]).sum().item()
    else:
        total = sum([(t if type(t) is Tensor else _torch.dense_part(t)).sum().item() for t in tensors])
    return cmath.isfinite(total) or all(_torch.dense_part(tensor).isfinite().all() for tensor in tensors)


def alive(device: torch.device) -> bool:
    """False after an error that has killed the device's context."""
    try:
        torch.zeros((), device=device).item()
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError)
    return True


def fatal_error(device: torch.device) -> RuntimeError | None:
    """The error that has killed the context so far. Unlike `alive`, this does not wait for a GPU that hangs."""
    try:
        if device.type == "cuda":
            torch.cuda.default_stream(device).query()
        else:
            torch.zeros((), device=device).item()
    except RuntimeError as error:
        return error
    return None


def is_device_error(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) or bool(_DEVICE_ERROR.search(str(error)))


def is_out_of_memory(error: BaseException, device: torch.device) -> bool:
    """Also where a library's status hides it: the context lives, and next to nothing is free."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return is_device_error(error) and device.type != "cpu" and alive(device) and headroom(device)[0] < _NEARLY_FULL


def headroom(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    return host.available, host.total


def memory(device: torch.device) -> str:
    """The memory figures of this moment, as far as the device still gives them."""
    figures = []
    if alive(device):
        free, total = headroom(device)
        figures.append(f"{size(free)} free of {size(total)}")
    if device.type == "cuda":
        held, peak = torch.cuda.memory_reserved(device), torch.cuda.max_memory_allocated(device)
        figures.append(f"torch holds {size(held)}, peak use {size(peak)}")
    return f"Memory on {device}: {'; '.join(figures)}." if figures else ""
