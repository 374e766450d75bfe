"""`lightning-guard demo`: a classifier of scikit-learn's handwritten digits, with one label spoiled."""

import logging
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_guard import Guard
from lightning_guard.replay import capsule, verdicts

SPOILED, TRAINING = 1234, 1400


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 36, 10)
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def test_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def _trainer(guard: Guard) -> pl.Trainer:
    pl.seed_everything(0, verbose=False)
    return pl.Trainer(
        callbacks=[guard],
        accelerator="cpu",
        max_epochs=12,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def main() -> None:
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    train = DataLoader(TensorDataset(images[:TRAINING], labels[:TRAINING]), 32, shuffle=True)
    test = DataLoader(TensorDataset(images[TRAINING:], labels[TRAINING:]), 128)

    print(f"1. Training on {TRAINING} digits. One label has been changed from {labels[SPOILED]} to 10.\n")
    labels[SPOILED] = 10
    guard = Guard()
    try:
        _trainer(guard).fit(Classifier(), train)
    except IndexError as error:
        print(f"PyTorch says: {error}\n")
    (finding,) = guard.findings
    print(finding)

    if finding.capsule is not None:
        print(f"\n2. In a fresh process: {capsule.command(Path(finding.capsule))}\n")
        print(verdicts.replay(Path(finding.capsule)))

    print(f"\n3. Mending sample {finding.samples[0]} and training again.\n")
    for index in finding.samples:
        labels[index] = int(digits.target[index])
    guard = Guard()
    trainer, model = _trainer(guard), Classifier()
    trainer.fit(model, train)
    (result,) = trainer.test(model, test, verbose=False)
    print(
        f"Accuracy on {len(labels) - TRAINING} held-out digits: "
        f"{result['accuracy']:.1%}, with {len(guard.findings)} findings."
    )
