"""The YAML files that users give: contracts and LightningCLI configs."""

import os
from pathlib import Path
from typing import Any

import yaml


def read_mapping(file: str | os.PathLike[str]) -> dict[Any, Any]:
    try:
        content = yaml.safe_load(Path(file).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a mapping, not {content!r:.60}.")
    return content


def is_yaml(file: str | os.PathLike[str]) -> bool:
    return Path(file).suffix.lower() in (".yaml", ".yml", ".json")
