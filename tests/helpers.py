import inspect
import os
import subprocess
import sys
import textwrap
import warnings
from functools import partial
from pathlib import Path

import lightning.pytorch
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GuardWarning

TESTS = Path(__file__).parent
ROOT = TESTS.parent
NAMESPACES = {"pytorch_lightning": pl, "lightning.pytorch": lightning.pytorch}
TORCHSCRIPT = hasattr(torch.jit, "script")
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def classify(net, batch):
    x, y = batch
    return F.cross_entropy(net(x), y)  # classify


class Steps:
    """Every stage computes `step(net, batch)`."""

    def __init__(self, net=None, step=classify, optimizer=None):
        super().__init__()
        self.net, self.step = nn.Linear(5, 3) if net is None else net, step
        self.optimizer = optimizer or partial(torch.optim.SGD, lr=0.05, momentum=0.5)

    def training_step(self, batch, batch_idx):
        loss = self.step(self.net, batch)
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.step(self.net, batch), batch_size=1)

    def test_step(self, batch, batch_idx):
        return self.step(self.net, batch)

    def predict_step(self, batch, batch_idx):
        return self.step(self.net, batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Model(Steps, pl.LightningModule):
    pass


class UnifiedModel(Steps, lightning.pytorch.LightningModule):
    pass


MODELS = {"pytorch_lightning": Model, "lightning.pytorch": UnifiedModel}


def normed():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def dataset(count=40, nan=(), label=()):
    """Five features and one of three classes. The samples in `nan` hold NaN, and those in `label` class 7."""
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(count, 5, generator=generator), torch.randint(3, (count,), generator=generator)
    x[list(nan), 2], y[list(label)] = torch.nan, 7
    return TensorDataset(x, y)


def loader(count=40, nan=(), label=(), batch_size=8, **options):
    return DataLoader(dataset(count, nan, label), batch_size, **options)


def trainer(*callbacks, namespace="pytorch_lightning", **options):
    return NAMESPACES[namespace].Trainer(callbacks=list(callbacks), **QUIET | options)


def fit(guard, model=None, train=None, val=None, **options):
    """Returns the Trainer, the exception if there was one, and the guard's warnings."""
    run, error = trainer(*(guard if isinstance(guard, list) else [guard]), **options), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run.fit(Model() if model is None else model, loader() if train is None else train, val)
        except Exception as raised:
            error = raised
    return run, error, [str(each.message) for each in caught if each.category is GuardWarning]


def state(module):
    return [tensor.detach().clone() for tensor in module.state_dict().values()]


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second, strict=True))


def is_finite(module):
    return all(tensor.isfinite().all() for tensor in state(module))


def line_of(marker, source=None):
    """`file.py:LINE` of the line that ends in `# marker`, in the caller's file unless another is given."""
    file = Path(source or inspect.stack()[1].filename)
    (number,) = [n for n, line in enumerate(file.read_text().splitlines(), 1) if line.endswith(f"# {marker}")]
    return f"{file.name}:{number}"


def environment(**variables):
    """For a process that can import the tests' modules."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}


def run(*command, timeout=240, stdin=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, command)],
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        start_new_session=True,
    )


def script(text, name="train.py"):
    Path(name).write_text(textwrap.dedent(text))
    return name
