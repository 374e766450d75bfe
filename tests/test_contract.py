import dataclasses
import random
import re
from collections import namedtuple

import jaxtyping
import numpy as np
import pytest
import torch
from helpers import Model, dataset, fit, loader, trainer
from torch.utils.data import DataLoader

from lightning_guard import BatchGuard, GuardError
from lightning_guard.contract import Contract
from lightning_guard.inspector.explain import first_breach


def breach(declared, batch, stage="train", dataloader=0):
    fault = first_breach(Contract(declared), batch, stage, dataloader)
    return fault and fault.problem


@dataclasses.dataclass
class Holder:
    label: object


LABELS = torch.tensor([0, 9])


@pytest.mark.parametrize(
    ("path", "batch"),
    [
        (".", LABELS),
        (1, (None, LABELS)),
        ("-1", [None, LABELS]),
        ("label", {"label": LABELS.numpy()}),
        ("label", {"label": [0, 9]}),
        ("label", Holder(LABELS)),
        ("label", namedtuple("Pair", "x label")(0, LABELS)),
        ("0.meta.label", [{"meta": Holder(LABELS)}]),
        ("targets.*.label", {"targets": [{"label": LABELS * 0}, {"label": LABELS}]}),
        ("cls.npy", {"cls.npy": LABELS}),
    ],
)
def test_paths(path, batch):
    assert breach({path: {"range": [0, 9], "dtype": "int", "shape": "2"}}, batch) is None
    assert "must be in [0, 8]. 1 of 2 values is outside: 9." in breach({path: {"range": [0, 8]}}, batch)


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"dtype": "float"}, LABELS, "is int64[2], and must be float."),
        ({"dtype": ["int32", "torch.int64"]}, LABELS, None),
        ({"shape": "b 3"}, torch.zeros(2, 4), "axis 1 is 4, not 3"),
        ({"shape": "n n"}, torch.zeros(2, 4), "axis 'n' is 4 here and 2 in batch field 'x'"),
        ({"shape": "b"}, torch.zeros(2, 4), "it has 2 axes, not 1"),
        ({"shape": "b t", "min_size": {"t": 5}}, torch.zeros(2, 4), "axis 't' is 4, and must be at least 5"),
        ({"range": [0, 20], "allow": [255]}, torch.tensor([3, 255], dtype=torch.uint8), None),
        ({"range": [0, 300]}, torch.tensor([3, 255], dtype=torch.uint8), None),
        ({"range": ["1e-3", None]}, torch.tensor([1e-4]), "must be in [0.001, inf]"),
        ({"range": [0, 1]}, torch.tensor([torch.nan]), "outside: NaN"),
        ({"range": [0, 1], "allow": [".nan"]}, torch.tensor([torch.nan]), None),
        ({"finite": True}, np.array([np.inf]), "must be finite"),
        ({"range": [0, 1]}, torch.zeros(0), None),
        ({"shape": "b"}, None, "is None"),
        ({"shape": "b", "optional": True}, None, None),
        ({"shape": "b"}, "text", "is a str, not a tensor"),
    ],
)
def test_options(options, value, message):
    found = breach({"x": options}, {"x": value})
    assert found is None if message is None else message in found


def test_a_missing_field_names_the_nearest():
    assert "Unknown field 'lable'. Did you mean 'label'?" in breach({"lable": {"shape": "b"}}, {"label": LABELS})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"x": {"shap": "b"}}, "batch field 'x': Unknown option 'shap'. Did you mean 'shape'?"),
        ({"x": {"dtype": "flaot"}}, "Did you mean 'float'?"),
        ({"x": {"shape": "b, 3"}}, "Separate axes with spaces"),
        ({"x": {"shape": "frames frame+1"}}, "Did you mean 'frames'?"),
        ({"x": {"shape": "b frames", "min_size": {"frame": 2}}}, "Did you mean 'frames'?"),
        ({"x": {"range": [1, 0]}}, "holds no value"),
        ({"x": {"range": 1}}, "range is [low, high]"),
        ({"x": {"stage": "trian"}}, "Did you mean 'train'?"),
        ({"x": {"y": {"shape": "b"}}}, "A nested field is written 'x.y'"),
        ({"shape": "b"}, "needs a field"),
        ("b 3", "batch maps each field"),
    ],
)
def test_mistakes_are_refused_at_construction(declared, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BatchGuard(declared)


def test_shapes_agree_with_jaxtyping():
    rng, passed = random.Random(0), 0
    for _ in range(500):
        patterns = [
            [rng.choice(["a", "b", "2", "_", "#a", "#3", "n=2"]) for _ in range(rng.randint(1, 3))] for _ in range(2)
        ]
        for pattern in patterns:
            pattern[: rng.random() < 0.3] = [rng.choice(["...", "*rest"])] * (rng.random() < 0.4)
        texts = [" ".join(pattern) for pattern in patterns]
        batch = [
            torch.empty([rng.randint(1, 3) for _ in range(len(pattern) + (rng.random() < 0.1))]) for pattern in patterns
        ]
        with jaxtyping.jaxtyped("context"):
            valid = all(
                isinstance(tensor, jaxtyping.Shaped[torch.Tensor, text])
                for tensor, text in zip(batch, texts, strict=True)
            )
        assert (breach({0: {"shape": texts[0]}, 1: {"shape": texts[1]}}, batch) is None) == valid, (texts, batch)
        passed += valid
    assert 50 < passed < 450


def test_by_stage_and_dataloader(anywhere):
    guard = BatchGuard({1: [{"range": [0, 2], "stage": "train"}, {"range": [0, 1], "stage": "val", "dataloader": 1}]})
    with pytest.raises(GuardError, match=r"must be in \[0, 1\]") as caught:
        trainer(guard, num_sanity_val_steps=0).fit(Model(), loader(), [loader(), loader()])
    assert (caught.value.finding.stage, caught.value.finding.step) == ("validate", 5)
    assert set(caught.value.finding.samples) == {i for i in range(8) if dataset()[i][1] == 2}


def test_the_contract_holds_after_the_transfer_hooks(anywhere):
    class Shifting(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0], batch[1] - 1]

    data = dataset(label=[21])
    data.tensors[1].add_(1)
    _, error, _ = fit(BatchGuard({1: {"range": [0, 2]}}), Shifting(), DataLoader(data, 8))
    assert "outside: 7" in str(error)
    assert error.finding.samples == (21,)


def test_the_sample_of_a_wrong_shape_is_named():
    clips = [torch.zeros(2 if index == 13 else 9) for index in range(20)]
    model = Model(step=lambda net, batch: net.weight.sum())
    _, error, _ = fit(
        BatchGuard({".": {"shape": "b t", "min_size": {"t": 4}}}), model, DataLoader(clips, 1, shuffle=True)
    )
    assert error.finding.samples == (13,)


def test_each_field_warns_once():
    _, error, warned = fit(BatchGuard({0: {"range": [0, 1]}, 1: {"dtype": "float"}}, on_fault="warn"))
    assert (error, len(warned)) == (None, 2)
