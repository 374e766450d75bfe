import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import fit, loader, run, script

from lightning_guard import EnvironmentGuard, Guard, devices, environment

TRAIN = """
    import ctypes, sys
    from helpers import Model, classify, loader, trainer
    from lightning_guard import EnvironmentGuard, ReplayGuard

    def step(net, batch):
        ctypes.CDLL(sys.argv[1]).work()
        if "fail" in sys.argv:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        return classify(net, batch)

    trainer(EnvironmentGuard(), ReplayGuard(time_limit=0)).fit(Model(step=step), loader())
"""


@pytest.fixture
def cublas():
    """A libcublas that finds libcublasLt as NVIDIA's does: beside itself, unless LD_LIBRARY_PATH has another."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")

    # The version is one that no real torch has loaded already.
    def build(file, code, *flags):
        Path(file).parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", f"-Wl,-soname,{Path(file).name}", "-o", file, *flags]
        subprocess.run(command, input=code, text=True, check=True)

    for folder in ("wheel", "system"):
        build(f"{folder}/libcublasLt.so.99", "int part(void) { return 0; }")
    flags = "wheel/libcublasLt.so.99", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"
    build("wheel/libcublas.so.99", "int part(void); int work(void) { return part(); }", *flags)
    return Path("wheel/libcublas.so.99").resolve()


@pytest.mark.parametrize("ending", ["pass", "fail"])
def test_mixed_libraries(cublas, ending):
    system = Path("system").resolve()
    told = run(script(TRAIN), cublas, ending, LD_LIBRARY_PATH=str(system)).stderr
    assert told.count("lightning_guard: ") == 1
    assert f"lightning_guard: {'mixed-libraries' if ending == 'pass' else 'device-error'}" in told
    assert all(text in told for text in (str(cublas), f"{system}/libcublasLt.so.99", "unset LD_LIBRARY_PATH"))


def test_matching_libraries_pass_though_the_variable_is_set(cublas):
    result = run(script(TRAIN), cublas, LD_LIBRARY_PATH=str(cublas.parent))
    assert (result.returncode, "lightning_guard" in result.stderr) == (0, False)


@pytest.mark.parametrize(
    ("paths", "cure"),
    [
        (
            ["/opt/conda/lib/libcudnn.so.9.1.0", "/opt/conda/lib/libcudnn_ops.so.9.1.0", "/usr/lib/libcublas.so.12"],
            None,
        ),
        (["/a/libcublas.so.11", "/b/libcublas.so.12", "/b/libcublasLt.so.12"], None),
        (["/usr/lib/libcudnn_ops.so.9", "/my env/site-packages/cudnn/libcudnn.so.9"], "/my env/site-packages/cudnn"),
    ],
)
def test_families(paths, cure, monkeypatch):
    Path("maps").write_text("".join(f"7f00-7f01 r-xp 00000000 08:01 42      {path}\n" for path in paths))
    monkeypatch.setattr(environment, "_MAPS", Path("maps"))
    advice = [fault.advice.rpartition("run: ")[2] for fault in environment.mixed_libraries()]
    assert advice == [f"export LD_LIBRARY_PATH='{cure}'"] * bool(cure)


@pytest.mark.parametrize(
    ("gpu", "built", "runs"),
    [
        ((8, 9), "sm_80 sm_86", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_90 compute_90", True),
        ((12, 0), "compute_90a", False),
        ((10, 3), "sm_100", True),
        ((6, 1), "sm_75 compute_120", False),
    ],
)
def test_architectures(gpu, built, runs):
    assert environment.has_code_for(gpu, built.split()) == runs


@pytest.mark.parametrize(("driver", "found"), [(12040, True), (13000, False), (None, False)])
def test_driver(driver, found, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(environment, "driver_version", lambda: driver)
    assert ["supports CUDA 12.4 at most" in fault.problem for fault in environment.old_driver()] == [True] * found


def test_little_host_memory_is_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "headroom", lambda _: (2**20, 2**34))
    _, error, (warning,) = fit(Guard())
    assert (error, "Only 1 MiB of the host's 16.0 GiB are free." in warning) == (None, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
@pytest.mark.parametrize(("total", "warnings"), [(500, 1), (1000, 0)])
def test_shared_memory(total, warnings, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total))
    _, _, warned = fit(EnvironmentGuard(), train=loader(num_workers=2))
    assert ["4 batches of 224 B" in warning for warning in warned] == [True] * warnings


def test_doctor_prints_nothing_secret():
    result = run("-m", "lightning_guard", "doctor", HF_TOKEN="hunter2", LD_LIBRARY_PATH=str(Path.home() / "lib"))
    assert f"torch: {torch.__version__}\n" in result.stdout
    assert "LD_LIBRARY_PATH: ~/lib\n" in result.stdout
    assert "hunter2" not in result.stdout
    assert result.returncode == ("No findings." not in result.stdout)
