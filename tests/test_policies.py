import csv
import json
import math
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from helpers import Model, classify, dataset, fit, is_finite, line_of, loader, same, state, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchmetrics import MeanMetric

from lightning_guard import Finding, Guard, GuardError, GuardWarning


class Counting(Model):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
        self.mean = MeanMetric(nan_strategy="ignore")

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[1].float())
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1), "interval": "step"}
        ]


class Unreadable(Dataset):
    def __init__(self, bad):
        self.data, self.bad = dataset(48), bad

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("cut short")
        return self.data[index]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("bad", [0, 27])
@pytest.mark.parametrize("kind", ["nan", "label", "unreadable", "worker", "contract"])
def test_a_skipped_step_leaves_the_run_as_if_its_window_had_not_been_there(kind, bad, accumulate, anywhere):
    def outcome(guard, data):
        torch.manual_seed(0)
        model = Counting()
        runner, error, warned = fit(guard, model, data, accumulate_grad_batches=accumulate)
        assert error is None
        moments = [value for entry in runner.optimizers[0].state.values() for value in entry.values()]
        return runner, warned, [*state(model), *moments, model.mean.compute(), runner.callback_metrics["loss_epoch"]]

    if kind in ("unreadable", "worker"):
        data = DataLoader(Unreadable({bad}), 8, num_workers=2 * (kind == "worker"))
    else:
        data = loader(48, **{"nan" if kind == "nan" else "label": [bad]})
    guard = Guard(on_fault="skip", batch={1: {"range": [0, 2]}} if kind == "contract" else None)
    runner, warned, skipped = outcome(guard, data)
    rest = [index for index in range(48) if index // (8 * accumulate) != bad // (8 * accumulate)]
    assert same(skipped, outcome([], DataLoader(Subset(dataset(48), rest), 8))[2])
    assert runner.global_step == runner.lr_scheduler_configs[0].scheduler.last_epoch == 6 // accumulate
    assert [finding.samples for finding in guard.findings] == [(bad,)]
    assert "The step was skipped." in warned[0]


def test_skipped_samples_are_listed_and_warned_of_once(capsys):
    guard = Guard(on_fault="skip")
    _, _, warned = fit(guard, train=loader(nan=[3, 30]))
    assert ([finding.samples for finding in guard.findings], len(warned)) == ([(3,), (30,)], 1)
    assert "Samples: 3, 30." in capsys.readouterr().err


def test_too_many_skips_in_a_row_stop_the_run():
    assert fit(Guard(on_fault="skip", max_skips=2), train=loader(48, nan=[0, 8, 24, 32]))[1] is None
    _, error, _ = fit(Guard(on_fault="skip", max_skips=2), train=loader(48, nan=[8, 16, 24]))
    assert isinstance(error, GuardError)
    assert "3 steps in a row had to be skipped, more than max_skips=2" in str(error)


@pytest.mark.parametrize("kind", ["nan", "label"])
def test_a_skipped_validation_batch_stays_out_of_the_logged_mean(kind, anywhere):
    with pytest.warns(GuardWarning, match="Sample: 39"):
        skipped = trainer(Guard(on_fault="skip")).validate(model := Model(), loader(**{kind: [39]}), verbose=False)
    assert skipped == trainer().validate(model, loader(sampler=range(32)), verbose=False)


def test_a_nan_that_is_only_logged_is_told_once_though_the_mean_keeps_it(anywhere):
    with pytest.warns(GuardWarning, match="Sample: 3\n"):
        trainer(guard := Guard()).validate(Model(), loader(nan=[3]), verbose=False)
    assert [finding.rule for finding in guard.findings] == ["nonfinite-loss"]


def test_a_mistyped_field_is_not_skipped():
    runner, error, _ = fit(Guard({"lable": {"range": [0, 1]}}, on_fault="skip"))
    assert (error.finding.rule, runner.global_step) == ("contract", 0)


class Pair(pl.LightningModule):
    """Two optimizers. Only the second sees the features."""

    def __init__(self, bare=False):
        super().__init__()
        self.automatic_optimization, self.bare = False, bare
        self.first, self.second = nn.Linear(1, 1), nn.Linear(5, 3)

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.first(torch.ones(1, device=self.device)).sum(), lambda: classify(self.second, batch))
        for loss, optimizer in zip(losses, self.optimizers(use_pl_optimizer=not self.bare), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.first, self.second)]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("kind", ["nan", "label"])
@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_manual_optimization(on_fault, kind, bare, anywhere):
    guard, model = Guard(on_fault=on_fault), Pair(bare)
    _, error, _ = fit(guard, model, loader(**{kind: [20]}))
    (finding,) = guard.findings
    assert (error is None, finding.samples) == (on_fault == "skip", (20,))
    assert "Optimizer 0 had already stepped in this batch." in str(finding)
    assert is_finite(model)


def test_the_policy_can_differ_by_rule():
    guard = Guard(on_fault={"default": "raise", "nonfinite-gradient": "skip"})
    _, error, _ = fit(guard, train=loader(nan=[3], label=[30]))
    assert [finding.rule for finding in guard.findings] == ["nonfinite-gradient", "class-range"]
    assert type(error) is IndexError


def unscaled(net, batch):
    return F.binary_cross_entropy_with_logits(net(batch[0])[:, 0], batch[1] * 255.0)  # unscaled


def doubled(net, batch):
    return F.cross_entropy(net(batch[0]).softmax(1), batch[1])


def test_warn_only_reports(anywhere):
    def weights(guard):
        torch.manual_seed(0)
        _, error, warned = fit(guard, model := Model(step=unscaled))
        return error, len(warned), state(model)

    warned, plain = weights(Guard(on_fault="warn")), weights([])
    assert warned[:2] == (None, 1)
    assert same(warned[2], plain[2])


def test_warn_still_stops_where_going_on_is_impossible(anywhere):
    _, error, _ = fit(Guard(on_fault="warn"), train=loader(label=[9]))
    assert error.finding.rule == "class-range"


def test_warn_lets_a_nan_through_and_says_so_once():
    _, error, warned = fit(Guard(on_fault="warn"), model := Model(), loader(160, nan=[9]))
    assert (error, is_finite(model)) == (None, False)
    assert "Sample: 9" in warned[0]
    assert len(warned) <= 2


def test_a_warning_can_be_made_an_error():
    assert (
        fit(Guard(on_fault={"doubled-activation": "raise"}), Model(step=doubled))[1].finding.rule
        == "doubled-activation"
    )


@pytest.mark.parametrize(
    ("place", "silent"),
    [("", True), ("@test_policies.py", True), ("@LINE", True), ("@test_policies.py:1", False), ("@policies.py", False)],
)
def test_ignore(place, silent, anywhere):
    guard = Guard(ignore=["bce-target-range" + place.replace("LINE", line_of("unscaled"))])
    fit(guard, Model(step=unscaled))
    assert (guard.findings == []) == silent
    assert bool(list(Path().glob("guard/*/step-*"))) != silent


def test_findings_are_written_as_json_lines():
    guard = Guard(on_fault="skip")
    fit(guard, Model(step=doubled), loader(nan=[3, 30]), default_root_dir="runs")
    (file,) = Path("runs/guard").glob("*/findings.jsonl")
    assert [Finding.from_dict(json.loads(line)) for line in file.read_text().splitlines()] == guard.findings
    assert len(guard.findings) == 3


def test_ranges_and_counts_reach_the_logger(anywhere):
    def drifting(net, batch):
        drifting.count += 1
        return F.mse_loss(net(batch[0]), batch[0].new_full((8, 3), float(drifting.count)))

    drifting.count = 0
    fit(Guard(), Model(step=drifting), loader(48), logger=pl.loggers.CSVLogger("logs"), log_every_n_steps=2)
    with next(Path("logs").rglob("metrics.csv")).open() as file:
        rows = [row for row in csv.DictReader(file) if row["guard/errors"]]
    columns = ("step", "guard/mse_loss/target_min", "guard/mse_loss/target_max", "guard/warnings")
    assert [[float(row[name]) for name in columns] for row in rows] == [[1, 2, 2, 0], [3, 2, 4, 0], [5, 2, 6, 0]]
    assert all(math.isfinite(float(row["guard/mse_loss/input_max"])) for row in rows)


def test_the_last_counts_are_logged_at_a_stop():
    fit(Guard(), train=loader(nan=[20]), logger=pl.loggers.CSVLogger("logs"))
    with next(Path("logs").rglob("metrics.csv")).open() as file:
        assert [row["guard/errors"] for row in csv.DictReader(file)] == ["1"]
