import logging
import multiprocessing
import threading

import device as simulated
import helpers
import pytest
import torch

from lightning_guard import _torch, devices

for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
torch.set_num_threads(1)
multiprocessing.set_forkserver_preload(["helpers", "lightning_guard.scanning"])  # As a user's main script is.


def installed():
    """What the guard puts into the process while it runs."""
    kernels = [
        torch._C._dispatch_dump(op).count("registered at") for op in ("aten::cross_entropy_loss", "aten::index.Tensor")
    ]
    threads = [thread for thread in threading.enumerate() if thread.name == "lightning_guard"]
    return kernels, threads, dict(vars(_torch.LoaderIterator)), torch.distributed.is_initialized


class Failures(logging.Handler):
    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        self.seen.append(self.format(record))


@pytest.fixture(autouse=True)
def own_failures(tmp_path, monkeypatch):
    """Every test runs in a folder of its own, leaves nothing installed, and makes the guard itself fail nowhere."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    handler, logger, before = Failures(), logging.getLogger("lightning_guard"), installed()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield handler.seen
    logger.removeHandler(handler)
    assert installed() == before
    assert not handler.seen, handler.seen[0]


@pytest.fixture
def device():
    with simulated.Device() as device:
        yield device


class Cuda:
    @property
    def dead(self):
        return not devices.alive(torch.device("cuda"))


@pytest.fixture
def cuda(monkeypatch):
    """Trainers use the real GPU."""
    monkeypatch.setitem(helpers.QUIET, "accelerator", "cuda")
    monkeypatch.setitem(helpers.QUIET, "devices", 1)
    return Cuda()


@pytest.fixture
def host():
    return None


@pytest.fixture(params=["host", "device"])
def on_cpu(request):
    """Run a test on the plain CPU and on the simulated device."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["host", "device", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request):
    """Run a test on the plain CPU, on the simulated device and on a real GPU."""
    return request.getfixturevalue(request.param)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def deterministic(monkeypatch):
    """Without this, two plain runs on a GPU differ in their last bits."""
    monkeypatch.setitem(helpers.QUIET, "deterministic", "warn")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield
    torch.use_deterministic_algorithms(False)
