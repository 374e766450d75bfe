"""What depends on how samples fall into batches."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import product

_ALMOST_SURE = 8  # Expected batches. Past this, the exact sum cancels badly and the limit is as good.
_TERMS = 64


@dataclass(frozen=True)
class Batching:
    """An epoch as `DistributedSampler` and `BatchSampler` cut it."""

    samples: int
    batch_size: int
    ranks: int
    drop_last: bool
    shuffled: bool

    @property
    def per_rank(self) -> int:
        return math.ceil(self.samples / self.ranks)

    @property
    def last(self) -> int:
        """The size of each rank's incomplete batch. 0 if there is none."""
        return 0 if self.drop_last else self.per_rank % self.batch_size

    def chance_of_only(self, chosen: Collection[int]) -> float:
        """The chance that some batch of an epoch holds none but these samples."""
        if not self.shuffled:
            return float(self._in_order_has_only(set(chosen)))
        count, total, last = len(chosen), self.samples, self.last
        full, short = self.ranks * (self.per_rank // self.batch_size), self.ranks * bool(last)

        def filled(places: int) -> float:
            if places > count:
                return float(count == total)
            return math.exp(
                math.lgamma(count + 1)
                - math.lgamma(count - places + 1)
                - math.lgamma(total + 1)
                + math.lgamma(total - places + 1)
            )

        expected = full * filled(self.batch_size) + short * filled(last)
        if expected > _ALMOST_SURE:
            return 1 - math.exp(-expected)
        # Inclusion and exclusion, over the sets of i full batches and j short ones.
        sets = (pair for pair in product(range(min(full, _TERMS) + 1), range(min(short, _TERMS) + 1)) if any(pair))
        terms = (
            (-1) ** (i + j + 1) * math.comb(full, i) * math.comb(short, j) * filled(i * self.batch_size + j * last)
            for i, j in sets
        )
        return min(max(math.fsum(terms), 0.0), 1.0)

    def _in_order_has_only(self, chosen: set[int]) -> bool:
        end = self.per_rank - (self.per_rank % self.batch_size if self.drop_last else 0)
        for index in chosen:
            place, rank = divmod(index, self.ranks)
            start = place - place % self.batch_size
            members = ((p * self.ranks + rank) % self.samples for p in range(start, min(start + self.batch_size, end)))
            if start < end and all(member in chosen for member in members):
                return True
        return False

    def __str__(self) -> str:
        return f"batch size {self.batch_size} on {self.ranks} rank{'s' * (self.ranks > 1)}"
