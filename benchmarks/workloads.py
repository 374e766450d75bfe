"""The jobs that are timed. Their data is random and in memory, so that loading hides none of the guard's cost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
lazy import timm
lazy from transformers import AutoModelForSequenceClassification

Batch = dict[str, Tensor]


class Task(pl.LightningModule):
    def __init__(self, net: nn.Module, loss: Callable[[Any, Batch], Tensor]) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(self.net, batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("val_loss", self.loss(self.net, batch), batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


@dataclass
class Workload:
    module: Task
    samples: list[Batch]
    batch_size: int | None
    validates: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def loader(self, steps: int) -> DataLoader[Batch]:
        indices = [index % len(self.samples) for index in range(steps * (self.batch_size or 1))]
        return DataLoader(self.samples, self.batch_size, sampler=indices)


def classify(net: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(net(batch["x"]).flatten(0, -2), batch["y"].flatten())


def mlp(batch_size: int = 32, width: int = 64, depth: int = 1, fields: int = 2) -> Workload:
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    net = nn.Sequential(nn.Linear(32, width), nn.ReLU(), *hidden, nn.Linear(width, 10))
    samples = [
        {"x": torch.randn(32), "y": torch.randint(10, ())} | {str(n): torch.randn(32) for n in range(fields - 2)}
        for _ in range(512)
    ]
    return Workload(Task(net, classify), samples, batch_size)


def transformer(batch_size: int = 4, width: int = 64, depth: int = 2, length: int = 32, words: int = 500) -> Workload:
    layer = nn.TransformerEncoderLayer(width, max(4, width // 64), 4 * width, batch_first=True)
    net = nn.Sequential(nn.Embedding(words, width), nn.TransformerEncoder(layer, depth), nn.Linear(width, words))
    samples = [{"x": torch.randint(words, (length,)), "y": torch.randint(words, (length,))} for _ in range(256)]
    return Workload(Task(net, classify), samples, batch_size)


def recurrent() -> Workload:
    def loss(net: nn.ModuleList, batch: Batch) -> Tensor:
        embedding, cell, head = net
        hidden, outputs = None, []
        for inputs in embedding(batch["x"]).unbind(1):
            hidden = cell(inputs, hidden)
            outputs.append(head(hidden))
        return F.cross_entropy(torch.stack(outputs, 2), batch["y"])

    net = nn.ModuleList([nn.Embedding(50, 32), nn.GRUCell(32, 32), nn.Linear(32, 50)])
    samples = [{"x": torch.randint(50, (48,)), "y": torch.randint(50, (48,))} for _ in range(256)]
    return Workload(Task(net, loss), samples, 16)


def graph(nodes: int = 300, width: int = 32, count: int = 32) -> Workload:
    def loss(net: nn.ModuleList, batch: Batch) -> Tensor:
        x, (source, target) = batch["x"], batch["edges"]
        for layer in net[:-1]:
            messages = layer(x)[source]
            weights = (messages * x[target]).mean(1).sigmoid()
            totals = x.new_ones(len(x)).scatter_add(0, target, weights)
            messages = messages * (weights / totals.gather(0, target))[:, None]
            x = x + torch.zeros_like(x).index_add_(0, target, messages).relu()
        return F.cross_entropy(net[-1](x)[batch["labelled"]], batch["y"])

    net = nn.ModuleList([*(nn.Linear(width, width) for _ in range(6)), nn.Linear(width, 7)])
    shapes = {"edges": (nodes, (2, 8 * nodes)), "labelled": (nodes, (100,)), "y": (7, (100,))}
    samples = [
        {"x": torch.randn(nodes, width)} | {k: torch.randint(*v) for k, v in shapes.items()} for _ in range(count)
    ]
    return Workload(Task(net, loss), samples, None)


def segmentation() -> Workload:
    def loss(net: nn.Module, batch: Batch) -> Tensor:
        scores = F.interpolate(net(batch["x"]), scale_factor=4, mode="bilinear")
        edges = F.binary_cross_entropy_with_logits(scores[:, 0], batch["edges"])
        return edges + F.cross_entropy(scores[:, 1:], batch["y"], ignore_index=255)

    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    def sample() -> Batch:
        mask = torch.randint(5, (512, 512)).masked_fill(torch.rand(512, 512) < 0.05, 255)
        return {"x": torch.rand(3, 512, 512), "y": mask, "edges": torch.rand(512, 512)}

    net = nn.Sequential(block(3, 16), block(16, 32), nn.Conv2d(32, 6, 1))
    return Workload(Task(net, loss), [sample() for _ in range(8)], 2)


def pretrained() -> Workload:
    net = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").train()
    samples = [{"x": torch.randint(1000, 30000, (32,)), "y": torch.randint(2, ())} for _ in range(64)]
    return Workload(Task(net, lambda net, batch: net(batch["x"], labels=batch["y"]).loss), samples, 4)


def compiled() -> Workload:
    workload = transformer(16, 128)
    workload.module.net = torch.compile(workload.module.net)
    return workload


def validation() -> Workload:
    workload = transformer(44)
    workload.validates = True
    return workload


def ddp() -> Workload:
    workload = transformer(16, 128)
    workload.options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    return workload


def _pinned(workload: Workload, **options: Any) -> Workload:
    """Batches that are collated and pinned ahead, so that the GPU waits for nothing but the guard."""
    batches = [{name: values.pin_memory() for name, values in batch.items()} for batch in workload.loader(3)]
    return Workload(workload.module, batches, None, options=options)


def large_transformer() -> Workload:
    return _pinned(transformer(32, 768, 12, 512, 16384), precision="bf16-mixed")


def large_compiled() -> Workload:
    workload = _pinned(transformer(40, 768, 12, 512, 16384), precision="bf16-mixed")
    for layer in workload.module.net[1].layers:
        layer.compile()
    return workload


def large_resnet() -> Workload:
    net = timm.create_model("resnet50").to(memory_format=torch.channels_last)
    samples = [{"x": torch.rand(3, 224, 224), "y": torch.randint(1000, ())} for _ in range(64)]
    return _pinned(Workload(Task(net, classify), samples, 256), precision="bf16-mixed")


def large_graph() -> Workload:
    return _pinned(graph(100_000, 256, 3))


_ANYWHERE = (mlp, transformer, recurrent, graph, segmentation, pretrained, compiled, validation, ddp)
_ON_GPU = (large_transformer, large_compiled, large_resnet, large_graph)
WORKLOADS: dict[str, Callable[[], Workload]] = {
    make.__name__: make for make in (*_ANYWHERE, *_ON_GPU * torch.cuda.is_available())
}
