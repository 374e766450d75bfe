"""A capsule's folder and its manifest. Nothing here runs code from a capsule, or needs torch."""

import json
import os
import shlex
import shutil
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_guard.finding import Finding
from lightning_guard.wording import counted, listed

FORMAT = 1
MANIFEST = "capsule.json"
_KEYS = ("finding", "stage", "epoch", "step", "device", "precision", "weights", "samples", "versions", "files")
_LARGEST_MANIFEST = 16 * 2**20

Manifest = dict[str, Any]


class CapsuleError(ValueError):
    """A folder cannot be read as a capsule."""


def read(folder: Path) -> Manifest:
    """The manifest, once it is clear that the capsule is whole and of a format that this release knows."""
    file = folder / MANIFEST
    if not file.is_file():
        inside = sorted(str(path.parent) for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/{MANIFEST}"))
        hint = f" It holds these: {listed(inside, 5)}" if inside else ""
        raise CapsuleError(f"{folder} is not a capsule: it has no {MANIFEST}.{hint}")
    try:
        if file.stat().st_size > _LARGEST_MANIFEST:
            raise ValueError("it is larger than 16 MiB")
        manifest: Manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise CapsuleError(
                f"{folder} has format {manifest['format']}, and this release reads up to {FORMAT}. "
                "Upgrade lightning-guard."
            )
        for key in _KEYS:
            manifest[key]
        Finding.from_dict(manifest["finding"])
        for name, size in manifest["files"].items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise CapsuleError(
                    f"{folder} is damaged: {name} is missing or not of the {size} bytes that were written."
                )
    except CapsuleError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CapsuleError(
            f"{folder} is damaged: {MANIFEST} cannot be read ({type(error).__name__}: {error})."
        ) from None
    return manifest


def write(folder: Path, manifest: Manifest) -> None:
    draft = folder / f"{MANIFEST}.part"
    draft.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    draft.chmod(0o600)
    draft.replace(folder / MANIFEST)


def completed(manifest: Manifest, finding: Finding) -> Manifest:
    """A manifest from what was written of the model and of the step."""
    weights = manifest["weights"]
    exact = weights["whole"] and weights["step"] == manifest["step"]
    return manifest | {"weights": weights | {"exact": exact}, "finding": finding.as_dict()}


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest of a folder whose other files are complete."""
    files = [file for file in sorted(folder.iterdir()) if file.suffix in (".pkl", ".safetensors")]
    for file in files:
        file.chmod(0o600)
    write(folder, {"format": FORMAT, **manifest, "files": {file.name: file.stat().st_size for file in files}})


def amend(folder: Path, finding: Finding) -> None:
    with suppress(OSError, CapsuleError):  # It still holds the first finding.
        write(folder, read(folder) | {"finding": finding.as_dict()})


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def command(folder: Path) -> str:
    path = str(folder).removeprefix(os.path.join(os.getcwd(), ""))
    return "lightning-guard replay " + (f'"{path}"' if os.name == "nt" else shlex.quote(path))


def weights_age(manifest: Manifest) -> str:
    weights = manifest["weights"]
    if weights["source"] == "none":
        return "none were saved"
    if weights["exact"]:
        return "exact"
    if weights["step"] is None:
        return "checkpoint that the run resumed from"
    age = manifest["step"] - weights["step"]
    when = f"{counted(abs(age), 'step')} {'older' if age > 0 else 'newer'}" if age else "incomplete"
    return f"{weights['source']} of step {weights['step']}, {when}"


def _tensors(file: Path) -> list[str]:
    """From the header of a safetensors file, which is JSON."""
    try:
        with file.open("rb") as stream:
            header = json.loads(stream.read(min(struct.unpack("<Q", stream.read(8))[0], _LARGEST_MANIFEST)))
        return [
            f"{name}: {entry['dtype'].lower()}{entry['shape']}"
            for name, entry in header.items()
            if name.startswith("batch")
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise CapsuleError(f"{file} is damaged: {error}") from None


def describe(folder: Path) -> str:
    manifest = read(folder)
    facts = {
        "model": manifest.get("model"),
        "hyperparameters": manifest.get("hyperparameters"),
        "step": "{step} of {stage} epoch {epoch}, on {device}, precision {precision}".format(**manifest),
        "weights": weights_age(manifest),
        "samples": listed(manifest["samples"], 64),
        "tensors": listed(_tensors(folder / "step.safetensors"), 12),
        "left out": listed(manifest.get("left_out", [])),
        "versions": ", ".join(f"{name} {version}" for name, version in manifest["versions"].items()),
    }
    rows = [f"{name + ':':17}{value}" for name, value in facts.items() if value]
    return "\n".join([str(Finding.from_dict(manifest["finding"])), "", *rows])
