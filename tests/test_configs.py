"""The files in configs/, and config files as people save them, through a real LightningCLI."""

import importlib
import sys
from pathlib import Path

import pytest
from helpers import NAMESPACES, QUIET, ROOT, TESTS, run

from lightning_guard import Guard, GuardError

CONFIGS = ROOT / "configs"


@pytest.fixture(params=NAMESPACES)
def cli(request, monkeypatch):
    monkeypatch.setenv("NAMESPACE", request.param)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.delitem(sys.modules, "segmentation", raising=False)
    project, kind = (
        importlib.import_module("segmentation"),
        importlib.import_module(f"{request.param}.cli").LightningCLI,
    )
    defaults = QUIET | {"logger": True}
    return lambda *args: (
        kind(
            project.Segmenter,
            project.Data,
            trainer_defaults=defaults,
            seed_everything_default=False,
            args=["fit", *args],
        ).trainer
    )


def guard_of(trainer):
    return next(callback for callback in trainer.callbacks if isinstance(callback, Guard))


def test_every_config_is_tested():
    assert all(file.name in Path(__file__).read_text() for file in CONFIGS.iterdir())


def test_an_overlay_keeps_the_callbacks_before_it(cli):
    Path("base.yaml").write_text("trainer: {callbacks: [{class_path: LearningRateMonitor}]}")
    trainer = cli("--config=base.yaml", f"--config={CONFIGS / 'defaults.yaml'}")
    assert {"LearningRateMonitor", "Guard"} <= {type(callback).__name__ for callback in trainer.callbacks}
    assert (trainer.global_step, guard_of(trainer).findings) == (4, [])


def test_a_broken_contract_gives_the_field_the_value_and_the_bound(cli):
    with pytest.raises(
        GuardError, match=r"field 'label' must be in \[0, 20\] or 255. 1 of 64 values is outside: 21."
    ) as caught:
        cli(f"--config={CONFIGS / 'contract.yaml'}", "--data.label=21")
    assert caught.value.finding.samples == (9,)


def test_the_config_that_lightning_saves_runs_again(cli):
    cli(f"--config={CONFIGS / 'contract.yaml'}")
    with pytest.raises(GuardError, match="outside: 21"):
        cli("--config=lightning_logs/version_0/config.yaml", "--data.label=21")


@pytest.mark.filterwarnings("ignore::lightning_guard.GuardWarning")
def test_a_contract_in_a_file_of_its_own(cli):
    Path("draft.yaml").write_text("label: {range: [0, 20]}")
    guard = "{class_path: lightning_guard.Guard, init_args: {batch: draft.yaml, on_fault: Raise}}"
    Path("base.yaml").write_text(f"trainer: {{callbacks: [{guard}]}}")
    with pytest.raises(GuardError, match="outside: 255"):
        cli("--config", "base.yaml")


def test_overlays_combine(cli):
    trainer = cli(f"--config={CONFIGS / 'contract.yaml'}", f"--config={CONFIGS / 'skip.yaml'}", "--data.label=21")
    assert (trainer.global_step, [finding.rule for finding in guard_of(trainer).findings]) == (4, ["contract"])


def test_ddp_with_compile():
    result = run(
        TESTS / "segmentation.py",
        "fit",
        f"--config={CONFIGS / 'ddp_compile.yaml'}",
        "--trainer.devices=2",
        "--model.compiled=true",
    )
    assert (result.returncode, result.stdout.count("trained 2 steps")) == (0, 2), result.stderr
    assert "lightning_guard" not in result.stderr


HEAD = "trainer:\n  callbacks:\n    - class_path: lightning_guard.Guard\n      init_args:\n"
RANGE = '        max_skips: "3"\n        ignore: broadcast\n        batch:\n          label: {range: [-1e-3, "20"]}\n'


@pytest.mark.parametrize(
    "text", [HEAD + RANGE, (HEAD + RANGE).replace("\n", "\r\n"), "\ufeff" + HEAD + RANGE], ids=["plain", "crlf", "bom"]
)
def test_files_as_people_save_them(cli, text):
    Path("own.yaml").write_bytes(text.encode())
    with pytest.raises(GuardError, match=r"must be in \[-0.001, 20\]"):
        cli("--config=own.yaml")


@pytest.mark.parametrize("text", [HEAD + "        {}\n", HEAD + "        batch:\n        ignore:\n        on_fault:\n"])
def test_empty_options(cli, text):
    Path("own.yaml").write_text(text)
    assert guard_of(cli("--config=own.yaml")).findings == []


def test_init_args_without_a_value_is_refused_by_the_parser(cli, capsys):
    Path("own.yaml").write_text(HEAD)
    with pytest.raises(SystemExit):
        cli("--config=own.yaml")
    assert "'init_args': None" in capsys.readouterr().err


def test_a_mistyped_option_names_the_nearest(cli, capsys):
    Path("own.yaml").write_text(HEAD + "        batch:\n          label: {rnage: [0, 1]}\n")
    with pytest.raises(ValueError, match="Did you mean 'range'"):
        cli("--config=own.yaml")
