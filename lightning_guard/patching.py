"""Wrapping an attribute for the length of a run."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = sentinel("_ABSENT")


class _Wrapper(functools.partial):  # type: ignore[type-arg]
    """Stands in for a method of one object, and pickles as that method.

    A spawned DataLoader worker gets the whole Trainer when its collate function is a method of the datamodule.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, self.args


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, and afterwards leave the owner as it was."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        # If someone else has replaced it since, theirs stays.
        if vars(owner).get(name) is value:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """A context in which `owner.name(...)` calls `wrapper(original, ...)`. The owner is not a class."""
    original = getattr(owner, name)
    return replaced(owner, name, functools.update_wrapper(_Wrapper(wrapper, original), original, updated=()))


class Shared:
    """A process-wide installation that stays for as long as anyone uses it."""

    def __init__(self, install: Callable[[], Any]) -> None:
        self._install, self._users = install, 0

    def __enter__(self) -> None:
        if not self._users:
            self._context = self._install()
            self._context.__enter__()
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            self._context.__exit__(None, None, None)
