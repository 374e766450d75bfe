"""A random call of each operation that asserts on a GPU. About half of the calls are invalid."""

import random

import torch
import torch.nn.functional as F

OPERATIONS = {}


class Draw:
    def __init__(self, rng, device):
        self.rng, self.device, self.n = rng, device, rng.randint(2, 5)
        torch.manual_seed(rng.randrange(1000))

    def values(self, *shape):
        return torch.randn(*shape).to(self.device).requires_grad_(not torch.is_inference_mode_enabled()) * 1

    def spoiled(self, tensor, *edges):
        if self.rng.random() < 0.7:
            tensor.view(-1)[self.rng.randrange(tensor.numel())] = self.rng.choice(edges)
        return tensor.to(self.device)

    def index(self, *shape, n=None):
        n = n or self.n
        return self.spoiled(torch.randint(n, shape), -n - 1, -n, -1, n - 1, n, n + 1, -100)

    def unit(self, *shape):
        return self.spoiled(torch.rand(shape), -1e-6, 0, 1, 1 + 1e-6, torch.nan, torch.inf)


def enter(rule, **calls):
    for name, call in calls.items():
        OPERATIONS[name] = rule, lambda rng, device, call=call: call(Draw(rng, device))


def assigned(target, index):
    target[:, index] = 1.0
    return target


enter(
    "index-range",
    brackets=lambda d: d.values(3, d.n)[:, d.index(4)],
    python_list=lambda d: d.values(d.n, 2)[d.index(3).tolist()],
    two_indices=lambda d: d.values(7, 2, d.n)[torch.tensor([6, 0]), :, d.index(2)],
    after_a_mask=lambda d: d.values(2, 2, d.n)[torch.eye(2, dtype=torch.bool), d.index(2)],
    assignment=lambda d: assigned(d.values(3, d.n), d.index(2)),
    index_put=lambda d: d.values(d.n).index_put((d.index(3),), d.values(3), accumulate=True),
    index_select=lambda d: d.values(2, d.n).index_select(-1, d.index(3)),
    index_add=lambda d: d.values(d.n, 2).index_add(0, d.index(3), d.values(3, 2)),
    index_add_=lambda d: d.values(d.n, 2).index_add_(0, d.index(3), d.values(3, 2)),
    index_copy=lambda d: d.values(d.n, 2).index_copy(0, d.index(1), d.values(1, 2)),
    index_copy_=lambda d: d.values(d.n, 2).index_copy_(0, d.index(1), d.values(1, 2)),
    index_fill=lambda d: d.values(2, d.n).index_fill(1, d.index(2), 3.0),
    index_fill_=lambda d: d.values(2, d.n).index_fill_(1, d.index(2), 3.0),
    index_reduce_=lambda d: d.values(d.n, 2).index_reduce_(0, d.index(3), d.values(3, 2), "mean"),
    gather=lambda d: d.values(3, d.n).gather(1, d.index(3, 2)),
    scatter=lambda d: d.values(3, d.n).scatter(1, d.index(3, 1), d.values(3, 1)),
    scatter_=lambda d: d.values(3, d.n).scatter_(1, d.index(3, 1), 1.0),
    scatter_add=lambda d: d.values(d.n).scatter_add(0, d.index(4), d.values(4)),
    scatter_add_=lambda d: d.values(d.n).scatter_add_(0, d.index(4), d.values(4)),
    scatter_reduce=lambda d: d.values(d.n).scatter_reduce(0, d.index(4), d.values(4), "amax"),
    scatter_reduce_=lambda d: d.values(d.n).scatter_reduce_(0, d.index(4), d.values(4), "sum"),
    take=lambda d: d.values(2, d.n).take(d.index(3, n=2 * d.n)),
    put_=lambda d: d.values(2, d.n).put_(d.index(1, n=2 * d.n), d.values(1)),
)
enter(
    "embedding-range",
    embedding=lambda d: F.embedding(d.index(2, 3), d.values(d.n, 2), padding_idx=-1),
    int32_ids=lambda d: F.embedding(d.index(4).int(), d.values(d.n, 2)),
    max_norm=lambda d: F.embedding(d.index(4), d.values(d.n, 2), max_norm=1.0),
    embedding_bag=lambda d: F.embedding_bag(d.index(5), d.values(d.n, 2), torch.tensor([0, 2], device=d.device)),
    offsets=lambda d: F.embedding_bag(
        torch.zeros(5, dtype=torch.long, device=d.device), d.values(2, 2), d.spoiled(torch.tensor([0, 3]), 6, 9)
    ),
)
enter("one-hot-range", one_hot=lambda d: F.one_hot(d.index(4), d.n))
enter("unpool-range", max_unpool2d=lambda d: F.max_unpool2d(d.values(1, 1, 1, 1), d.index(1, 1, 1, 1, n=4), 2))
enter("masked-scatter-count", masked_scatter=lambda d: d.values(2, 3).masked_scatter(d.values(3) > 0, d.values(d.n)))
enter(
    "repeat-count",
    repeat=lambda d: d.values(3).repeat_interleave(d.spoiled(torch.tensor([2, 2, 2]), -1, 1, 2), output_size=6),
)
enter(
    "sampling-range",
    multinomial=lambda d: torch.multinomial(d.unit(2, 1), 1),
    bernoulli=lambda d: torch.bernoulli(d.unit(4)),
    bernoulli_=lambda d: torch.empty(4, device=d.device).bernoulli_(d.unit(4)),
    poisson=lambda d: torch.poisson(d.unit(4).clamp(max=9)),
)
enter(
    "class-range",
    cross_entropy=lambda d: F.cross_entropy(d.values(4, d.n), d.index(4)),
    ignore_index=lambda d: F.cross_entropy(d.values(4, d.n), d.index(4), ignore_index=-1),
    segmentation=lambda d: F.cross_entropy(d.values(2, d.n, 3, 3), d.index(2, 3, 3)),
    nll_loss=lambda d: F.nll_loss(d.values(4, d.n).log_softmax(1), d.index(4)),
    multi_margin=lambda d: F.multi_margin_loss(d.values(4, d.n), d.index(4)),
    multilabel_margin=lambda d: F.multilabel_margin_loss(d.values(2, d.n), d.index(2, d.n)),
)
enter("bce-input-range", bce_input=lambda d: F.binary_cross_entropy(d.unit(4), torch.rand(4).to(d.device)))
enter("bce-target-range", bce_target=lambda d: F.binary_cross_entropy(d.values(4).sigmoid(), d.unit(4)))


def invalid_call(name):
    """A function of the device that makes one call which the CPU refuses."""
    build = OPERATIONS[name][1]
    for seed in range(60):
        try:
            build(random.Random(seed), "cpu")
        except IndexError, RuntimeError:
            return lambda device, seed=seed: build(random.Random(seed), device)
