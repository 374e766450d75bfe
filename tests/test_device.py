"""The deferred path, on the simulated device."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import TORCHSCRIPT, Model, classify, dataset, fit, loader, run, script, trainer
from operations import OPERATIONS, invalid_call
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchmetrics import SumMetric

from lightning_guard import Guard, GuardError, ReplayGuard


def test_the_device_acts_as_cuda_does(device):
    picked = torch.ones(3)[torch.tensor([5])]
    for _ in range(2):
        with pytest.raises(torch.AcceleratorError):
            picked.item()


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_operation_asserts_in_forward_or_backward(name, request):
    rule, call = OPERATIONS[name][0], invalid_call(name)
    model = Model(step=lambda net, batch: call("cpu").sum() * net.weight.sum())
    on_host = fit(Guard(), model)[1].finding
    device = request.getfixturevalue("device")
    _, error, _ = fit(Guard(), model)
    assert isinstance(error, GuardError)
    assert not device.dead
    assert (error.finding.rule, error.finding.problem, error.finding.where) == (rule, on_host.problem, on_host.where)


def test_waits(device):
    class Phased(Model):
        def training_step(self, batch, batch_idx):
            device.phase = "forward", batch_idx
            hidden = self.net[0](batch[1]).gather(1, batch[1][:, None].expand(8, 5))[torch.arange(8)]
            scores = self.net[1](hidden)
            loss = F.cross_entropy(scores, batch[1]) + F.binary_cross_entropy_with_logits(scores, torch.ones(8, 3))
            device.phase = "batch", batch_idx
            return loss

        def on_before_optimizer_step(self, optimizer):
            device.phase = "update", device.phase[1]

    net = nn.ModuleList([nn.Embedding(3, 5), nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))])
    assert fit(Guard(), Phased(net), loader(64), accumulate_grad_batches=2)[1:] == (None, [])
    # The weights themselves are read after the first update and at the end of the epoch.
    waits = [phase for phase in device.waits if phase and 2 <= phase[1] <= 6]
    assert waits == [("batch", 2), ("batch", 3), ("update", 3), ("batch", 4), ("batch", 5), ("update", 5), ("batch", 6)]


def test_an_expanded_index_is_not_made_whole(device):
    saved = []

    def step(net, batch):
        picked = net(batch[0]).gather(1, batch[1][:, None].expand(8, 1000))
        saved.append(picked.grad_fn._saved_index.untyped_storage().nbytes())
        return picked.mean()

    assert fit(Guard(), Model(step=step))[1:] == (None, [])
    assert set(saved) == {8 * 8}


def test_a_stand_in_reaches_no_metric_log_or_prediction(device):
    class Scoring(Model):
        def validation_step(self, batch, batch_idx):
            self.total.update(loss := classify(self.net, batch))
            self.log("loss", loss)

    model = Scoring()
    model.total = SumMetric()
    with pytest.raises(GuardError):
        (runner := trainer(Guard(on_fault="warn"))).validate(model, loader(label=[3]))
    assert (model.total.update_count, runner.callback_metrics) == (0, {})
    with pytest.raises(GuardError):
        (runner := trainer(Guard(on_fault="warn"))).predict(model, loader(label=[11]))
    assert len(runner.predict_loop.predictions) == 1


def test_a_dead_device_does_not_bury_the_error_under_teardowns(device):
    _, error, _ = fit(ReplayGuard(time_limit=0), train=loader(label=[20]))
    assert type(error) is torch.AcceleratorError
    assert error.__context__ is None
    assert error.finding.rule == "device-error"


@pytest.mark.parametrize("dies", [False, True])
def test_batches_that_may_be_pinned_are_never_freed_beside_a_dead_device(dies, device):
    loaded = []

    def collate(samples):
        batch = default_collate(samples)
        loaded.append(weakref.ref(batch[0]))
        return batch

    fit(ReplayGuard(time_limit=0), train=loader(label=[28] * dies, collate_fn=collate))
    gc.collect()
    assert [number for number, batch in enumerate(loaded) if batch() is not None] == [2, 3] * dies


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_out_of_memory(on_fault, text):
    kind = torch.OutOfMemoryError if "out of" in text else RuntimeError

    def step(net, batch):
        if len(batch[0]) > 8:
            raise kind(text)
        return classify(net, batch)

    guard, train = (
        Guard(on_fault=on_fault),
        DataLoader(dataset(), batch_sampler=[range(4), range(8), range(30), range(6)]),
    )
    runner, error, _ = fit(guard, Model(step=step), train)
    (finding,) = guard.findings
    assert (type(error), runner.global_step) == ((kind, 2) if on_fault == "raise" else (type(None), 4))
    assert finding.rule == "out-of-memory"
    assert "This batch: 840 B, 0: float32[30, 5]" in str(finding)
    assert "The largest that passed: 224 B, 0: float32[8, 5]" in str(finding)
    assert " free of " in str(finding)


COMPILED = """
    import sys, torch
    from helpers import *
    from lightning_guard import Guard

    def pick(x, index):
        return x.gather(1, index[:, None]).sum() + torch.nn.functional.embedding(index, x.T).sum()

    compiled = torch.compile(pick)
    if sys.argv[1] == "guarded":
        import device
        with device.Device():
            assert fit(Guard(), Model(step=lambda net, batch: compiled(net(batch[0]), batch[1])))[1:] == (None, [])
    else:
        from torch._dynamo.utils import counters
        try:
            compiled(torch.randn(8, 3, requires_grad=True) * 1, torch.full((8,), 7))
        except RuntimeError as error:
            print("refused", "out of bounds" in str(error), counters["inductor"]["fxgraph_cache_hit"] > 0)
"""


def test_nothing_of_the_guard_gets_into_inductors_cache(tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    guarded = run(script(COMPILED), "guarded", **cache)
    assert guarded.returncode == 0, guarded.stderr
    assert run("train.py", "plain", **cache).stdout == "refused True True\n"


@pytest.mark.parametrize("traced", [False, True][: 1 + TORCHSCRIPT])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_exported_in_mid_run_holds_nothing_of_the_guard(traced, on_cpu):
    def export(net, x):
        return torch.jit.trace(net, x).code if traced else str(torch.export.export(net, (x,)).graph)

    table, ids, exported = nn.Embedding(3, 2), torch.tensor([0, 2]), []

    def step(net, batch):
        exported.append(export(table, ids))
        return classify(net, batch)

    assert fit(Guard(), Model(step=step), loader(8))[1:] == (None, [])
    assert exported == [export(table, ids)]
