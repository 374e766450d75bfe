"""A scan without a model beside one bare pass over the loader, and its memory."""

import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.steps import interval
from lightning_guard import scan


class Made(Dataset[Any]):
    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self.count, self.make = count, make

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


_TABLE, _PIXELS = torch.randn(1000, 16), torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)


def row(index: int) -> tuple[Tensor, int]:
    return _TABLE[index % 1000], index % 10


def image(index: int) -> dict[str, Any]:
    return {"image": _PIXELS[index % 8] / 255, "label": index % 10}


def clip(index: int) -> Tensor:
    return torch.randn(4000 + index % 4000)


def padded(clips: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _ratio(loader: DataLoader[Any]) -> float:
    return _seconds(lambda: scan(loader, progress=False)) / _seconds(lambda: deque(loader, maxlen=0))


def main(device: str) -> None:
    print("\nscan, over one bare pass")
    loaders = {
        "100,000 rows": DataLoader(Made(100_000, row), 64, shuffle=True),
        "1,000,000 rows": DataLoader(Made(1_000_000, row), 64, shuffle=True),
        "100,000 rows, 2 workers": DataLoader(Made(100_000, row), 64, shuffle=True, num_workers=2),
        "20,000 images": DataLoader(Made(20_000, image), 32, shuffle=True),
        "20,000 ragged clips": DataLoader(Made(20_000, clip), 16, shuffle=True, collate_fn=padded),
    }
    for name, loader in loaders.items():
        print(f"  {name:26}{interval([_ratio(loader) for _ in range(5)])}", flush=True)
    for count in (100_000, 1_000_000):
        tracemalloc.start()
        scan(DataLoader(Made(count, row), 64), progress=False)
        print(f"  peak of Python's memory at {count:,} rows: {tracemalloc.get_traced_memory()[1] / 1e3:.0f} kB")
        tracemalloc.stop()
