"""A CPU that acts as CUDA does: a bad index is reported late, the error sticks, and each wait is counted.

A script gets it by importing this module with SIMULATED_DEVICE set. As with CUDA, CUDA_LAUNCH_BLOCKING is read once,
and an empty CUDA_VISIBLE_DEVICES hides the device.
"""

import ctypes
import os
import sys
import threading
from contextlib import ExitStack
from unittest import mock

import torch

from lightning_guard import _torch, devices

ASSERTING = """index _index_put_impl_ index_select index_add index_add_ index_copy index_fill_ gather scatter scatter_
scatter_add scatter_add_ scatter_reduce take put_ nll_loss_forward nll_loss_backward nll_loss2d_forward
nll_loss2d_backward binary_cross_entropy multi_margin_loss embedding_dense_backward _embedding_bag multinomial
masked_scatter_ max_unpool2d"""
WAITING = "_local_scalar_dense nonzero equal masked_select _unique2"
MESSAGE = "CUDA error: device-side assert triggered"


def _caller():
    frame = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    # The watcher's own kernel only passes calls on.
    return frame and frame.f_code.co_name not in ("kernel", "below") and frame.f_globals.get("__name__", "")


class Device:
    def __init__(self, blocking=False):
        self.blocking, self.dead, self.phase = blocking, False, None
        self.waits = []  # The phase of each wait of the guard's.
        self._thread = threading.local()

    def fail(self):
        self.dead = True
        if self.blocking:
            self.wait()

    def wait(self):
        if self.dead:
            raise torch.AcceleratorError(MESSAGE)
        if (_caller() or "").startswith("lightning_guard"):
            self.waits.append(self.phase)

    def _asserting(self, original):
        def kernel(keyset, *args, **kwargs):
            before, self._thread.inside = getattr(self._thread, "inside", False), True
            try:
                return original(keyset, *args, **kwargs)
            except IndexError, RuntimeError:
                self.fail()
                harmless = _torch.tree_map(_harmless, args)
                return original(keyset, *harmless, **kwargs)
            finally:
                self._thread.inside = before

        return kernel

    def _waiting(self, original):
        def kernel(keyset, *args, **kwargs):
            if not getattr(self._thread, "inside", False):
                self.wait()
            return original(keyset, *args, **kwargs)

        return kernel

    def _fetch(self, values):
        def arrived():
            self.wait()
            return values.tolist()

        return arrived

    def __enter__(self):
        self._stack = stack = ExitStack()
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        for names, make in ((ASSERTING, self._asserting), (WAITING, self._waiting)):
            for op in (op for name in names.split() for op in _torch.overloads(name)):
                if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU") and "out" not in op._overloadname:
                    library.impl(op, make(torch.library.get_kernel(op, "CPU").call_boxed), "CPU", with_keyset=True)
        stack.enter_context(mock.patch.object(devices, "asynchronous", lambda _: True))
        stack.enter_context(mock.patch.object(devices, "fetch", self._fetch))
        stack.enter_context(mock.patch.object(torch.nn.Module, "cpu", lambda module: self.wait() or module))
        global current
        current = self
        return self

    def __exit__(self, *_):
        global current
        current = None
        self._stack.close()


def _harmless(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.nan_to_num(0.5).clamp(0.1, 0.9) if value.is_floating_point() else torch.zeros_like(value)


def faulty_kernel(values):
    """Asserts on the device, whatever it is given, and is fine on the CPU."""
    if current is not None:
        current.fail()
    return values


def terminate():
    """What an uncaught C++ exception leads to."""
    ctypes.CDLL("libstdc++.so.6")["_ZSt9terminatev"]()


def fatal_to_free():
    """Like a tensor that a second stream has used, once the device is dead."""
    make = ctypes.pythonapi["PyCapsule_New"]
    make.restype = ctypes.py_object
    return make(ctypes.c_void_p(1), None, ctypes.CDLL("libstdc++.so.6")["_ZSt9terminatev"])


def use():
    """A model that calls this brings the device along into its replay."""


current = None
if os.environ.get("SIMULATED_DEVICE") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    Device(blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1").__enter__()
