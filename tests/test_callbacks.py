"""The public surface: each callback alone and together, in both namespaces and every stage."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    MODELS,
    NAMESPACES,
    Model,
    classify,
    fit,
    is_finite,
    line_of,
    loader,
    normed,
    run,
    same,
    state,
    trainer,
)
from torch import nn

import lightning_guard
from lightning_guard import BatchGuard, DataGuard, Guard, GuardError, IndexGuard, LossGuard, ReplayGuard
from lightning_guard.inspector import rerun

PARTS = [getattr(lightning_guard, name) for name in lightning_guard.__all__ if name.endswith("Guard")]


def pick(net, batch):
    return net(batch[0]).gather(1, batch[1][:, None]).mean()  # pick


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("stage", ["sanity check", "train", "validate", "test", "predict"])
@pytest.mark.parametrize(
    ("make", "step", "rule"),
    [
        (Guard, classify, "class-range"),
        (LossGuard, classify, "class-range"),
        (IndexGuard, pick, "index-range"),
        (lambda: BatchGuard({1: {"range": [0, 2]}}), classify, "contract"),
    ],
)
def test_every_stage(namespace, stage, make, step, rule, anywhere):
    guard, model, bad = make(), MODELS[namespace](step=step), loader(label=[11])
    runner = trainer(guard, namespace=namespace)
    with pytest.raises((IndexError, RuntimeError)) as caught:
        if stage in ("sanity check", "train"):
            runner.fit(model, *((bad, loader()) if stage == "train" else (loader(), bad)))
        else:
            getattr(runner, stage)(model, bad)
    (finding,) = guard.findings
    assert caught.value.finding is finding
    assert (finding.rule, finding.severity, finding.stage, finding.samples, finding.rank) == (
        rule,
        "error",
        stage,
        (11,),
        0,
    )
    assert finding.step == (stage == "train")
    assert rule == "contract" or finding.location.endswith(
        line_of("pick") if step is pick else line_of("classify", classify.__code__.co_filename)
    )


@pytest.mark.parametrize("part", PARTS)
def test_each_callback_alone_leaves_a_healthy_run_as_it_was(part, tmp_path):
    def weights(*callbacks):
        torch.manual_seed(0)
        model = Model(normed())
        runner, error, warned = fit(list(callbacks), model, loader(shuffle=True), loader(), max_epochs=2)
        assert (error, warned) == (None, [])
        owners = (
            runner,
            runner.strategy,
            runner.precision_plugin,
            runner.fit_loop.epoch_loop.automatic_optimization,
            model,
        )
        return state(model), [sorted(vars(owner)) for owner in owners]

    (plain, attributes), (guarded, guarded_attributes) = weights(), weights(part())
    assert same(plain, guarded)
    assert attributes == guarded_attributes
    assert list(tmp_path.iterdir()) == []


def test_a_callback_alone_reports_only_its_own_rules():
    guard = IndexGuard()
    _, error, _ = fit(guard, train=loader(label=[3]))
    assert type(error) is IndexError
    assert guard.findings == []


def test_a_part_beside_guard_replaces_its_own():
    guard, batch = Guard(batch={1: {"range": [5, 6]}}), BatchGuard({0: {"range": [-1, 1]}}, on_fault="warn")
    _, error, warned = fit([guard, batch, losses := LossGuard()], train=loader(nan=[20]))
    assert error.finding.rule == "nonfinite-gradient"
    assert [finding.rule for finding in guard.findings] == ["contract", "nonfinite-gradient"]
    assert (batch.findings, losses.findings) == (guard.findings[:1], guard.findings[1:])
    assert "'0' must be in [-1, 1]" in warned[0]


def test_two_guards_report_once_and_the_later_options_hold():
    first, second = Guard(), Guard(on_fault="skip")
    _, error, warned = fit([first, second], train=loader(nan=[20]))
    assert (error, len(warned)) == (None, 1)
    assert first.findings == second.findings


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Guard(on_fault="skipp"), "Unknown action 'skipp'. Did you mean 'skip'?"),
        (lambda: Guard(on_fault={"nonfinite-gradients": "skip"}), "Did you mean 'nonfinite-gradient'?"),
        (lambda: Guard(ignore=["brodcast"]), "Did you mean 'broadcast'?"),
        (lambda: Guard(ignore="broadcast@train.py:x"), "cannot read the place"),
        (lambda: Guard(max_skips=-1), "max_skips must be a number of at least 0"),
        (lambda: Guard(folder="s3://bucket/runs"), "local or mounted disk"),
        (lambda: lightning_guard.CompileGuard("disabled"), "Did you mean 'disable'?"),
        (lambda: lightning_guard.RankGuard("soon"), "timeout must be a number"),
    ],
)
def test_a_mistyped_option_is_refused_at_construction(make, message):
    with pytest.raises(ValueError, match=message.replace("?", r"\?")):
        make()


def test_errors_and_callbacks_survive_pickling():
    guard = Guard(batch={0: {"shape": "b 5"}})
    _, error, _ = fit(guard, train=loader(nan=[3]))
    assert isinstance(error, GuardError)
    assert pickle.loads(pickle.dumps(error)).finding == error.finding
    assert str(error) == str(error.finding)
    assert copy.deepcopy(guard).findings == guard.findings


def test_the_guards_own_failure_does_not_hide_the_error(monkeypatch, own_failures):
    monkeypatch.setattr(rerun.Rerun, "attempt", lambda *_: 1 / 0)
    _, error, _ = fit(Guard(), train=loader(label=[3]))
    assert type(error) is IndexError
    assert "Target 7 is out of bounds" in error.finding.problem
    assert "ZeroDivisionError" in own_failures.pop()


def test_other_threads_are_left_alone():
    def elsewhere():
        F.binary_cross_entropy_with_logits(torch.zeros(2), torch.full((2,), 255.0))

    def step(net, batch):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return classify(net, batch)

    assert fit(Guard(), Model(step=step))[1:] == (None, [])


def test_buffers_are_put_back_before_a_stop():
    model, reference = Model(normed()), Model(normed())
    reference.load_state_dict(model.state_dict())
    torch.manual_seed(0)
    _, error, _ = fit([LossGuard(), ReplayGuard(), DataGuard()], model, loader(nan=[20]))
    torch.manual_seed(0)
    fit([], reference, limit_train_batches=2)
    assert "The weights were not updated." in str(error)
    assert same(state(model), state(reference))


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_gradients_that_the_user_mends_are_no_fault(hook, anywhere):
    def mend(self, *_):
        for parameter in self.parameters():
            parameter.grad.nan_to_num_()

    model = type("Mending", (Model,), {hook: mend})()
    assert fit(Guard(), model, loader(nan=[9]))[1:] == (None, [])
    assert is_finite(model)


def scaled(scale):
    plugin = NAMESPACES["pytorch_lightning"].plugins.MixedPrecision
    return {"plugins": [plugin("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]}


def test_a_scalers_routine_skips_are_silent(on_cpu):
    runner, error, warned = fit(Guard(), train=loader(160), **scaled(2.0**24))
    assert (error, warned) == (None, [])
    assert runner.precision_plugin.scaler.get_scale() < 2.0**24


def test_a_scaler_that_never_recovers_is_reported():
    model = Model(step=lambda net, batch: (net(batch[0]).float() * 0).sqrt().sum())
    _, error, _ = fit(Guard(), model, loader(400), **scaled(2.0**16))
    assert "The GradScaler skips step after step" in str(error)
    assert "The gradient of sqrt" in str(error)


def test_a_nan_loss_under_a_scaler_warns_unless_it_spoils_buffers():
    guard = Guard()
    assert fit(guard, train=loader(nan=[9]), **scaled(4.0))[1] is None
    model = Model(normed())
    assert fit(guard, model, loader(nan=[9]), **scaled(4.0))[1] is not None
    assert [(each.rule, each.samples) for each in guard.findings] == [
        ("nonfinite-loss", (9,)),
        ("nonfinite-buffer", (9,)),
    ]
    assert is_finite(model)


def test_a_gradient_whose_sum_overflows_is_finite():
    model = Model(
        nn.Linear(5, 3), lambda net, batch: (net.weight * 3e38).mean() * 15, lambda p: torch.optim.SGD(p, lr=0.0)
    )
    nn.init.zeros_(model.net.weight)
    assert fit(Guard(), model)[1:] == (None, [])


def test_importing_the_package_and_its_entry_point_is_light():
    code = "import sys, lightning_guard.cli as c; print(c.supervisor.callbacks(), 'torch' in sys.modules)"
    assert run("-c", code).stdout == "[] False\n"
