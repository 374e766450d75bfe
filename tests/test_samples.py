"""Which samples a batch held, however it was drawn."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import Model, classify, dataset, fit, line_of, loader, trainer
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_guard import Guard, scan

LOADERS = {
    "shuffled": lambda data: DataLoader(data, 8, shuffle=True),
    "workers": lambda data: DataLoader(data, 4, shuffle=True, num_workers=2, prefetch_factor=3),
    "out of order": lambda data: DataLoader(data, 4, shuffle=True, num_workers=2, in_order=False),
    "weighted": lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler(torch.ones(60), 600)),
    "tensor indices": lambda data: DataLoader(data, batch_sampler=torch.randperm(60).split(7)),
    "batched by the dataset": lambda data: DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 8, False)),
    "sorting collate": lambda data: DataLoader(
        data, 8, shuffle=True, collate_fn=lambda items: default_collate(sorted(items, key=lambda item: item[0][0]))
    ),
    "filtering collate": lambda data: DataLoader(
        data, 8, shuffle=True, collate_fn=lambda items: default_collate([item for item in items if item[1] != 0])
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_guilty_sample(name):
    assert fit(Guard(), train=LOADERS[name](dataset(60, label=[41])))[1].finding.samples == (41,)


def test_persistent_workers_in_a_later_epoch():
    data = dataset(60)
    data.tensors[1].share_memory_()

    class Spoiling(Model):
        def on_train_epoch_end(self):
            data.tensors[1][41] = 7 if self.current_epoch == 1 else 0

    train = DataLoader(data, 8, shuffle=True, num_workers=2, persistent_workers=True)
    finding = fit(Guard(), Spoiling(), train, max_epochs=3)[1].finding
    assert (finding.epoch, finding.samples) == (2, (41,))


def test_an_iterator_that_is_made_before_the_run():
    class Estimating(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 5
            return super().configure_optimizers()

    assert fit(Guard(), Estimating(), loader(label=[2], num_workers=1))[1].finding.samples == (2,)


def test_a_resumed_run():
    first = trainer()
    first.fit(Model(), loader())
    first.save_checkpoint("one.ckpt")
    with pytest.raises(IndexError) as caught:
        trainer(Guard(), max_epochs=2).fit(Model(), loader(label=[31], shuffle=True), ckpt_path="one.ckpt")
    assert (caught.value.finding.epoch, caught.value.finding.samples) == (1, (31,))


def test_several_loaders():
    model = Model(step=lambda net, batch: classify(net, batch["a"]) + classify(net, batch["b"]))
    _, error, _ = fit(Guard(), model, {"a": loader(shuffle=True), "b": loader(label=[22], shuffle=True)})
    assert "Sample of loader 'b': 22" in str(error.finding)
    assert error.finding.samples == (22,)


def test_all_guilty_samples_of_a_flattened_batch():
    tokens = torch.randint(3, (16, 6))
    tokens[[9, 14], 2] = 5
    model = Model(step=lambda net, batch: classify(net, [torch.ones(48, 5), batch.T.flatten()]))
    assert fit(Guard(), model, DataLoader(tokens, 8))[1].finding.samples == (9, 14)


class Files(Dataset):
    def __init__(self, bad=()):
        self.data, self.samples = dataset(20, label=bad), [(f"photos/{index}.jpg", 0) for index in range(20)]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.data[index]


@pytest.mark.parametrize(
    ("options", "name"), [({}, "photos/13.jpg"), ({"sample_name": lambda data, index: f"row {index}"}, "row 13")]
)
def test_the_index_underneath_and_the_name(options, name):
    data = Subset(ConcatDataset([Files(), Files([13])]), range(25, 40))
    _, error, _ = fit(Guard(**options), train=DataLoader(data, 4))
    assert f"Sample: 8 (Files[13], {name})" in str(error.finding)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": y, "__key__": f"shard/{index:03}"} for index, (x, y) in enumerate(dataset(label=[21])))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream(workers):
    model = Model(step=lambda net, batch: classify(net, [batch["x"], batch["y"]]))
    _, error, _ = fit(Guard(sample_id="__key__"), model, DataLoader(Stream(), 8, num_workers=workers))
    assert "Position of batch 2: 5 (__key__='shard/021')" in str(error.finding)
    assert error.finding.samples == ()


class Crashing(Files):
    def __getitem__(self, index):  # crashing
        if index == 13:
            faulthandler.disable()
            os.kill(os.getpid(), signal.SIGSEGV)
        return self.data[index]


@pytest.mark.parametrize("method", [None, "fork"])
def test_a_worker_that_dies(method):
    _, error, _ = fit(Guard(), train=DataLoader(Crashing(), 4, num_workers=2, multiprocessing_context=method))
    assert "A DataLoader worker died of SIGSEGV." in str(error.finding)
    assert error.finding.samples == (13,)
    assert error.finding.location.endswith(line_of("crashing"))


def test_a_failure_that_does_not_come_back():
    class Flaky(Files):
        failures = iter([True])

        def __getitem__(self, index):
            if index == 13 and next(self.failures, False):
                raise ConnectionError("timed out")
            return self.data[index]

    _, error, _ = fit(Guard(), train=DataLoader(Flaky(), 4))
    assert type(error) is ConnectionError
    assert "Loading its samples again worked" in str(error.finding)
    assert "holds samples 12, 13, 14, 15" in str(error.finding)
    assert error.finding.samples == ()


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_a_sample_that_a_copy_would_mend(workers):
    rows = [np.ones(5, "float32")[:: -1 if index == 6 else 1] for index in range(12)]
    _, error, _ = fit(Guard(), Model(step=lambda net, batch: net(batch).sum()), DataLoader(rows, 4, **workers))
    assert (error.finding.rule, error.finding.samples) == ("collate-error", (6,))


def test_samples_of_many_shapes_blame_the_code():
    _, error, _ = fit(Guard(), train=DataLoader([torch.zeros(index + 1) for index in range(20)], 4))
    assert "They have many shapes" in str(error.finding)
    assert error.finding.samples == ()


class Holding(Files):
    def __init__(self, thing):  # holding
        super().__init__()
        self.thing = thing


def unpicklable_loaders():
    class Local(Stream):
        def __iter__(self):  # local
            return super().__iter__()

    transforms = [abs, lambda x: x]  # transform
    collate = lambda samples: samples  # noqa: E731  # collate
    return {
        "transform": (DataLoader(Holding(transforms), 4, num_workers=1), "dataset", "Holding.thing"),
        "holding": (DataLoader(Holding(threading.Lock()), 4, num_workers=1), "dataset", "Holding.thing"),
        "local": (DataLoader(Local(), 4, num_workers=1), "dataset", "Local"),
        "collate": (
            DataLoader(Holding(multiprocessing.Lock()), 4, num_workers=1, collate_fn=collate),
            "collate_fn",
            "<lambda>",
        ),
    }


@pytest.mark.parametrize("where", ["train", "val", "scan"])
@pytest.mark.parametrize("name", ["transform", "holding", "local", "collate"])
def test_a_loader_whose_workers_cannot_start(name, where):
    data, part, named = unpicklable_loaders()[name]
    if where == "scan":
        (finding,) = scan(data)
    else:
        _, error, _ = fit(Guard(on_fault="skip"), **{where: data})
        assert isinstance(error, (pickle.PicklingError, TypeError))
        finding = error.finding
    assert finding.rule == "unpicklable-loader"
    assert finding.location.endswith(line_of(name))
    assert all(fact in finding.problem for fact in ("forkserver", f"Its {part} cannot be.", named)), finding.problem


def test_nothing_stays_on_a_trainer_whose_exception_hook_fails():
    class Failing(pl.Callback):
        def on_exception(self, *_):
            raise OSError("disk full")

    runner, error, _ = fit([Guard(), Failing()], train=loader(label=[3]))
    assert (type(error), error.__context__.finding.rule) == (OSError, "class-range")
    assert "_teardown" not in vars(runner)
