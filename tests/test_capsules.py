import errno
import json
import shutil
import stat
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import TESTS, Model, fit, loader, normed, same, state
from safetensors.torch import load_file
from torch import nn

from lightning_guard import Guard, ReplayGuard
from lightning_guard.cli import main
from lightning_guard.replay import capsule, pickling


def saved(*callbacks, model=None, **options):
    _, error, _ = fit([Guard(), *callbacks], model, loader(label=[20]), **options)
    return Path(error.finding.capsule)


def restored(folder):
    return pickling.unpack(folder / "model", torch.device("cpu"))


def test_a_capsule_holds_the_state_that_the_step_started_from(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    folder = saved(model=(model := Model(normed())))
    manifest = capsule.read(folder)
    assert (manifest["format"], manifest["samples"], manifest["weights"]["exact"]) == (1, list(range(16, 24)), True)
    assert manifest["finding"]["rule"] == "class-range"
    assert same(state(restored(folder)["module"]), state(model))
    assert model.net[1].num_batches_tracked == 2
    assert torch.equal(load_file(folder / "model.safetensors")["net.0.weight"], model.net[0].weight)
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir()))
    assert all(b"hunter2" not in file.read_bytes() for file in folder.iterdir())
    assert all(b"lightning_guard" not in file.read_bytes() for file in folder.glob("*.pkl"))


@pytest.mark.parametrize("how", ["whole", "child", "in place", "function"])
def test_compiled_models(how):
    model = Model(normed())
    if how == "whole":
        model = torch.compile(model, backend="eager")
    elif how == "child":
        model.net = torch.compile(model.net, backend="eager")
    elif how == "function":
        model.step = torch.compile(model.step, backend="eager")
    else:
        model.net.compile(backend="eager")
    folder = saved(model=model)
    assert same(state(restored(folder)["module"]), state(model))
    assert capsule.read(folder)["compiled"]
    assert b"torch._dynamo" not in (folder / "model.pkl").read_bytes()


def test_a_parametrized_layer():
    model = Model(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(5, 3)))
    assert torch.equal(restored(saved(model=model))["module"].net.weight, model.net.weight)


def test_awkward_attributes():
    model = Model(nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)))
    model.net[1].weight = model.net[0].weight
    model.lock, model.data, model.phase = threading.Lock(), loader(), torch.randn(2, 3, dtype=torch.complex128).T
    folder = saved(model=model)
    module = restored(folder)["module"]
    assert module.net[1].weight is module.net[0].weight
    assert (module.lock, module.data, capsule.read(folder)["left_out"]) == (None, None, ["Model.lock"])
    assert torch.equal(module.phase, model.phase)
    assert module.phase.stride() == model.phase.stride()


def test_runs_do_not_overwrite_each_other_and_keep_a_few():
    assert saved() != saved()
    steps = [lambda net, batch: 1 / 0, lambda net, batch: [][0],
             lambda net, batch: {}[0]]  # fmt: skip
    fit(
        [Guard(on_fault="skip"), ReplayGuard("few", keep=1)],
        Model(step=lambda net, batch: steps[int(batch[1][0]) % 3](net, batch)),
    )
    assert len(list(Path("few").glob("*/step-*"))) == 1


def test_a_remote_root():
    assert saved(default_root_dir="memory://bucket/run").is_relative_to(Path("guard").absolute())


def test_a_model_past_the_limit_refers_to_its_checkpoint(capsys):
    def large():
        return Model(nn.Sequential(nn.Linear(5, 50_000), nn.Linear(50_000, 3)))

    checkpoint = pl.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=2)
    folder = saved(ReplayGuard(max_gigabytes=1e-4), checkpoint, model=large(), enable_checkpointing=True)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1e-4 * 2**30
    assert capsule.read(folder)["weights"]["path"] == checkpoint.best_model_path
    assert main(["replay", str(folder)]) == 1
    assert main(["replay", str(saved(ReplayGuard(max_gigabytes=1e-4), model=large()))]) == 2
    assert "holds the batch but no weights" in capsys.readouterr().out


def test_a_full_disk_does_not_hide_the_error(monkeypatch, own_failures):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pickling, "save_file", full)
    _, error, _ = fit(Guard(), train=loader(label=[20]))
    assert (type(error), error.finding.samples, error.finding.capsule) == (IndexError, (20,), None)
    assert "The step could not be saved: OSError: [Errno 28] No space left on device" in str(error.finding)
    assert [path.name for path in Path("guard").glob("*/*")] == ["findings.jsonl"]
    own_failures.clear()


def test_show_runs_nothing(capsys):
    folder = saved()
    file = folder / "model.pkl"
    file.write_bytes(b"cos\nmkdir\n(S'ran'\ntR.".ljust(file.stat().st_size))
    assert main(["show", str(folder)]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("class-range at train epoch 0, step 2", "exact", "batch 2 0: f32[8, 5]"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("command", ["show", "replay"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").write_bytes(b""), "is damaged: model.safetensors"),
        (lambda folder: (folder / "step.pkl").unlink(), "is damaged: step.pkl"),
        (lambda folder: (folder / "capsule.json").write_text('{"format": 1'), "capsule.json cannot be read"),
        (lambda folder: (folder / "capsule.json").write_text("[]"), "capsule.json cannot be read"),
        (
            lambda folder: (folder / "capsule.json").write_text(json.dumps({"format": 2})),
            "has format 2, and this release reads up to 1",
        ),
        (shutil.rmtree, "is not a capsule"),
    ],
)
def test_a_damaged_or_newer_capsule_is_refused(command, damage, message, capsys):
    damage(folder := saved())
    assert main([command, str(folder)]) == 2
    assert message in capsys.readouterr().err


def test_a_capsule_of_format_1_opens_whole(capsys, monkeypatch):
    folder = TESTS / "capsules" / "format-1"
    monkeypatch.setenv("PYTHONPATH", str(folder.parent))
    assert main(["show", str(folder)]) == 0
    assert "Sample: 20" in capsys.readouterr().out
    assert main(["replay", str(folder)]) == 1
    replayed = capsys.readouterr().out
    assert all(text in replayed for text in ("class-range", "stored_model.py:", "Sample: 20", "Verdict: data or code"))
