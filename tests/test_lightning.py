"""The guard beside Lightning's own features."""

import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import Model, classify, dataset, fit, line_of, loader, normed, run, same, state, trainer
from pytorch_lightning.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    RichProgressBar,
    SpikeDetection,
    StochasticWeightAveraging,
    TQDMProgressBar,
)
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_guard import Guard, GuardError

FEATURES = {
    **{name: lambda name=name: {"precision": name} for name in ("64-true", "bf16-mixed", "bf16-true", "16-true")},
    "fast_dev_run": lambda: {"fast_dev_run": 3},
    "overfit_batches": lambda: {"overfit_batches": 3},
    "clipping": lambda: {"gradient_clip_val": 0.1},
    "validation in mid-window": lambda: {"val_check_interval": 1, "accumulate_grad_batches": 3},
    "reloading": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "no inference mode": lambda: {"inference_mode": False},
    "barebones": lambda: {"barebones": True},
    "anomaly detection": lambda: {"detect_anomaly": True},
    **{f"{name} profiler": lambda name=name: {"profiler": name} for name in ("simple", "advanced", "pytorch")},
    "early stopping": lambda: {"callbacks": [EarlyStopping("val_loss", patience=1, min_delta=9)]},
    "weight averaging": lambda: {"callbacks": [StochasticWeightAveraging(0.01, swa_epoch_start=1)]},
    "accumulation schedule": lambda: {"callbacks": [GradientAccumulationScheduler({1: 2})]},
    "spike detection": lambda: {"callbacks": [SpikeDetection(window=50, warmup=50)]},
    "tqdm": lambda: {"callbacks": [TQDMProgressBar()], "enable_progress_bar": True},
    "rich": lambda: {"callbacks": [RichProgressBar()], "enable_progress_bar": True},
    "summary": lambda: {"enable_model_summary": True},
    "logger": lambda: {"logger": pl.loggers.CSVLogger("."), "log_every_n_steps": 1},
}


def trained(feature, guards, train):
    torch.manual_seed(0)
    options, model = FEATURES[feature](), Model(normed())
    model.forward, model.example_input_array = model.net.forward, torch.ones(2, 5)
    callbacks = [*guards, *options.pop("callbacks", [])]
    outcome = fit(callbacks, model, train, loader(), **{"max_epochs": 3} | options)
    outcome[0].profiler.teardown("fit")  # After an exception Lightning leaves it running, and a second one crashes.
    return model, *outcome


@pytest.mark.parametrize("feature", FEATURES)
def test_a_healthy_run_is_the_same(feature):
    plain, expected, *_ = trained(feature, [], loader())
    guarded, runner, error, warned = trained(feature, [Guard()], loader())
    assert (error, warned, runner.global_step) == (None, [], expected.global_step)
    assert same(state(plain), state(guarded))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("kind", ["nan", "label"])
def test_a_fault_is_still_explained(feature, kind):
    model, _, error, _ = trained(feature, [Guard()], loader(**{kind: [19]}))
    assert error.finding.samples == (19,)
    assert all(tensor.isfinite().all() for tensor in state(model))


def test_checkpoints_go_both_ways_and_resume_to_the_same_weights():
    def resumed(first, second):
        torch.manual_seed(0)
        saver = ModelCheckpoint(f"{len(first)}{len(second)}")
        trainer(saver, *first, enable_checkpointing=True).fit(Model(), loader())
        assert b"guard" not in Path(saver.best_model_path).read_bytes().lower().replace(os.getcwd().encode(), b"")
        trainer(*second, max_epochs=2).fit(model := Model(), loader(), ckpt_path=saver.best_model_path)
        return state(model)

    plain = resumed([], [])
    assert same(plain, resumed([Guard()], []))
    assert same(plain, resumed([], [Guard()]))


class Tunable(Model):
    def __init__(self):
        super().__init__()
        self.batch_size, self.lr = 2, 0.1

    def train_dataloader(self):
        return loader(200, batch_size=self.batch_size)

    val_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > 20:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return self.net(batch[0]).exp().square().mean() + self.net(batch[0]).neg().exp().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_the_tuner_provokes_errors_in_peace(on_fault):
    def tuned(*callbacks):
        torch.manual_seed(0)
        model, runner = Tunable(), trainer(*callbacks, limit_val_batches=0)
        size = Tuner(runner).scale_batch_size(model)
        rate = Tuner(runner).lr_find(model, max_lr=1e9, num_training=30, early_stop_threshold=None).results["lr"]
        model.lr = 0.01
        runner.fit(model)
        return size, rate, [tensor.tolist() for tensor in state(model)]

    assert tuned(guard := Guard(on_fault=on_fault)) == tuned()
    assert guard.findings == []
    assert not Path("guard").exists()


class Drawing(Model):
    def training_step(self, dataloader_iter):
        batches = (next(dataloader_iter)[0] for _ in range(2))
        return sum(classify(self.net, [field.to(self.device) for field in batch]) for batch in batches)


def test_a_step_that_draws_its_own_batches(anywhere):
    assert fit(Guard(), Drawing(), loader(48))[1:] == (None, [])
    _, error, _ = fit(Guard(), model := Drawing(), loader(48, nan=[20]))
    assert error.finding.rule == "nonfinite-gradient"
    assert all(tensor.isfinite().all() for tensor in state(model))
    _, error, _ = fit(Guard(), Drawing(), loader(48, label=[20]))
    assert error.finding.location.endswith(line_of("classify", Path(__file__).with_name("helpers.py")))


class Data(pl.LightningDataModule):
    def collate(self, samples):  # As a method, it takes the Trainer along into each worker.
        return torch.utils.data.default_collate(samples)

    def train_dataloader(self):
        return DataLoader(
            dataset(label=[27]), 8, num_workers=1, multiprocessing_context="spawn", collate_fn=self.collate
        )


def test_spawned_workers():
    assert fit(Guard(), train=Data())[1].finding.samples == (27,)


def test_ctrl_c_is_no_fault():
    def interrupted(net, batch):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        trainer(guard := Guard()).fit(Model(step=interrupted), loader())
    signal.signal(signal.SIGINT, handler)
    assert guard.findings == []
    assert not Path("guard").exists()


def test_a_trainer_inside_another():
    inner = Guard(on_fault="skip")

    class Probing(pl.Callback):
        def on_train_batch_end(self, *_):
            assert fit(inner, train=loader(label=[3]))[1] is None

    _, error, _ = fit([outer := Guard(), Probing()], train=loader(label=[20]))
    assert [finding.samples for finding in outer.findings] == [error.finding.samples] == [(20,)]
    assert [finding.samples for finding in inner.findings] == [(3,), (3,)]


def test_fit_then_test_then_fit_again():
    runner, model = trainer(guard := Guard()), Model()
    runner.fit(model, loader())
    with pytest.raises(IndexError):
        runner.test(model, loader(label=[9]))
    runner.fit_loop.max_epochs = 2
    with pytest.raises(GuardError):
        runner.fit(model, loader(nan=[4]))
    assert [(finding.stage, finding.samples) for finding in guard.findings] == [("test", (9,)), ("train", (4,))]


@pytest.mark.parametrize("how", ["whole", "child"])
def test_no_graph_break_and_no_recompilation(how, anywhere):
    def graphs(*callbacks):
        seen = []

        def backend(graph, _):
            seen.append([str(node.target) for node in graph.graph.nodes])
            return graph

        torch.manual_seed(0)
        torch.compiler.reset()
        model = Model(normed())
        model.log = lambda *_, **__: None  # Dynamo cannot trace it.
        if how == "whole":
            model = torch.compile(model, backend=backend)
        else:
            model.step = torch.compile(classify, backend=backend)
        trainer(*callbacks, max_epochs=2).fit(model, loader(44), loader())
        return seen

    assert graphs(Guard()) == graphs() != []


def test_a_strategy_that_hides_its_gradients_is_told_once(capsys):
    class DeepSpeedLike(pl.strategies.SingleDeviceStrategy):
        pass

    assert fit(Guard(), strategy=DeepSpeedLike(), max_epochs=2)[1:] == (None, [])
    assert capsys.readouterr().err.count("hides the gradients") == 1


def test_only_pytorch_lightning_is_needed():
    code = "import sys; sys.modules['lightning'] = None; import lightning_guard as g; print(len(g.Guard.__mro__))"
    assert run("-c", code).stdout == "4\n"
