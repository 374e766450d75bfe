"""Objects as a pickle, with their tensors beside it in a safetensors file."""

import io
import operator
import pickle
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import CodeType
from typing import IO, Any

import cloudpickle
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, Dataset

from lightning_guard import _torch

# Gives the host copy to store for a tensor and its name, or None to store only its shape.
Values = Callable[[Tensor, str], Tensor | None]


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: IO[bytes], names: Mapping[int, str], omitted: set[int], trainable: Mapping[Tensor, bool]
    ) -> None:
        super().__init__(file)
        self._names, self._omitted, self._trainable = names, omitted, trainable
        self._keys: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.compiled = False

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._omitted or isinstance(value, (DataLoader, Dataset)):
            return ("omitted",)
        if (
            type(value) not in (Tensor, nn.Parameter)
            or value.layout is not torch.strided
            or value.is_nested
            or value.is_quantized
            or value.is_meta
        ):
            return None
        key = self._keys.setdefault(id(value), self._names.get(id(value), f"tensor {len(self._keys)}"))
        self.tensors[key] = value
        facts = {
            "shape": list(value.shape),
            "strides": list(
                torch.empty_like(value, device="meta").stride()
            ),  # Kernels, and so the last bits, depend on them.
            "dtype": str(value.dtype).removeprefix("torch."),
            "on_device": value.device.type != "cpu",
            "parameter": type(value) is nn.Parameter,
            "requires_grad": self._trainable.get(value, value.requires_grad),
        }
        return "tensor", key, facts

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) and (plain := _torch.uncompiled(value)) is not value:
            self.compiled = True
            return operator.getitem, ([plain], 0)
        if isinstance(value, torch.jit.ScriptModule):  # Only torch 2.15 still makes these.
            torch.jit.save(value, archive := io.BytesIO())  # type: ignore[attr-defined]
            return torch.jit.load, (io.BytesIO(archive.getvalue()),)  # type: ignore[attr-defined]
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # Its own __getstate__ refuses.
            return object.__new__, (type(value),), vars(value)
        if type(value) is CodeType:  # cloudpickle blanks the name of its file, and a replay is about naming lines.
            make, arguments = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if type(a) is str and a == "<dynamic-code>" else a for a in arguments)
        return super().reducer_override(value)


class Packed:
    """An object, pickled.

    Args:
        names: Of tensors, by their `id`.
        omitted: The `id` of each object that is to come back as None.
        holders: Objects whose attributes are left out if they cannot be pickled, as open files and locks cannot.
    """

    def __init__(
        self,
        value: Any,
        names: Mapping[int, str],
        omitted: Iterable[int] = (),
        holders: Iterable[Any] = (),
        trainable: Mapping[Tensor, bool] | None = None,
    ) -> None:
        self._names, self._omitted, self._trainable = names, set(omitted), trainable or {}
        self.left_out: list[str] = []
        try:
            self._pack(value)
        except Exception:
            self._omit_unpicklable(list(holders))
            self._pack(value)

    def _pack(self, value: Any, besides: Iterable[int] = ()) -> None:
        self._bytes = io.BytesIO()
        packer = _Packer(self._bytes, self._names, self._omitted.union(besides), self._trainable)
        packer.dump(value)
        self.tensors, self.compiled = packer.tensors, packer.compiled

    def _omit_unpicklable(self, holders: list[Any]) -> None:
        besides = set(map(id, holders))
        for holder in holders:
            for name, attribute in vars(holder).items():
                if (
                    attribute is None
                    or isinstance(attribute, (str, int, float))
                    or (type(attribute) is dict and not attribute)
                ):
                    continue
                try:
                    self._pack(attribute, besides)
                except Exception:
                    self._omitted.add(id(attribute))
                    self.left_out.append(f"{type(holder).__name__}.{name}")

    @property
    def nbytes(self) -> int:
        return self._bytes.tell() + sum(tensor.nbytes for tensor in self.tensors.values())

    def write(self, stem: Path, values: Values) -> list[str]:
        """Returns the names of the tensors whose values were not to be had."""
        given = {name: values(tensor, name) for name, tensor in self.tensors.items()}
        stored: dict[str, Tensor] = {}
        storages: set[int] = set()
        for name, tensor in given.items():
            if tensor is not None:
                tensor = tensor.resolve_conj().contiguous()
                tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                shared = (
                    tensor.untyped_storage().data_ptr() in storages
                    or tensor.nbytes != tensor.untyped_storage().nbytes()
                )
                stored[name] = tensor.clone() if shared else tensor
                storages.add(tensor.untyped_storage().data_ptr())
        save_file(stored, stem.with_suffix(".safetensors"))
        stem.with_suffix(".pkl").write_bytes(self._bytes.getbuffer())
        return [name for name in given if name not in stored]


def unpack(stem: Path, device: torch.device, others: Mapping[str, Tensor] | None = None) -> Any:
    """The inverse of `Packed.write`. It runs the pickle's code. Values in neither the file nor `others` are 0."""
    stored = {**(others or {}), **load_file(stem.with_suffix(".safetensors"))}
    made: dict[str, Tensor] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if reference[0] == "omitted":
                return None
            _, key, facts = reference
            if key not in made:
                dtype, place = getattr(torch, facts["dtype"]), device if facts["on_device"] else "cpu"
                tensor = torch.empty_strided(facts["shape"], facts["strides"], dtype=dtype, device=place).zero_()
                if key in stored:
                    values = stored.pop(key)
                    tensor.copy_(
                        torch.view_as_complex(values) if dtype.is_complex and not values.is_complex() else values
                    )
                made[key] = (nn.Parameter(tensor, False) if facts["parameter"] else tensor).requires_grad_(
                    facts["requires_grad"]
                )
            return made[key]

    with stem.with_suffix(".pkl").open("rb") as stream:
        return Unpacker(stream).load()
