"""What the simulated device cannot prove: `pytest -m gpu`. A test that kills the context has a process of its own."""

import warnings

import pytest
import torch
from helpers import Model, classify, fit, line_of, loader, normed, run, same, script, state
from operations import OPERATIONS, invalid_call
from test_ranks import job
from torch import nn

from lightning_guard import Guard, GuardError

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
GPU = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_leaves_the_context_alive_through_backward(name):
    rule, call = OPERATIONS[name][0], invalid_call(name)
    model = Model(step=lambda net, batch: call("cuda").sum() * net.weight.sum())
    _, error, _ = fit(Guard(), model, **GPU)
    torch.cuda.synchronize()
    assert (type(error), error.finding.rule) == (GuardError, rule)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_healthy_run_is_the_same(precision):
    def weights(*callbacks):
        torch.manual_seed(0)
        model = Model(normed())
        assert fit(list(callbacks), model, val=loader(), precision=precision, **GPU)[1:] == (None, [])
        return state(model)

    assert same(weights(), weights(Guard()))


@pytest.mark.parametrize("kind", ["nan", "label"])
def test_the_sample_is_named(kind):
    assert fit(Guard(), Model(normed()), loader(**{kind: [19]}), **GPU)[1].finding.samples == (19,)


def test_a_real_assert_from_an_unwatched_kernel_is_replayed_to_its_line():
    train = """
        import torch
        from helpers import Model, classify, loader, trainer
        from lightning_guard import Guard

        def step(net, batch):
            torch._assert_async((batch[1] < 3).all())  # assert
            return net(batch[0]).sum()

        trainer(Guard(), accelerator="cuda", devices=1).fit(Model(step=step), loader(label=[20]))
    """
    told = run(script(train)).stderr.rpartition("lightning_guard: ")[2]
    assert f"{line_of('assert', 'train.py')} in step" in told
    assert "Replay: data or code." in told
    assert "Sample: 20" in told


def test_cuda_graphs_still_train():
    model = Model(step=torch.compile(classify, mode="reduce-overhead"))
    before = state(model)
    runner, error, warned = fit(Guard(), model, max_epochs=3, **GPU)
    assert (error, warned, runner.global_step) == (None, [], 15)
    assert not same(before, state(model.cpu()))


def test_no_wait_in_the_forward_pass():
    waits = []

    def step(net, batch):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            hidden = net[0](batch[1]).gather(1, batch[1][:, None].expand(8, 5))[batch[1]]
            loss = classify(net[1], [hidden, batch[1]])
            torch.cuda.set_sync_debug_mode("default")
        waits.extend(str(each.message) for each in caught if "called a synchronizing" in str(each.message))
        return loss

    assert fit(Guard(), Model(nn.ModuleList([nn.Embedding(3, 5), normed()]), step), **GPU)[1] is None
    assert waits == []


@two_gpus
@pytest.mark.parametrize("options", ["label", "nan log sync_batchnorm", "label strategy=fsdp", "nan strategy=fsdp"])
def test_a_fault_on_one_gpu_is_one_message(options):
    result = job(f"{options} accelerator=cuda")
    assert (result.returncode != 0, result.messages) == (True, 1), result.stderr
    assert "nan strategy=fsdp" in options or "Sample: 37\n" in result.stderr


@two_gpus
@pytest.mark.parametrize("options", ["nan", "label sync_batchnorm", "label strategy=fsdp"])
def test_skipping_on_two_gpus(options):
    result = job(f"{options} accelerator=cuda on_fault=skip")
    assert result.returncode == 0, result.stderr
    assert all(rank["finite"] and rank["step"] == 8 for rank in result.ranks)
