"""What a step changes by itself, and modules and optimizers that are built in unusual ways."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import TORCHSCRIPT, Model, classify, dataset, fit, is_finite, loader, normed, same, state
from test_capsules import restored, saved
from torch import nn
from torch.utils.data import DataLoader

from lightning_guard import Guard, scan


@pytest.mark.skipif(not TORCHSCRIPT, reason="torch 2.16 has no TorchScript")
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(traced):
    def convert(net):
        return torch.jit.trace(net, torch.randn(8, 5), check_trace=False) if traced else torch.jit.script(net)

    assert fit(Guard(), Model(convert(normed())))[1:] == (None, [])
    _, error, _ = fit(Guard(), model := Model(convert(normed())), loader(nan=[19]))
    assert (error.finding.samples, is_finite(model)) == ((19,), True)
    assert same(state(restored(saved(model=model))["module"]), state(model))


def test_an_optimizer_that_never_initialised_its_base():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner = inner = torch.optim.SGD(parameters, 0.1)
            self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults
            self.step, self.zero_grad = inner.step, inner.zero_grad

    class Manual(Model):
        def training_step(self, batch, batch_idx):
            self.manual_backward(classify(self.net, batch))
            self.optimizers().step()

    model = Manual(optimizer=Lookahead)
    model.automatic_optimization = False
    assert fit(Guard(), model)[1:] == (None, [])


@pytest.mark.parametrize("value", [9.97e36, math.nan])
def test_statistics_that_are_spoiled_without_a_bad_loss(value, anywhere):
    class Careful(Model):
        def training_step(self, batch, batch_idx):
            return loss if (loss := classify(self.net, batch)).isfinite() else None

    data = dataset()
    data.tensors[0][13, 2] = value
    _, error, _ = fit(Guard(), model := Careful(normed()), DataLoader(data, 8))
    assert (error.finding.rule, error.finding.samples, is_finite(model)) == ("nonfinite-buffer", (13,), True)


class Remembering(nn.Linear):
    def __init__(self, kind):
        super().__init__(5, 3)
        if kind == "queue":
            self.register_buffer("memory", torch.zeros(40_000, 3))
        else:
            self.memory = nn.Parameter(torch.zeros(8, 3), requires_grad=False)

    def forward(self, x):
        scores = super().forward(x)
        self.memory.data[:8] += scores.detach().mean(0)
        return scores


@pytest.mark.parametrize("kind", ["queue", "codebook"])
def test_what_the_step_writes_through_data_is_taken_back(kind, anywhere):
    def trained(data):
        torch.manual_seed(0)
        model = Model(Remembering(kind))
        assert fit(Guard(on_fault="skip"), model, data)[1] is None
        return state(model)

    assert same(trained(loader(nan=[19])), trained(loader(sampler=[*range(16), *range(24, 40)])))


def test_a_scan_leaves_parameters_that_the_step_changes():
    model = Model(nn.Embedding(3, 5, max_norm=0.1), lambda net, batch: net(batch[1]).sum())
    before = state(model)
    assert scan(loader(), model) == []
    assert same(before, state(model))


def test_a_lazy_model_trains_after_a_scan():
    model = Model(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    assert scan(loader(), model) == []
    assert fit([], model)[1] is None


def test_a_warning_names_the_sample_though_the_step_reorders_them(anywhere):
    def step(net, batch):
        return F.binary_cross_entropy_with_logits(
            net(batch[0].flip(0)), (batch[1].flip(0)[:, None] == 7) * batch[0].new_full((3,), 1.3)
        )

    def trained(*callbacks):
        torch.manual_seed(0)
        fit(list(callbacks), model := Model(normed(), step), loader(label=[13]))
        return state(model)

    assert same(trained(guard := Guard()), trained())
    assert [(finding.rule, finding.samples) for finding in guard.findings] == [("target-overshoot", (13,))]


def test_one_sample_that_widens_the_whole_batch():
    samples = [(x.double() if index == 13 else x, y) for index, (x, y) in enumerate(dataset())]
    assert fit(Guard(), train=DataLoader(samples, 8))[1].finding.samples == (13,)
