"""The monitors of many ranks against one real TCPStore. Each has its own connection, and they take turns."""

import resource
import time
from types import SimpleNamespace
from typing import Any

from torch.distributed import TCPStore

from lightning_guard.finding import Finding
from lightning_guard.policy import Policy
from lightning_guard.ranks.exchange import Exchange
from lightning_guard.ranks.monitor import Monitor


class Counting:
    def __init__(self, store: Any) -> None:
        self.store, self.requests = store, 0

    def __getattr__(self, name: str) -> Any:
        self.requests += 1
        return getattr(self.store, name)


def simulate(size: int) -> None:
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    exchanges = [Exchange(TCPStore("127.0.0.1", server.port), rank, size) for rank in range(size)]
    for exchange in exchanges:
        exchange._store = Counting(exchange._store)
    monitors = [Monitor(SimpleNamespace(), each, Policy({"RankGuard": {}}), None, None) for each in exchanges]

    def cost(rounds: int) -> str:
        before, start = sum(each._store.requests for each in exchanges), time.perf_counter()
        for monitor in monitors * rounds:
            monitor.poll()
        seconds, requests = time.perf_counter() - start, sum(each._store.requests for each in exchanges) - before
        return f"{requests / size / rounds:.1f} requests and {seconds / size / rounds * 1e6:.0f} us for each rank"

    print(f"  {size:5} ranks: a healthy second takes {cost(10240 // size)};", end=" ")
    exchanges[0].announce(verdict=Finding("class-range", "error", "A label is outside.").as_dict(), sender=0)
    print(f"hearing of a fault takes {cost(1)}")
    assert all(monitor.verdict for monitor in monitors[1:])


def main(device: str) -> None:
    print("\nranks")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    for size in (8, 128, 1024):
        simulate(size)
