"""Replays and hard deaths, in real processes."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import Model, environment, fit, line_of, loader, run, script

from lightning_guard import Guard
from lightning_guard.replay import capsule

SCRIPT = """
    import ctypes, os, random, signal, sys, time
    import numpy as np, pytorch_lightning as pl, torch, torch.nn.functional as F
    import device
    from helpers import loader, normed, trainer

    FAULT, PARENT = sys.argv[1], os.getpid()

    class Backward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: device.faulty_kernel(gradient))  # backward

    class Optimizer(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            if FAULT == "optimizer":
                device.faulty_kernel(0)  # optimizer
            return loss

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = normed()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + torch.randn(5) * random.random(), batch[1]]

        def training_step(self, batch, batch_idx):
            device.use()
            scores, now = self.net(batch[0] * np.random.rand()), batch_idx == 2
            picked = scores.gather(1, batch[1][:, None])  # gather
            if now and FAULT == "kernel":
                device.faulty_kernel(scores)  # kernel
            if now and FAULT == "backward":
                picked = Backward.apply(picked)
            loss = picked.mean()
            if now and os.getpid() == PARENT:
                if FAULT == "status":
                    print(f"Loss: {loss.item()!r}")
                    raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`")
                if FAULT == "once":
                    device.faulty_kernel(scores)
                if FAULT == "kill":
                    os.kill(PARENT, signal.SIGKILL)
                if FAULT == "sleep":
                    print("asleep", flush=True)
                    time.sleep(3)
            if now and FAULT == "abort":
                os.abort()  # abort
            if now and FAULT == "segfault":
                ctypes.string_at(0)  # segfault
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return Optimizer(self.parameters(), lr=0.1)

    callbacks = []
    if len(sys.argv) > 2:
        import lightning_guard
        callbacks = [eval(sys.argv[2], vars(lightning_guard) | {"ReplayGuard": lightning_guard.ReplayGuard})]
    bad = loader(label=[20] * (FAULT in ("label", "sanity")))
    trainer(*callbacks, num_sanity_val_steps=3).fit(Net(), bad, bad if FAULT == "sanity" else None)
    sys.exit(7 * (FAULT == "exit"))
"""


def last_finding(result):
    return result.stderr[result.stderr.rindex("lightning_guard: ") :]


@pytest.mark.parametrize(
    ("fault", "verdict", "marker"),
    [
        ("label", "data or code", "gather"),
        ("sanity", "data or code", "gather"),
        ("kernel", "device", "kernel"),
        ("backward", "device", "backward"),
        ("optimizer", "device", "optimizer"),
        ("once", "inconclusive", None),
    ],
)
def test_verdicts_after_the_device_died(fault, verdict, marker):
    result = run(script(SCRIPT), fault, "ReplayGuard()", SIMULATED_DEVICE="1")
    told = last_finding(result)
    assert result.returncode == 1
    assert f"Replay: {verdict}." in told, result.stderr
    assert re.search(r"Run the step again: lightning-guard replay guard/\S+\n$", told)
    assert result.stderr.count("Traceback") == 1
    assert (
        re.search(rf"{line_of(marker, 'train.py')}\b", told) if marker else "snapshot of step 0, 2 steps older" in told
    )
    assert ("Sample: 20" in told) == (verdict == "data or code")


def test_a_transient_error_replays_to_the_same_loss_bit_for_bit():
    result = run(script(SCRIPT), "status", "ReplayGuard()")
    told = last_finding(result)
    assert "Replay: transient." in told
    assert "Memory on cpu" in told
    os.remove("train.py")
    again = run("-m", *told.split("again: ")[1].replace("lightning-guard", "lightning_guard").split())
    assert again.returncode == 0
    assert again.stdout.splitlines()[-1] == result.stdout.strip()
    assert "runs the code in the capsule" in again.stderr


def test_the_replay_has_a_time_limit():
    assert "took longer than its time limit" in last_finding(
        run(script(SCRIPT), "status", "ReplayGuard(time_limit=0.2)")
    )


def test_a_model_without_a_source_file_as_in_a_notebook():
    result = run("-c", Path(script(SCRIPT)).read_text(), "label", "ReplayGuard()", SIMULATED_DEVICE="1")
    assert f"<string>:{line_of('gather', 'train.py').partition(':')[2]} in training_step" in last_finding(result)


def test_the_debugger_opens_at_the_users_line():
    folder = fit(Guard(), Model(), loader(label=[20]))[1].finding.capsule
    result = run("-m", "lightning_guard", "replay", folder, "--pdb", "--device", "cpu", stdin="p y.max()\nc\n")
    assert "tensor(7)" in result.stdout


def supervised(fault, **variables):
    return run("-m", "lightning_guard", "run", "--", sys.executable, script(SCRIPT), fault, **variables)


@pytest.mark.parametrize(
    ("fault", "number"), [("abort", signal.SIGABRT), ("segfault", signal.SIGSEGV), ("kill", signal.SIGKILL)]
)
def test_a_hard_death(fault, number):
    result = supervised(fault)
    told = last_finding(result)
    assert result.returncode == 128 + number
    assert "hard-death at train epoch 0, step 2, rank 0" in told
    assert f"died without an exception: {number.name}." in told
    assert "samples 16, 17, 18, 19, 20, 21, 22, 23." in told
    assert "Replay: " in told
    if fault != "kill":
        assert "Replay: data or code." in told
        assert line_of(fault, "train.py") in told
    (folder,) = Path("guard").glob("*/step-2-*")
    assert capsule.read(folder)["finding"]["rule"] == "hard-death"


def test_run_guards_an_unmodified_script():
    result = supervised("label")
    assert (result.returncode, result.stderr.count("lightning_guard: ")) == (1, 1)
    assert "Sample: 20" in last_finding(result)


def test_run_passes_on_the_exit_status_in_silence():
    result = supervised("exit")
    assert result.returncode == 7
    assert "lightning_guard:" not in result.stderr
    assert not Path("guard").exists()


def test_run_passes_on_signals():
    command = [sys.executable, "-m", "lightning_guard", "run", "--", sys.executable, script(SCRIPT), "sleep"]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "asleep\n"
        process.terminate()
        _, errors = process.communicate(timeout=60)
    assert "Received SIGTERM" in errors
    assert "lightning_guard:" not in errors


def test_the_demo():
    result = run("-m", "lightning_guard", "demo")
    assert result.stdout.count("Sample: 1234") == 2
    assert "Verdict: data or code" in result.stdout
    assert float(re.search(r"digits: ([\d.]+)%, with 0 findings", result.stdout)[1]) > 90
