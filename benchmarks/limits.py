"""Start-up, the time to a message, memory, and growth with the size of the job."""

import gc
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil
import pytorch_lightning as pl
import torch

from benchmarks import steps
from benchmarks.workloads import WORKLOADS, Workload, mlp
from lightning_guard import Guard

_FIRST_STEP = """
import sys, time, torch, lightning.pytorch, pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
start = time.perf_counter()
callbacks = [__import__("lightning_guard").Guard()] if sys.argv[1] == "guarded" else []
pl.Trainer(accelerator=sys.argv[2], devices=1, callbacks=callbacks, fast_dev_run=1).fit(BoringModel())
print(time.perf_counter() - start)
"""


def start_up(device: str) -> None:
    def seconds(how: str) -> float:
        output = subprocess.run([sys.executable, "-c", _FIRST_STEP, how, device], capture_output=True, check=True)
        return float(output.stdout.split()[-1])

    added = statistics.median(seconds("guarded") - seconds("plain") for _ in range(7))
    print(f"  start-up, through the first step: {added:+.2f} s")


class Witness(pl.Callback):
    """Notes when the last step began, and how much memory the process held at some steps."""

    def __init__(self, *marks: int) -> None:
        self.began, self.marks, self.resident = 0.0, marks, []

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, number: int) -> None:
        self.began = time.perf_counter()
        if number in self.marks:
            gc.collect()
            self.resident.append(psutil.Process().memory_info().rss)


def time_to_message(device: str) -> None:
    for name, field, value in (
        ("mlp", "x", torch.nan),
        ("transformer", "x", 999),
        ("recurrent", "y", 999),
        ("graph", "x", torch.nan),
        ("segmentation", "x", torch.nan),
        ("pretrained", "y", 5),
        ("compiled", "y", 999),
    ):
        workload, guard, witness = WORKLOADS[name](), Guard(), Witness()
        step = steps.timed(workload, "nothing", 4, device)[0]
        guilty = 3 * (workload.batch_size or 1)
        workload.samples[guilty][field].view(-1)[0] = value
        with suppress(RuntimeError, IndexError):
            steps.run(workload, 5, device, [witness, guard])
        seconds, (finding,) = time.perf_counter() - witness.began, guard.findings
        assert finding.samples == (guilty,), finding
        print(f"  fault to message, {name}: {seconds:.2f} s, {seconds / step:.0f} steps ({finding.rule})")


def memory(device: str) -> None:
    witness = Witness(10_000, 110_000)
    steps.run(mlp(batch_size=2), 110_001, device, [witness, Guard()])
    print(f"  memory growth over 100,000 steps: {(witness.resident[1] - witness.resident[0]) / 1e6:+.2f} MB")
    if device == "cuda":
        peaks = []
        for callbacks in ([], [Guard()]):
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            steps.run(mlp(width=4096), 20, device, callbacks)
            peaks.append(torch.cuda.max_memory_allocated())
        print(f"  extra device memory beside 67 MB of weights: {(peaks[1] - peaks[0]) / 1e6:+.2f} MB")


def growth(device: str) -> None:
    def held(workload: Workload, *callbacks: Any) -> int:
        """The bytes in all tensors, in mid-run."""
        totals = []

        class Census(pl.Callback):
            def on_train_batch_end(self, *_: Any) -> None:
                gc.collect()
                tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
                totals.append(
                    sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
                )

        steps.run(workload, 4, device, [Census(), *callbacks])
        return totals[-1]

    sizes = {
        "base": {},
        "10x batch": {"batch_size": 320},
        "10x parameters": {"depth": 16},
        "10x fields": {"fields": 20},
    }
    for name, options in sizes.items():
        workload = mlp(**options)
        step, own = steps.own_time(workload, 3, device)
        extra = held(workload, Guard()) - held(workload)
        print(
            f"  {name}: {own * 1e6:.0f} us beside {(step - own) * 1e6:.0f} us a step, {extra / 1e3:.0f} kB of tensors"
        )


def main(device: str) -> None:
    print("\nlimits")
    for part in (start_up, time_to_message, memory, growth):
        part(device)
