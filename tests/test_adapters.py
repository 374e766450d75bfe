"""Private names of torch and Lightning stay in their adapters, and a test fails by name when one moves."""

import ast
import inspect
from pathlib import Path

import pytest
import pytorch_lightning
import torch
import torchmetrics

import lightning_guard

PACKAGE = Path(lightning_guard.__file__).parent
ADAPTERS = {"_torch.py": [torch], "_lightning.py": [pytorch_lightning, torchmetrics]}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def nodes(*files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def test_other_modules_use_only_the_packages_own_private_names():
    everything = nodes(*(file for file in PACKAGE.rglob("*.py") if file.name not in ADAPTERS))
    attributes = [node for node in everything if isinstance(node, ast.Attribute) and is_private(node.attr)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in everything if isinstance(node, ast.FunctionDef)}
    standard = {"_exit", "_getframe", "_current_frames"}
    assert {node.attr for node in attributes} - own - standard == set()


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_private_name_is_still_in_its_library(adapter):
    used = [getattr(node, "attr", getattr(node, "value", None)) for node in nodes(PACKAGE / adapter)]
    missing = {name for name in used if isinstance(name, str) and is_private(name) and name.isidentifier()}
    missing -= {*dir(torch._C), *dir(torch._C._dynamo.eval_frame), *dir(torch.distributed.Reducer)}
    for library in ADAPTERS[adapter]:
        for file in Path(inspect.getfile(library)).parent.rglob("*.py*"):
            if missing and file.suffix in (".py", ".pyi"):
                text = file.read_text(errors="ignore")
                missing = {name for name in missing if name not in text}
    assert missing == set()
