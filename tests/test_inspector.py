"""Where a NaN was born, and that looking for it leaves no trace."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Model, classify, dataset, fit, is_finite, line_of, loader, normed, same, state
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_guard import Guard
from lightning_guard.state import Dice


def logarithm(x):
    return torch.log(x + 10)  # logarithm


def with_negative(index):
    data = dataset(48)
    data.tensors[0][index, 1] = -20
    return DataLoader(data, 8)


WRAPPERS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "compiled": lambda f: torch.compile(f, backend="aot_eager"),
    "inductor": torch.compile,
}


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        *((name, {}) for name in WRAPPERS),
        ("plain", {"accumulate_grad_batches": 3}),
        ("plain", {"precision": "bf16-mixed"}),
        ("plain", {"gradient_clip_val": 1.0}),
    ],
)
def test_a_forward_birth(wrapper, options):
    torch.compiler.reset()
    function = WRAPPERS[wrapper](logarithm)

    def step(net, batch):
        hidden = torch.full((3,), -torch.inf).exp().sum() + torch.tensor(torch.nan).nan_to_num()  # On purpose.
        return F.cross_entropy(net(function(batch[0])) + hidden, batch[1])

    _, error, _ = fit(Guard(), model := Model(normed(), step), with_negative(33), **options)
    assert error.finding.location.endswith(line_of("logarithm"))
    assert error.finding.samples == (33,)
    assert "log made NaN in 1 of 40 values" in str(error)
    assert is_finite(model)


def distance(net, x):
    return (net(x) * (x[:, 1:2] > -10)).square().sum(1).sqrt().mean()  # distance


@pytest.mark.parametrize("wrapper", ["plain", "checkpoint", "compiled"])
def test_a_gradient_is_traced_to_its_forward_line(wrapper, anywhere):
    net = nn.Linear(5, 3)
    function = WRAPPERS[wrapper](lambda x: distance(net, x))
    _, error, _ = fit(Guard(), Model(net, lambda _, batch: function(batch[0])), with_negative(12))
    assert error.finding.location.endswith(line_of("distance"))
    assert error.finding.samples == (12,)


def test_a_nan_that_depends_on_random_draws_comes_back():
    def step(net, batch):
        draws = torch.rand(()) * random.random() * np.random.rand()
        return classify(net, batch) + torch.log(0.4 - draws) * net.weight.sum()  # random

    random.seed(0)
    np.random.seed(0)
    _, error, _ = fit(Guard(), Model(step=step), max_epochs=50)
    assert error.finding.location.endswith(line_of("random"))
    assert error.finding.samples == ()


def test_the_cached_random_state_is_always_the_real_one():
    dice, choose = Dice(torch.device("cpu")), random.Random(0).choice
    draws = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: None]
    draws += [lambda: random.seed(1), lambda: np.random.seed(1), lambda: random.getrandbits(32)]
    for _ in range(1000):
        choose(draws)()
        cached = dice.state()
        assert cached["python"] == random.getstate()
        np.testing.assert_equal(cached["numpy"], np.random.get_state(legacy=False))


def test_a_step_that_changes_its_batch_in_place():
    def step(net, batch):
        return classify(net, [batch[0].add_(10).log_(), batch[1]])  # in place

    _, error, _ = fit(Guard(), Model(step=step), with_negative(33))
    assert error.finding.location.endswith(line_of("in place"))
    assert error.finding.samples == (33,)


def test_the_optimizers_first_update():
    model = Model(step=lambda net, batch: net(batch[0] * 0).sum(), optimizer=torch.optim.Adam)
    before = state(model.half())
    _, error, _ = fit(Guard(), model, precision="16-true")
    assert error.finding.rule == "nonfinite-update"
    assert "In Adam, addcdiv made NaN" in str(error)
    assert "float16, in which an epsilon of 1e-8 is 0" in str(error)
    assert same(state(model), before)


def test_a_later_update_is_undone_by_the_snapshot():
    class Spoiling(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                self.net.weight.data /= 0

    _, error, _ = fit(Guard(), model := Spoiling())
    assert "An update left NaN or infinity in 1 parameter: net.weight." in str(error)
    assert "put back to those of step 0" in str(error)
    assert is_finite(model)


def test_a_learning_rate_of_nan_never_reaches_the_weights():
    class Scheduled(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] = float("nan") if batch_idx == 3 else 0.1

    _, error, _ = fit(Guard(), model := Scheduled())
    assert (error.finding.step, error.finding.problem) == (3, "The learning rate is not finite.")
    assert is_finite(model)


def test_a_parameter_that_is_infinite_on_purpose():
    net = nn.Linear(5, 4)
    net.bias.data[3] = -torch.inf
    assert fit(Guard(), Model(net))[1:] == (None, [])


def test_a_nan_that_does_not_come_back_is_told_as_such():
    calls = iter([1.0, 1.0, torch.nan])
    _, error, _ = fit(Guard(), Model(step=lambda net, batch: classify(net, batch) * next(calls, 1.0)))
    assert "Running the step again did not show it." in str(error)
    assert "Batch 2 holds samples 16, 17" in str(error)
    assert error.finding.samples == ()


def test_compiled_code_that_lost_its_range_check():
    loss = torch.compile(F.binary_cross_entropy)
    _, error, _ = fit(Guard(), Model(step=lambda net, batch: loss(net(batch[0]), torch.ones(8, 3))))
    assert error.finding.rule == "bce-input-range"


def test_the_sanity_check_sees_into_compiled_code():
    def doubled(scores, labels):
        return F.binary_cross_entropy_with_logits(scores.sigmoid()[:, 0], labels.clamp(max=1).float())  # doubled

    loss, guard = torch.compile(doubled, backend="aot_eager"), Guard()
    fit(guard, Model(step=lambda net, batch: loss(net(batch[0]), batch[1])), loader(), loader())
    assert [finding.rule for finding in guard.findings] == ["doubled-activation"]
    assert guard.findings[0].location.endswith(line_of("doubled"))


def test_a_hand_written_broadcast():
    def step(net, batch):
        return (net(batch[0]) - batch[1]).square().mean()  # broadcast

    _, error, (warning,) = fit(Guard(), Model(nn.Linear(5, 1), step))
    assert error is None
    assert "[8, 1] and [8], which broadcast to [8, 8]" in warning
    assert line_of("broadcast") in warning


def test_any_exception_gets_its_module_shapes_and_sample():
    items = [torch.randn(6 if index == 17 else 5) for index in range(30)]
    model = Model(nn.Sequential(nn.Linear(5, 3)), lambda net, batch: net(batch).sum())
    _, error, _ = fit(Guard(), model, DataLoader(items, 1, shuffle=True))
    assert type(error) is RuntimeError
    assert "Linear(in_features=5, out_features=3, bias=True) got float32[1, 6]." in str(error.finding)
    assert "module net.0 (Linear)" in str(error.finding)
    assert error.finding.samples == (17,)


def test_a_rerun_leaves_no_trace():
    class Busy(Model):
        def __init__(self):
            super().__init__(normed())
            self.seen, self.count = [], 0

        def training_step(self, batch, batch_idx):
            self.seen.append(random.random() + np.random.rand())
            self.count += 1
            labels = batch[1] * 0 - 100 if batch_idx == 2 else batch[1]
            return super().training_step([batch[0], labels], batch_idx)

    def outcome(guard):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        _, _, warned = fit(guard, model := Busy())
        return len(warned), model.seen, model.count, state(model)

    guarded, plain = outcome(Guard()), outcome([])
    assert guarded[:3] == (1, *plain[1:3])
    assert same(guarded[3], plain[3])
