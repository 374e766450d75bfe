"""The examples, tables and links of the README and of docs/."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from helpers import QUIET, ROOT, Model, fit, loader
from test_configs import cli, guard_of  # noqa: F401

from lightning_guard import Guard, environment, rules
from lightning_guard.cli import _parser

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").iterdir()))}


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(name), re.DOTALL | re.MULTILINE)


def run_examples(name):
    names = {"Trainer": partial(pl.Trainer, **QUIET), "model": Model(), "loader": loader()}
    names["loader_with_nan"] = loader(nan=[19])
    for block in blocks(name, "python"):
        exec(block, names)
    return names


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python") and name != "design.md"])
def test_python_examples(name):
    assert run_examples(name).keys() & {"Guard", "BatchGuard", "scan"}


def test_the_example_of_a_new_rule_works(anywhere):
    model = Model(step=lambda net, batch: torch.nn.functional.poisson_nll_loss(net(batch[0]), batch[0][:, :3]))
    with mock.patch.dict(rules.RULES):
        run_examples("design.md")
        assert fit(Guard(), model)[1].finding.rule == "poisson-target-range"


@pytest.mark.parametrize("block", [block for name in PAGES for block in blocks(name, "yaml")])
def test_yaml_examples(block, cli):  # noqa: F811
    Path("example.yaml").write_text(block)
    assert guard_of(cli("--config", "example.yaml")).findings == []


def test_commands_parse():
    lines = [line for name in PAGES for block in blocks(name, "sh") for line in block.splitlines()]
    commands = [line.partition("#")[0].split()[1:] for line in lines if line.startswith("lightning-guard")]
    assert len(commands) > 4
    assert all(_parser().parse_args(command).action for command in commands)


def test_tables_come_from_the_code():
    assert rules.table() in text_of("rules.md")
    assert set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`", text_of("errors.md"))) <= rules.RULES.keys()
    assert all(f"`{name}`" in text_of("replay.md") for name in environment.VARIABLES)


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[0].splitlines()[1] in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(name)):
        target = PAGES[name].parent / file
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
