"""What is wrong with the machine rather than with the run."""

import ctypes
import os
import platform
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lightning_guard import batches, devices
from lightning_guard.finding import WARNING, Fault, lines
from lightning_guard.policy import Policy
from lightning_guard.record import Record
from lightning_guard.wording import size

# No other variable is ever stored or printed.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "OMP_NUM_THREADS",
)
_MAPS, _SHARED_MEMORY = Path("/proc/self/maps"), Path("/dev/shm")
# Libraries of different major versions have different names to the loader, and never meet.
_MEMBER = re.compile(r" (/[^\n]*/lib(cublas|cudnn)(?:Lt|_\w+)?\.so(?:\.(\d+))?[.\d]*)$", re.MULTILINE)
_FAMILIES = {"cublas": "cuBLAS", "cudnn": "cuDNN"}
_LEAST_HOST_MEMORY = 256 * 2**20
_LEAST_GPU_SHARE = 0.1


def _warning(rule: str, problem: str, advice: str) -> Fault:
    return Fault(rule, problem, advice, WARNING, in_code=True, topic=advice)


def loaded_libraries() -> dict[tuple[str, str], list[Path]]:
    """The parts of cuBLAS and cuDNN in this process, by family and major version. Only Linux shows them."""
    families: dict[tuple[str, str], list[Path]] = defaultdict(list)
    maps = _MAPS.read_text(errors="replace") if _MAPS.exists() else ""
    candidates = "\n".join(line for line in maps.splitlines() if "/libcu" in line)
    for path, family, major in dict.fromkeys(_MEMBER.findall(candidates)):
        families[family, major].append(Path(path))
    return families


def mixed_libraries() -> Iterator[Fault]:
    searched = {Path(folder).resolve() for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder}
    for (family, _), paths in loaded_libraries().items():
        one_each = list({path.parent: path for path in paths}.values())
        if len(one_each) > 1:
            name = _FAMILIES[family]
            problem = lines(
                f"Parts of {name} are loaded from different folders, and mismatched parts fail at random:",
                *(f"    {path}" for path in one_each),
            )
            if any(path.parent in searched for path in one_each):
                advice = (
                    f"LD_LIBRARY_PATH outranks the folder of torch's own {name} for some parts. "
                    "Before Python starts, run: unset LD_LIBRARY_PATH"
                )
            else:
                own = min(one_each, key=lambda path: "-packages" not in str(path)).parent
                advice = (
                    f"{name} opens some parts late, and found another copy first. Before Python starts, run: "
                    f"export LD_LIBRARY_PATH={shlex.quote(str(own))}"
                )
            yield _warning("mixed-libraries", problem, advice)


def has_code_for(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """A binary runs on later GPUs of its own generation, and PTX on all later ones. A suffix ties either to one GPU."""
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", " ".join(architectures)):
        built = int(major), int(minor)
        if built == capability or (
            built < capability and suffix != "a" and (built[0] == capability[0] or (kind == "compute" and not suffix))
        ):
            return True
    return False


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as 12040 for 12.4."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value or None


def old_driver() -> Iterator[Fault]:
    built = torch.version.cuda
    if built and (driver := driver_version()) and driver // 1000 < int(built.partition(".")[0]):
        problem = (
            f"This torch is built for CUDA {built}, and the driver supports CUDA "
            f"{driver // 1000}.{driver % 1000 // 10} at most."
        )
        yield _warning(
            "unsupported-gpu", problem, f"Update the driver, or install a torch built for CUDA {driver // 1000}."
        )


def gpu_faults(device: torch.device) -> Iterator[Fault]:
    if device.type != "cuda" or not torch.version.cuda:
        return
    capability, architectures = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if architectures and not has_code_for(capability, architectures):
        problem = "{} is sm_{}{}, and this torch has code for {}.".format(
            torch.cuda.get_device_name(device), *capability, ", ".join(architectures)
        )
        yield _warning("unsupported-gpu", problem, "Install a torch build that lists this GPU's architecture.")
    if devices.alive(device):
        free, total = devices.headroom(device)
        if free + torch.cuda.memory_reserved(device) < _LEAST_GPU_SHARE * total:
            yield _warning(
                "low-memory",
                f"Only {size(free)} of {size(total)} are free on {device}.",
                "See with nvidia-smi which process holds the rest.",
            )


def host_faults() -> Iterator[Fault]:
    free, total = devices.headroom(torch.device("cpu"))
    if free < _LEAST_HOST_MEMORY:
        yield _warning(
            "low-memory",
            f"Only {size(free)} of the host's {size(total)} are free.",
            "End other processes, or use fewer DataLoader workers.",
        )


def shared_memory(batch_bytes: int, loader: Any) -> Iterator[Fault]:
    ahead = getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", None) or 0)
    if (
        ahead
        and _SHARED_MEMORY.is_dir()
        and (total := shutil.disk_usage(_SHARED_MEMORY).total)
        and ahead * batch_bytes > total
    ):
        problem = (
            f"The workers prepare {ahead} batches of {size(batch_bytes)}, and {_SHARED_MEMORY} holds {size(total)}. "
            "A worker will die when it is full."
        )
        yield _warning(
            "shared-memory", problem, "Enlarge it (docker run --shm-size), or lower num_workers or prefetch_factor."
        )


def at_failure(device: torch.device) -> list[Fault]:
    faults = [*mixed_libraries(), *old_driver(), *host_faults()]
    with suppress(RuntimeError):  # The device may no longer answer.
        faults += gpu_faults(device)
    return faults


def before_run(device: torch.device, policy: Policy) -> list[Fault]:
    return at_failure(device) if "EnvironmentGuard" in policy.parts else []


def after_first_batch(record: Record, loaders: Sequence[Any], policy: Policy) -> list[Fault]:
    """By now the libraries that are opened late are in, and the size of a batch is known."""
    if "EnvironmentGuard" not in policy.parts:
        return []
    faults = list(mixed_libraries())
    for source in record.sources:
        loader = next((each for each in loaders if getattr(each, "dataset", None) is source.loader.dataset), None)
        faults += shared_memory(batches.nbytes(source.part_of(record.batch)), loader)
    return faults


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform(), "torch": str(torch.__version__)}
    for package in ("lightning-guard", "pytorch-lightning", "lightning", "torchmetrics", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def variables() -> dict[str, str]:
    return {name: os.environ[name] for name in VARIABLES if name in os.environ}


def examination() -> tuple[str, list[Fault]]:
    """A description of the machine for a bug report, and its faults."""
    facts, faults = versions(), list[Fault]()
    driver = driver_version()
    facts["CUDA"] = (
        f"{torch.version.cuda or 'none'} in torch, "
        f"{f'{driver // 1000}.{driver % 1000 // 10}' if driver else 'none'} in the driver"
    )
    for device in (
        torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())
    ):
        try:  # Real work, so that cuBLAS and cuDNN open all their parts.
            ones = torch.ones(1, 8, 8, 8, device=device)
            (torch.conv2d(ones, ones) + (ones @ ones).sum()).item()
            state = devices.memory(device)
        except RuntimeError as error:
            state = str(error).splitlines()[0]
        facts[str(device)] = f"{torch.cuda.get_device_name(device)}. {state}"
        faults += gpu_faults(device)
    facts["host memory"] = "{} free of {}".format(*map(size, devices.headroom(torch.device("cpu"))))
    if _SHARED_MEMORY.is_dir():
        facts["shared memory"] = size(shutil.disk_usage(_SHARED_MEMORY).total)
    for (family, major), paths in loaded_libraries().items():
        facts[f"{_FAMILIES[family]} {major}"] = ", ".join(dict.fromkeys(str(path.parent) for path in paths))
    text = "\n".join(f"{name}: {value}" for name, value in (facts | variables()).items())
    return text, faults + at_failure(torch.device("cpu"))
