"""Runs reduced from public bug reports: each fault is diagnosed in full, and each healthy run is left alone."""

import multiprocessing
import re

import pytest
import pytorch_lightning as pl
import torch
from cases import data, founding, healthy, indices, losses, numerics, reports  # noqa: F401
from helpers import fit, is_finite, same, state
from kit import CASES

from lightning_guard import Guard, GuardError

FAULTS = [case for case in CASES if case.broken]


@pytest.fixture(autouse=True)
def forked_workers():
    """The cases define their datasets and collate functions locally, where no pickle finds them."""
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(None, force=True)


def train(build, *callbacks):
    pl.seed_everything(0, verbose=False)
    run = build()
    options = ({"limit_val_batches": 0} if run.val is None else {}) | run.trainer
    return run.module, *fit([*options.pop("callbacks", []), *callbacks], run.module, run.train, run.val, **options)


def prose(case, text):
    """Without places and quoted source, which could match by chance."""
    for line in case.file.read_text().splitlines():
        if len(code := line.removesuffix("# culprit").strip()) > 15:
            text = text.replace(code, "")
    return re.sub(r"\S+\.py:\d+|lightning-guard replay .*", "", text)


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_fault_is_diagnosed(case, anywhere):
    guard = Guard()
    module, trainer, error, warned = train(case.broken, guard)
    (finding,) = guard.findings
    text = str(finding)
    if case.stops:
        assert error.finding is finding
        assert is_finite(module)
        assert case.by_step is None or trainer.global_step <= case.by_step
    else:
        assert error is None
        assert [message.strip() for message in warned] == [text]
    assert not case.lines or any(re.search(rf"\b{case.file.name}:{line}\b", text) for line in case.lines), text
    assert not case.samples or (finding.samples and set(finding.samples) <= case.samples), text
    for fact in case.facts:
        assert re.search(fact, prose(case, text), re.IGNORECASE), text
    assert len(text.splitlines()) <= 17, text
    if anywhere:
        assert not anywhere.dead
    elif error is not None and not isinstance(error, GuardError):
        assert type(error) is type(train(case.broken)[2])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_healthy_run_is_untouched(case, anywhere, deterministic):
    if anywhere and case.name == "step_catches_its_own_index_error":
        pytest.skip("No code can catch a device's assert.")

    def outcome(*callbacks):
        module, trainer, error, warned = train(case.sound, *callbacks)
        assert (error, warned) == (None, [])
        return [*state(module), torch.get_rng_state(), torch.tensor(trainer.global_step)]

    assert same(outcome(), outcome(guard := Guard()))
    assert guard.findings == []
