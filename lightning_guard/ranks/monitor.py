"""A thread on each rank that hears of other ranks' faults, and notices when nothing moves."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn, Protocol

from lightning_guard import _lightning
from lightning_guard.finding import ERROR, Fault, Finding
from lightning_guard.policy import IGNORE, Policy
from lightning_guard.ranks import stalls
from lightning_guard.ranks.agreement import Agreement
from lightning_guard.ranks.exchange import Exchange

POLL = 1.0  # Seconds between two requests to the store.
DEFAULT_TIMEOUT = 600.0
_ANSWER = 3.0  # How long the other monitors get to answer.
_HEAD_START = 3.0  # For the rank that prints. A launcher kills every rank once one has exited.
_GRACE = 8.0  # For a rank to leave by an exception, before it is taken to be stuck in a collective.
_LONGEST_EXPLANATION = 900.0


class Reports(Protocol):
    def finding(self, fault: Fault, **context: Any) -> Finding: ...
    def keep(self, finding: Finding, write: bool = True) -> None: ...
    def warn(self, fault: Fault) -> None: ...


class Monitor:
    """Asks the store for one counter each second, and for more only when that has changed."""

    def __init__(
        self, trainer: Any, exchange: Exchange, policy: Policy, timeout: float | None, reports: Reports
    ) -> None:
        self._trainer, self._exchange, self._policy, self._timeout, self._reports = (
            trainer,
            exchange,
            policy,
            timeout,
            reports,
        )
        self.agreement = Agreement(trainer, exchange, self._warn)
        self.steps = 0
        self.verdict: Finding | None = None  # The finding that ends the job.
        self._watched = threading.get_ident()
        self._closed, self._heard = threading.Event(), threading.Event()
        self._heard_at = 0.0
        self._claimed = self._leaving = False
        self._cut_off = False  # Rank 0 has finished. Asking a store that is gone fills the screen.
        self._read = 0
        self._moved = 0, time.monotonic()  # The number of steps, and when it last changed.
        self._called_at = time.monotonic()

    def __enter__(self) -> Monitor:
        self._stack = ExitStack()
        if "RankGuard" in self._policy.parts:
            self._stack.enter_context(self.agreement.installed())
        self._thread = threading.Thread(target=self._watch, name="lightning_guard", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._closed.set()
        self._thread.join(_ANSWER)
        self._stack.close()
        if error is None and not self._cut_off:
            self._take_leave()

    def _take_leave(self) -> None:
        """Tell any rank that still waits for this one. The store may go with rank 0, so that one leaves last."""
        exchange = self._exchange
        if exchange.rank == 0 or exchange.first("finished"):
            exchange.announce(finished=True, sender=exchange.rank)
        exchange.add("gone")
        if exchange.rank == 0:
            self._await_count("gone", exchange.size)

    def _warn(self, fault: Fault) -> None:
        if self._policy.action(fault) != IGNORE:
            self._reports.warn(fault)

    # Called by the training thread

    def claim(self) -> bool:
        """Whether this rank is the one to tell why the job ends."""
        self._claimed = self._claimed or self._exchange.first("claim")
        return self._claimed

    def is_last_to_pass(self) -> bool:
        return self._exchange.add("passed") in (self._exchange.size, None)

    def publish(self, finding: Finding) -> None:
        """Tell the others, and wait until they know: the store may live in this process."""
        self._leaving = True
        _lightning.keep_sigterm_local(self._trainer)
        self._exchange.announce(verdict=finding.as_dict(), sender=self._exchange.rank)
        self._await_count("heard", self._exchange.size - 1)

    def await_verdict(self, seconds: float = _LONGEST_EXPLANATION) -> Finding | None:
        self._heard.wait(seconds)
        return self.verdict

    def linger(self) -> None:
        """Keep the process from exiting before the rank that prints, without holding up its `on_exception` hooks."""
        self._leaving = True
        threading.Thread(target=time.sleep, args=[max(self._heard_at + _HEAD_START - time.monotonic(), 0)]).start()

    # The monitor's thread

    def _await_count(self, key: str, count: int) -> None:
        _until(lambda: (now := self._exchange.count(key)) is None or now >= count, _ANSWER)

    def _watch(self) -> None:
        while not self._closed.wait(POLL):
            if self.verdict is None and not self.poll():
                return
            if self.verdict is not None and not self._leaving and time.monotonic() > self._heard_at + _GRACE:
                exit_now()

    def poll(self) -> bool:
        """One round. False once the store is gone."""
        now = time.monotonic()
        if self.steps != self._moved[0]:
            self._moved = self.steps, now
        posted = 0 if self._cut_off else self._exchange.count("news")
        while posted is not None and self._read < posted and (news := self._exchange.get(f"news/{self._read + 1}")):
            self._read += 1
            self._hear(news)
        self.agreement.compare_batches()
        idle = now - max(self._moved[1], self._called_at)
        if idle > (self._timeout or DEFAULT_TIMEOUT) and "rank-stall" in self._policy.rules and self.verdict is None:
            self._called_at = now
            if not self._exchange.count("first/claim") and self._exchange.first(f"call/{self._read}"):
                self._call_the_roll(f"roll/{self._read}")
        return posted is not None

    def _hear(self, news: dict[str, Any]) -> None:
        if "batches" in news:
            self.agreement.ended = news["batches"]
        elif news["sender"] == self._exchange.rank:
            return
        elif "finished" in news:
            self.agreement.compare_batches()
            self.agreement.compare_keys()
            if news["sender"] == 0:
                self._cut_off = True
                self._exchange.add("gone")
        elif "roll" in news:
            self._called_at = time.monotonic()
            self._answer(news["roll"])
        else:
            self.verdict, self._heard_at = Finding.from_dict(news["verdict"]), time.monotonic()
            _lightning.keep_sigterm_local(self._trainer)  # The launcher sends one as soon as a rank has exited.
            self._exchange.add("heard")
            self._heard.set()
            if self.verdict.rule == "rank-stall":
                self._heard_at -= _GRACE - POLL

    def _answer(self, roll: str) -> None:
        idle = time.monotonic() - self._moved[1]
        answer = stalls.whereabouts(
            self._trainer, sys._current_frames()[self._watched], idle, self.agreement.unshared()
        )
        self._exchange.agreed(f"{roll}/{self._exchange.rank}", answer)
        self._exchange.add(roll)

    def _call_the_roll(self, roll: str) -> None:
        exchange = self._exchange
        exchange.announce(roll=roll, sender=exchange.rank)
        self._answer(roll)
        self._await_count(roll, exchange.size)
        answers = [exchange.get(f"{roll}/{rank}") for rank in range(exchange.size)]
        fault = stalls.stall_fault(answers, self._timeout or DEFAULT_TIMEOUT, lenient=self._timeout is None)
        if (
            fault is None
            or self.steps != self._moved[0]
            or self._closed.is_set()
            or self._policy.action(fault) == IGNORE
        ):
            return
        if self._timeout is None:
            self._reports.warn(fault)
        elif self.claim():
            fault.severity = ERROR
            finding = self._reports.finding(
                fault, outcome=f"The job is ended, as RankGuard(timeout={self._timeout:g}) asks."
            )
            self._reports.keep(finding)
            print(f"\n{finding}\n", file=sys.stderr)
            self.publish(finding)
            exit_now()


def _until(condition: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)


def exit_now() -> NoReturn:
    """No exception reaches a thread that waits in a collective."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
