"""A job on several ranks: `python ranks_job.py SCENARIO [OPTION ...]`. Each rank leaves rankN.json."""

import json
import signal
import sys
import time
from pathlib import Path

import device
import pytorch_lightning as pl
import torch
from helpers import Model, classify, dataset, normed, trainer
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_guard import CompileGuard, Guard, RankGuard, _torch


class Unreadable(Dataset):
    data = dataset(64)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 37:
            raise OSError("cut short")
        return self.data[index]


class Uneven(IterableDataset):
    def __iter__(self):
        return iter(dataset(16 + 8 * torch.distributed.get_rank()))


class Reshaping(nn.Module):
    """DDP's graph splitter fails on it with "'int' object has no attribute 'meta'"."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))

    def forward(self, x):
        batch, frames, width = x.shape
        return self.layers(x.reshape(batch * frames, width)).reshape(batch, frames, width)


class StochasticDepth(nn.Module):
    """At two different rates it brings a symbolic float into the graph, which the splitter has to pass on."""

    def __init__(self, rate):
        super().__init__()
        self.rate, self.layers = rate, nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))

    def forward(self, x):
        keep = 1 - self.rate
        hidden = self.layers(x)
        return x + hidden * torch.empty(len(x), 1, 1, device=x.device).bernoulli_(keep).div_(keep)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(StochasticDepth, (0.1, 0.2)))

    def forward(self, x):
        for block in self.blocks:
            torch._dynamo.graph_break()
            x = block(x)
        return x


class Job(Model):
    def __init__(self, scenario, options):
        super().__init__(normed())
        self.scenario, self.options, self.report = scenario, options, {"calls": 0, "compiled": 0}
        if scenario == "unused":
            self.spare = nn.Linear(1, 1)
        if scenario in ("reshaping", "deep", "tiny"):
            self.net = {"reshaping": Reshaping, "deep": Deep, "tiny": lambda: nn.Linear(512, 4)}[scenario]()

    def configure_model(self):
        if "sharded" in self.options:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        if self.scenario in ("reshaping", "deep", "tiny"):
            self.net = torch.compile(self.net, dynamic=self.scenario == "reshaping" or None, backend=self.backend)

    def backend(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("inductor" if self.scenario == "deep" else "aot_eager")(graph, inputs)

        def counted(*args):
            self.report["compiled"] += 1
            return compiled(*args)

        return counted

    def train_dataloader(self):
        bad = {"label": {"label": [37]}, "nan": {"nan": [37]}, "everywhere": {"label": range(64)}}.get(
            self.scenario, {}
        )
        if self.scenario == "lengths":
            return DataLoader(dataset(32 + 16 * self.global_rank), 4, sampler=range(32 + 16 * self.global_rank))
        return DataLoader(
            {"unreadable": Unreadable, "uneven": Uneven}.get(self.scenario, lambda: dataset(64, **bad))(), 4
        )

    def on_train_start(self):
        self.report["collectives"] = -torch.distributed.group.WORLD._get_sequence_number_for_group()

    def on_train_batch_start(self, batch, batch_idx):
        self.report |= {"began": time.time(), "before": self.weights()}
        if "trail" in self.options:  # A rank that waits in NCCL is ended without an exception.
            self.leave_report()

    def training_step(self, batch, batch_idx):
        self.report["calls"] += 1
        if self.scenario in ("reshaping", "deep", "tiny"):
            return self.net(torch.randn(4, 3 + batch_idx % 2, 512, device=self.device)).square().mean()
        if "gather" in self.options:
            torch.distributed.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
        loss = classify(self.net, batch)
        if self.scenario == "assert":
            torch._assert_async(torch.tensor((self.global_rank, batch_idx) != (1, 2), device=self.device))
        if self.scenario == "abort" and batch_idx == 2 and (self.global_rank or "all" in self.options):
            device.faulty_kernel(loss)
            device.terminate()
        if "reduce" in self.options:
            torch.distributed.all_reduce(torch.ones(1))
        if self.scenario == "alone" and self.global_rank == 0:
            self.log("loss", loss, sync_dist=True, on_step="epoch" not in self.options, on_epoch=True)  # alone
        elif self.scenario == "keys":
            self.log(f"loss_{self.global_rank}", loss, sync_dist=True, on_step=False, on_epoch=True)  # keys
        elif self.scenario == "sleep" and (self.global_rank, batch_idx) == (1, 2):
            time.sleep(9)  # sleep
        elif self.scenario not in ("alone", "uneven", "lengths"):
            self.log(
                "loss", loss, sync_dist=True, on_step=True, on_epoch=True, reduce_fx="mean"
            ) if "log" in self.options else None
        return loss

    def val_dataloader(self):
        return DataLoader(dataset(8, label=[1]), 4)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", classify(self.net, batch), sync_dist=True)

    def weights(self):
        return [_torch.dense_part(parameter).double().sum().item() for parameter in self.parameters()]

    def on_train_end(self):
        self.report["collectives"] += torch.distributed.group.WORLD._get_sequence_number_for_group()
        self.leave_report()

    def leave_report(self, error=None):
        self.report |= {
            "weights": self.weights(),
            "finite": all(bool(_torch.dense_part(tensor).isfinite().all()) for tensor in self.state_dict().values()),
            "keys": list(self.state_dict()),
            "step": self.global_step,
            "error": error and [base.__name__ for base in type(error).__mro__],
            "logged": {name: value.item() for name, value in self.trainer.callback_metrics.items()}
            if not error
            else {},
        }
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(self.report))


class Witness(pl.Callback):
    def on_exception(self, trainer, pl_module, exception):
        if "sigterm" in pl_module.options and trainer.is_global_zero:
            time.sleep(1)
            signal.raise_signal(signal.SIGTERM)
        if pl_module.scenario not in ("assert", "abort"):
            pl_module.leave_report(exception)


def main(scenario, *options):
    given = dict(option.split("=") for option in options if "=" in option)
    guard = Guard(on_fault=given.get("on_fault", "raise"))
    callbacks = [guard, Witness()] if "plain" not in options else []
    callbacks += [RankGuard(float(given["timeout"]))] if "timeout" in given else []
    callbacks += [CompileGuard(given["compile"])] if "compile" in given else []
    if "patience" in given:
        sys.modules["lightning_guard.ranks.monitor"].DEFAULT_TIMEOUT = float(given["patience"])
    if "device" in options:
        device.Device().__enter__()
    scaler = [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))]
    torch.manual_seed(0)
    runner = trainer(
        *callbacks,
        strategy=pl.strategies.ModelParallelStrategy(2, 1) if "sharded" in options else given.get("strategy", "ddp"),
        accelerator=given.get("accelerator", "cpu"),
        precision=given.get("precision"),
        sync_batchnorm="sync_batchnorm" in options,
        devices=int(given.get("devices", 2)),
        num_nodes=int(given.get("nodes", 1)),
        accumulate_grad_batches=int(given.get("accumulate", 1)),
        plugins=scaler if "scaler" in options else None,
        use_distributed_sampler=scenario != "lengths",
        limit_val_batches=int("validate" in options),
    )
    try:
        runner.fit(Job(scenario, options))
    finally:
        if runner.is_global_zero:
            Path("findings.json").write_text(json.dumps([finding.as_dict() for finding in guard.findings]))
    assert torch._dynamo.config.optimize_ddp is True


if __name__ == "__main__":
    main(*sys.argv[1:])
