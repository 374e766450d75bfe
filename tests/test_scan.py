import faulthandler
import json
import os
import random
import re
import signal
from pathlib import Path

import pytest
import torch
import yaml
from helpers import Model, classify, dataset, line_of, loader, normed, run, same, script, state
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

from lightning_guard import scan
from lightning_guard.scanning.batching import Batching


def summary(findings):
    return sorted((finding.rule, finding.samples) for finding in findings)


class Mixed(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index in (3, 70):
            raise OSError(f"{index}.wav is cut short")  # unreadable
        audio = {20: torch.zeros(2, 0), 31: torch.zeros(1, 8), 32: torch.zeros(1, 8)}.get(index, torch.ones(2, 8))
        audio = audio * (torch.nan if index in (0, 99) else 1)
        return None if index == 12 else {"audio": audio, "label": 11 if index == 50 else index % 10}


@pytest.mark.parametrize("workers", [0, 2])
def test_all_bad_samples_in_one_pass_by_cause(workers):
    before = torch.get_rng_state()
    findings = scan(DataLoader(Mixed(), 8, shuffle=True, num_workers=workers), batch={"label": {"range": [0, 9]}})
    assert summary(findings) == [
        ("collate-error", (31, 32)),
        ("contract", (50,)),
        ("empty-sample", (20,)),
        ("none-sample", (12,)),
        ("nonfinite-sample", (0, 99)),
        ("unreadable-sample", (3, 70)),
    ]
    text = "\n".join(map(str, findings))
    assert line_of("unreadable") in text
    assert "1 of 1 values is outside: 11." in text
    assert "Field 'audio' is float32[1, 8] where the others have float32[2, 8]." in text
    assert torch.equal(before, torch.get_rng_state())


def test_any_planted_samples_are_found():
    draw = random.Random(0)
    for _ in range(25):
        count = draw.randrange(12, 80)
        nan, label = (tuple(sorted(draw.sample(range(count), draw.randrange(4)))) for _ in range(2))
        data = loader(count, nan, label, draw.randrange(1, 12), shuffle=True, drop_last=draw.random() < 0.5)
        expected = [("contract", label)] * bool(label) + [("nonfinite-sample", nan)] * bool(nan)
        assert summary(scan(data, batch={1: {"range": [0, 2]}})) == expected


def padded(samples):
    return nn.utils.rnn.pad_sequence([audio for audio, _ in samples]), [boxes for _, boxes in samples]


def test_ragged_data_that_the_collate_function_handles_is_no_finding():
    samples = [(torch.ones(50 + index), torch.ones(index % 3, 4)) for index in range(30)]
    assert scan(DataLoader(samples, 4, collate_fn=padded)) == []


SHORT = tuple(range(5, 198, 9))


def crop(clips):
    long_enough = [clip[:100] for clip in clips if len(clip) > 100]  # crop
    return torch.stack(long_enough)


def simulated_chance(count, chosen, batch_size, ranks, epochs, drop_last=False):
    samplers = [DistributedSampler(range(count), ranks, rank) for rank in range(ranks)]
    hits = 0
    for epoch in range(epochs):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        batches = (batch for sampler in samplers for batch in BatchSampler(sampler, batch_size, drop_last))
        hits += any(map(chosen.issuperset, batches))
    return hits / epochs


@pytest.mark.parametrize(("ranks", "epochs"), [(1, 2000), (2, 30_000)])
def test_clips_too_short_for_the_crop_and_the_chance_of_a_batch_of_them(ranks, epochs):
    clips = [torch.ones(60 if index in SHORT else 150 + index) for index in range(198)]
    (finding,) = scan(DataLoader(clips, 6, shuffle=True, collate_fn=crop), ranks=ranks)
    assert (finding.rule, finding.samples) == ("dropped-sample", SHORT)
    assert finding.location.endswith(line_of("crop"))
    chance = float(re.search(r"is (\S+)%", str(finding))[1]) / 100
    assert abs(chance - simulated_chance(198, set(SHORT), 6, ranks, epochs)) < 4 * (chance / epochs) ** 0.5


def test_the_chance_agrees_with_the_real_samplers():
    draw = random.Random(1)
    for _ in range(12):
        count, size, ranks, drop = (
            draw.randrange(20, 200),
            draw.randrange(2, 7),
            draw.randrange(1, 4),
            draw.random() < 0.3,
        )
        chosen = set(draw.sample(range(count), count // draw.randrange(2, 6)))
        chance = Batching(count, size, ranks, drop, shuffled=True).chance_of_only(chosen)
        assert chance == pytest.approx(simulated_chance(count, chosen, size, ranks, 1000, drop), abs=0.05)


def test_with_a_model_every_bad_label_is_found_and_the_model_stays_as_it_was():
    model = Model(normed())
    before = state(model)
    assert summary(scan(loader(label=[1, 2, 33]), model)) == [("class-range", (1, 2, 33))]
    assert same(before, state(model))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert scan(loader(), model, stage="validate") == []
    assert model.training


@pytest.mark.parametrize(
    ("count", "options", "found"),
    [
        (41, {}, True),
        (42, {}, False),
        (50, {"ranks": 2}, True),
        (42, {"batch_size": 41}, True),
        (41, {"batch_size": 7}, False),
    ],
)
def test_a_last_batch_of_one_before_batch_norm(count, options, found):
    findings = scan(loader(count, shuffle=True), Model(normed()), **options)
    assert summary(findings) == [("short-batch", ())] * found
    assert all("drop_last=True" in str(finding) for finding in findings)


def test_a_step_that_compares_samples_blames_no_innocent_one():
    def step(net, batch):
        return classify(net, [(batch[0] - batch[0].mean(0)) / batch[0].std(0), batch[1]])

    assert summary(scan(loader(nan=[9], label=[13]), Model(step=step), ignore="nonfinite-sample"))[0] == (
        "class-range",
        (13,),
    )


def test_a_step_gets_its_setup_its_optimizer_and_a_logger():
    class Needy(Model):
        def setup(self, stage):
            self.head = nn.Linear(3, 3)

        def training_step(self, batch, batch_idx):
            self.logger.log_metrics({"lr": self.optimizers().param_groups[0]["lr"]})
            return classify(nn.Sequential(self.net, self.head), batch)

    assert summary(scan(loader(label=[13]), model := Needy())) == [("class-range", (13,))]
    assert not hasattr(model, "head")


def test_a_batch_sampler_that_groups_equal_lengths():
    clips = [torch.full((3 + index // 4,), torch.nan if index in (5, 17) else 1.0) for index in range(18)]
    buckets = [list(range(start, start + 4)) for start in range(0, 16, 4)]
    assert summary(scan(DataLoader(clips, batch_sampler=buckets))) == [("nonfinite-sample", (5, 17))]


def test_drop_last_cures_it():
    assert scan(loader(41, drop_last=True), Model(normed())) == []


class Stream(IterableDataset):
    def __iter__(self):
        yield from dataset(30, nan=[17])
        raise OSError("shard 2 is missing")


def test_a_stream():
    first, second = scan(DataLoader(Stream(), 4))
    assert "Positions in the stream: 17" in str(first)
    assert "shard 2 is missing" in str(second)


class Crashing(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 13:
            faulthandler.disable()
            os.kill(os.getpid(), signal.SIGSEGV)
        return torch.full((2,), torch.nan if index in (14, 38) else 0.0)


def test_the_scan_goes_on_past_a_sample_that_kills_its_worker():
    findings = scan(DataLoader(Crashing(), 4, num_workers=2))
    assert summary(findings) == [("nonfinite-sample", (14, 38)), ("unreadable-sample", (13,))]


def test_indices_are_those_of_the_loaders_dataset_with_the_one_underneath():
    (finding,) = scan(DataLoader(Subset(dataset(nan=[30]), range(20, 40)), 4))
    assert "Sample: 10 (TensorDataset[30])" in str(finding)


def test_a_draft_contract_holds_for_the_data_that_it_came_from():
    samples = [{"image": torch.rand(3, 4, 4), "mask": torch.tensor([index % 5, 255])} for index in range(20)]
    assert scan(DataLoader(samples, 6), write_contract="draft.yaml") == []
    draft = yaml.safe_load(Path("draft.yaml").read_text())
    assert draft == {
        "image": {"dtype": "float32", "shape": "_ 3 4 4", "range": [0, 1]},
        "mask": {"dtype": "int64", "shape": "_ 2", "range": [0, 4], "allow": [255]},
    }
    assert scan(DataLoader(samples, 3), batch="draft.yaml") == []
    with pytest.raises(ValueError, match="needs a new file"):
        scan(DataLoader(samples), write_contract="draft.yaml")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"loader": dataset()}, "needs a DataLoader"),
        ({"stage": "val"}, "Did you mean 'validate'"),
        ({"ranks": 0}, "at least 1"),
        ({"model": nn.Linear(1, 1)}, "needs a LightningModule"),
    ],
)
def test_bad_arguments(arguments, text):
    with pytest.raises((TypeError, ValueError), match=text):
        scan(**{"loader": loader()} | arguments)


PROJECT = """
    import pytorch_lightning as pl
    import helpers

    class Data(pl.LightningDataModule):
        def __init__(self, bad: int = 5):
            super().__init__()
            self.bad = bad

        def setup(self, stage):
            print("loading")
            self.train = helpers.loader(label=[self.bad])

        def train_dataloader(self):
            return self.train

        def val_dataloader(self):
            return helpers.loader(nan=[2])

    class Net(helpers.Model):
        def __init__(self, classes: int = 3):
            super().__init__(helpers.nn.Linear(5, classes))

    clean = helpers.dataset()
"""
CONFIG = """
    model: {class_path: project.Net, init_args: {classes: 4}}
    data: {class_path: project.Data, init_args: {bad: 9}}
    trainer:
      callbacks:
        - class_path: lightning_guard.Guard
          init_args: {ignore: nonfinite-loss}
"""


def command(*arguments):
    script(PROJECT, "project.py")
    return run("-m", "lightning_guard", "scan", *arguments)


def test_the_command_takes_a_config_and_prints_json():
    result = command(script(CONFIG, "config.yaml"), "--json", "--model")
    found = [(each["loader"], each["rule"], each["samples"]) for each in json.loads(result.stdout)]
    assert found == [("train", "class-range", [9]), ("validate", "nonfinite-sample", [2])]
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("project:clean", 0, "No findings."),
        ("project.py:Data", 1, "[validate] lightning_guard: nonfinite-sample"),
        ("project:missing", 2, "cannot import 'project:missing'"),
        ("absent.yaml", 2, "absent.yaml"),
    ],
)
def test_the_commands_exit_status(arguments, status, text):
    result = command(arguments)
    assert (result.returncode, text in result.stdout + result.stderr) == (status, True), result.stderr
