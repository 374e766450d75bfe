"""What all ranks must do alike: the number of batches, the keys that they reduce, the parameters that they use."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_guard import _lightning
from lightning_guard.finding import WARNING, Fault
from lightning_guard.ranks.exchange import Exchange
from lightning_guard.sites import Site
from lightning_guard.wording import counted, listed


class Agreement:
    """Costs the store one request for each epoch and two for each key that is logged with `sync_dist`."""

    def __init__(self, trainer: Any, exchange: Exchange, warn: Callable[[Fault], None]) -> None:
        self._trainer, self._exchange, self._warn = trainer, exchange, warn
        self._keys: dict[str, tuple[str, Site, bool]] = {}  # Not yet known to be on all ranks.
        self._known: set[str] = set()
        self._counted = -1  # The last epoch whose batches were compared.
        self.ended: list[int] | None = None  # The epoch, batch count and rank of the first stream to end.

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            _lightning.synced_keys_observed(self._trainer, self._on_key),
            _lightning.epoch_end_wrapped(self._trainer, self._epoch_end),
        ):
            yield

    def _on_key(self, name: str, key: str) -> None:
        if key not in self._known:
            self._known.add(key)
            self._keys[key] = name, Site.here(), self._trainer.training
            self._exchange.add(f"key/{key}")

    def unshared(self, training: bool | None = None) -> list[tuple[str, Site]]:
        """The keys that this rank reduces and another has never logged."""
        found = []
        for key, (name, site, in_training) in list(self._keys.items()):
            if training in (None, in_training):
                if self._exchange.count(f"key/{key}") in (self._exchange.size, None):
                    self._keys.pop(key, None)
                else:
                    found.append((name, site))
        return found

    def _epoch_end(self, reset: Callable[[], None]) -> None:
        self.compare_keys(self._trainer.training)
        reset()

    def compare_keys(self, training: bool | None = None) -> None:
        """For when every rank has entered its keys: after an epoch's reductions, or once a rank has finished."""
        for name, site in self.unshared(training):
            problem = (
                f"{name!r} is logged with sync_dist=True on rank {self._exchange.rank}, and not on all ranks.\n"
                "Lightning averages it with whatever the others log in its place, or waits for them for ever."
            )
            advice = "Log the same keys in the same order on every rank, or drop sync_dist."
            self._warn(Fault("sync-keys", problem, advice, WARNING, site))

    def count_batches(self) -> None:
        """Compare the epoch's length as soon as it is known: at once, or for a stream at its last batch."""
        trainer, exchange = self._trainer, self._exchange
        epoch = trainer.current_epoch
        if epoch == self._counted:
            return
        if math.isfinite(total := trainer.num_training_batches) and _lightning.has_length(trainer):
            self._counted = epoch
            self._compare(total, *exchange.agreed(f"batches/{epoch}", [total, exchange.rank]))
        elif trainer.is_last_batch:
            self._counted = epoch
            if exchange.first(f"batches/{epoch}"):
                exchange.announce(batches=[epoch, _lightning.batches_begun(trainer), exchange.rank])

    def compare_batches(self) -> None:
        if (
            self.ended
            and self.ended[0] == self._trainer.current_epoch
            and (begun := _lightning.batches_begun(self._trainer)) > self.ended[1]
        ):
            self._compare(f"at least {begun}", *self.ended[1:])

    def _compare(self, own: object, other: int, rank: int) -> None:
        if own != other:
            problem = (
                f"Rank {rank} has {counted(other, 'training batch')} in this epoch, "
                f"and rank {self._exchange.rank} has {own}.\nThe ranks with more will wait for the others for ever."
            )
            advice = "Give every rank the same number, with a DistributedSampler, equal shards or limit_train_batches."
            self._warn(Fault("uneven-batches", problem, advice, WARNING))


def unused_parameters(error: BaseException, module: nn.Module) -> Fault | None:
    """DDP's error gives the positions of the parameters, and comes one step late."""
    if "Expected to have finished reduction in the prior iteration" not in str(error):
        return None
    trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
    match = re.search(r"indices which did not receive grad for rank \d+:([\d ]+)", str(error))
    positions = {int(position) for position in match[1].split()} if match else set()
    names = [name for position, (name, p) in enumerate(trained) if (position in positions if match else p.grad is None)]
    return Fault(
        "unused-parameters",
        (
            f"DDP waits for a gradient of every parameter, and in the step before, {len(names)} got none: "
            f"{listed(names, 6)}."
        ),
        'Freeze or remove them. If they are used only in some steps, pass strategy="ddp_find_unused_parameters_true".',
        in_code=True,
    )
