"""Torch's C++ code aborts the process over a dead device, at any moment and from any thread."""

import signal
import sys

import pytest
from helpers import line_of, run, script
from test_replay import last_finding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs libstdc++")

SCRIPT = """
    import os, sys, threading, time
    import device
    from helpers import Model, loader, trainer
    from lightning_guard import ReplayGuard

    HOW, PARENT = sys.argv[1], os.getpid()

    def step(net, batch):
        loss = net(batch[0]).gather(1, batch[1][:, None]).mean()  # gather
        if os.getpid() != PARENT:
            return loss
        if "LIGHTNING_GUARD_RUN" in os.environ and (batch[1] > 2).any():  # Its Guard has mended the index.
            device.faulty_kernel(0)
        if HOW == "alive":
            device.terminate()
        if device.current.dead:
            if HOW in ("watchdog", "backward"):
                (thread := threading.Thread(target=device.terminate, daemon=True)).start()
                thread.join(None if HOW == "backward" else 0)
            if HOW == "freed":
                device.fatal_to_free()
            if HOW == "unwinding":
                [device.fatal_to_free(), loss.item()]
            if HOW == "exit":
                sys.kept = device.fatal_to_free()
        return loss

    class Net(Model):
        def cpu(self):
            return device.terminate() if HOW == "teardown" else super().cpu()

    guard = ReplayGuard(time_limit=120 * (HOW in ("watchdog", "freed")))
    trainer(guard).fit(Net(step=step), loader(label=[20] * (HOW != "later")))
    device.faulty_kernel(0)
    device.terminate()
"""


@pytest.mark.parametrize("how", ["watchdog", "backward", "freed", "unwinding", "teardown", "exit", "supervised"])
def test_the_finding_is_told_once_and_last(how):
    command = ["-m", "lightning_guard", "run", "--", sys.executable, script(SCRIPT), "unwinding"]
    result = run(*command if how == "supervised" else ["train.py", how], SIMULATED_DEVICE="1")
    assert (result.returncode, result.stderr.count(" at train epoch 0, step 2")) == (1, 1), result.stderr
    told = last_finding(result)
    assert "lightning-guard replay" in told.splitlines()[-1]
    assert ("Traceback" in result.stderr) == (how in ("watchdog", "exit")), result.stderr
    if how in ("watchdog", "freed"):
        assert line_of("gather", "train.py") in told
        assert "Sample: 20" in told


@pytest.mark.parametrize("how", ["alive", "later"])
def test_an_abort_beside_a_live_device_or_after_the_run_is_left_alone(how):
    result = run(script(SCRIPT), how, SIMULATED_DEVICE="1")
    assert result.returncode == -signal.SIGABRT
    assert "terminate called" in result.stderr
    assert "lightning_guard: " not in result.stderr
