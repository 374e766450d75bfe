"""A user's LightningCLI project: `python segmentation.py fit --config ...`. NAMESPACE picks the package."""

import importlib
import os

import torch
from torch.utils.data import DataLoader

pl = importlib.import_module(os.environ.get("NAMESPACE", "pytorch_lightning"))


class Segmenter(pl.LightningModule):
    def __init__(self, compiled: bool = False):
        super().__init__()
        self.net = torch.nn.Conv2d(3, 21, 1)
        if compiled:
            self.net.compile(backend="aot_eager")

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch["image"]), batch["label"], ignore_index=255)

    def on_train_end(self):
        print(f"trained {self.global_step} steps")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Data(pl.LightningDataModule):
    def __init__(self, label: int = 255):
        super().__init__()
        self.items = [{"image": torch.rand(3, 4, 4), "label": torch.randint(21, (4, 4))} for _ in range(16)]
        self.items[9]["label"][0, 0] = label

    def train_dataloader(self):
        print("loading")
        return DataLoader(self.items, 4)


if __name__ == "__main__":
    quiet = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False}
    importlib.import_module(f"{pl.__name__}.cli").LightningCLI(Segmenter, Data, trainer_defaults=quiet)
