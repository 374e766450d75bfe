"""What the simulated device cannot prove: `pytest -m gpu`. A test that kills the context has a process of its own."""

import os
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, classify, dataset, fit, line_of, loader, normed, run, same, script, state
from operations import OPERATIONS, invalid_call
from test_ranks import JOB, job, reports, two_nodes
from test_replay import last_finding
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_guard import Guard, GuardError, scan

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_leaves_the_context_alive_through_backward(name):
    rule, call = OPERATIONS[name][0], invalid_call(name)
    model = Model(step=lambda net, batch: call("cuda").sum() * net.weight.sum())
    _, error, _ = fit(Guard(), model)
    torch.cuda.synchronize()
    assert (type(error), error.finding.rule) == (GuardError, rule)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_a_healthy_run_is_the_same(precision, fused):
    def weights(*callbacks):
        torch.manual_seed(0)
        model = Model(normed(), optimizer=partial(torch.optim.AdamW, fused=fused))
        assert fit(list(callbacks), model, val=loader(), precision=precision)[1:] == (None, [])
        return [*state(model), torch.cuda.get_rng_state()]

    assert same(weights(), weights(Guard()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("kind", ["nan", "label"])
def test_the_sample_is_named_and_skipped(kind, precision, fused):
    model = Model(normed(), optimizer=partial(torch.optim.AdamW, fused=fused))
    runner, error, _ = fit(guard := Guard(on_fault="skip"), model, loader(**{kind: [19]}), precision=precision)
    assert (error, runner.global_step, [finding.samples for finding in guard.findings]) == (None, 5, [(19,)])
    assert all(tensor.isfinite().all() for tensor in state(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_that_the_backward_thread_computes_again(reentrant):
    def step(net, batch):
        return checkpoint(lambda x: x.gather(1, batch[1][:, None]), net(batch[0]), use_reentrant=reentrant).sum()

    finding = fit(Guard(), Model(step=step), loader(label=[19]))[1].finding
    assert (finding.rule, finding.samples) == ("index-range", (19,))


@pytest.mark.parametrize("on_host", [True, False])
def test_cudnns_ctc_gets_no_bad_label(on_host):
    def step(net, batch):
        scores, labels = net(batch[0]).expand(6, 8, 3).log_softmax(2), batch[1].clamp(min=1).int()
        if on_host:
            return F.ctc_loss(scores, labels.cpu(), [6] * 8, [1] * 8)
        return F.ctc_loss(scores, labels, torch.full_like(labels, 6), torch.ones_like(labels))

    finding = fit(Guard(), Model(step=step), loader(label=[19]))[1].finding
    assert (finding.rule, finding.samples) == ("ctc-label-range", (19,)), str(finding)


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_out_of_memory(on_fault):
    def step(net, batch):
        torch.empty(2**45 if len(batch[0]) > 8 else 1, device="cuda")
        return classify(net, batch)

    train = DataLoader(dataset(), batch_sampler=[range(8), range(30), range(6)])
    runner, error, _ = fit(guard := Guard(on_fault=on_fault), Model(step=step), train)
    assert (type(error), runner.global_step) == ((torch.OutOfMemoryError, 1), (type(None), 3))[on_fault == "skip"]
    assert [finding.rule for finding in guard.findings] == ["out-of-memory"]
    assert "Memory on cuda:0" in str(guard.findings[0])


def test_a_scan_with_a_model_on_the_gpu():
    (finding,) = scan(loader(label=[3, 19]), model=Model(normed()).cuda())
    assert (finding.rule, finding.samples) == ("class-range", (3, 19))


def test_the_doctor():
    result = run("-m", "lightning_guard", "doctor")
    assert result.returncode == 0, result.stdout
    assert all(fact in result.stdout for fact in (torch.cuda.get_device_name(), "\ncuBLAS", "\ncuDNN"))


ASSERTS = """
    import sys, torch
    from helpers import Model, classify, loader, normed, trainer
    from lightning_guard import Guard

    HOW = sys.argv[1]

    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels):
            ctx.valid = (labels < 3).all()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            torch._assert_async(ctx.valid)  # backward
            return gradient, None

    def picked(scores, labels):
        return scores.gather(1, labels[:, None]).sum()  # compiled

    def step(net, batch):
        scores = net(batch[0])
        if HOW == "backward":
            return Backward.apply(scores, batch[1]).sum()
        if HOW == "compiled":
            return torch.compile(picked)(scores, batch[1])
        torch._assert_async((batch[1] < 3).all())  # forward
        return scores.sum()

    data = loader(label=[20], **{"pin_memory": True, "num_workers": 2} if HOW == "pinned" else {})
    options = {"ddp": {"strategy": "ddp"}, "scaler": {"precision": "16-mixed"}}.get(HOW, {})
    runner = trainer(*[Guard()] * (HOW != "supervised"), accelerator="cuda", devices=1, **options)
    getattr(runner, "validate" if HOW == "validate" else "fit")(Model(normed(), step), data)
"""


@pytest.mark.parametrize(
    "how", ["forward", "backward", "compiled", "pinned", "ddp", "scaler", "validate", "supervised"]
)
def test_a_real_assert_is_replayed_to_its_line(how):
    supervisor = ["-m", "lightning_guard", "run", "--", sys.executable] * (how == "supervised")
    result = run(*supervisor, script(ASSERTS), how)
    assert result.returncode == 1, result.stderr
    told = last_finding(result)
    assert line_of(how if how in ("backward", "compiled") else "forward", "train.py") in told, result.stderr
    assert "Replay: data or code." in told, told
    assert "Sample: 20" in told, told
    assert "lightning-guard replay" in told.splitlines()[-1], told


def test_a_replay_on_the_gpu_gives_the_same_loss_bit_for_bit():
    def step(net, batch):
        losses.append((loss := classify(net, batch)).item())
        if len(losses) == 3 and os.getpid() == parent:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`")
        return loss

    losses, parent = [], os.getpid()
    finding = fit(Guard(), Model(normed(), step))[1].finding
    assert "Replay: transient." in str(finding)
    assert run("-m", "lightning_guard", "replay", finding.capsule).stdout.splitlines()[-1] == f"Loss: {losses[2]!r}"


def test_cuda_graphs_still_train():
    model = Model(step=torch.compile(classify, mode="reduce-overhead"))
    before = state(model)
    runner, error, warned = fit(Guard(), model, max_epochs=3)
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

    assert fit(Guard(), Model(nn.ModuleList([nn.Embedding(3, 5), normed()]), step))[1] is None
    assert waits == []


SHARDED = ["label strategy=fsdp", "label sharded"]


@pytest.mark.parametrize("options", ["label", "label precision=16-mixed", "nan log sync_batchnorm", *SHARDED])
def test_a_fault_on_one_nccl_rank_is_one_message(options):
    agents = two_nodes(f"{options} accelerator=cuda trail")
    errors = "".join(agent.stderr for agent in agents)
    assert all(agent.returncode for agent in agents), errors
    assert errors.count("lightning_guard: ") == 1 + (options in SHARDED), errors
    assert "Sample: 37\n" in errors, errors
    first, second = reports()
    assert first["finite"] and second["finite"]
    assert second["weights"] == second["before"]
    assert first["weights"] == (first if options in SHARDED else second)["before"]


@pytest.mark.parametrize("options", ["nan precision=16-mixed", "label sync_batchnorm accumulate=2", *SHARDED])
def test_nccl_ranks_skip_the_same_step(options):
    agents = two_nodes(f"{options} accelerator=cuda on_fault=skip")
    assert not any(agent.returncode for agent in agents), [agent.stderr for agent in agents]
    first, second = reports()
    assert first["finite"] and second["finite"]
    assert first["step"] == second["step"] == (4 if "accumulate" in options else 8)
    assert options in SHARDED or first["weights"] == second["weights"]


def test_a_real_assert_on_one_nccl_rank():
    first, second = two_nodes("assert accelerator=cuda")
    assert first.returncode and second.returncode
    assert "device-error at train epoch 0, step 2, rank 1" in second.stderr, second.stderr
    assert "lightning-guard replay" in second.stderr


def test_a_stall_under_nccl_names_its_line():
    errors = "".join(agent.stderr for agent in two_nodes("alone step timeout=10 accelerator=cuda"))
    assert f"{line_of('alone', JOB)} in training_step\n" in errors, errors


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_fault_on_one_of_two_gpus():
    result = job("label accelerator=cuda")
    assert (result.returncode != 0, result.messages, "Sample: 37\n" in result.stderr) == (True, 1, True), result.stderr
