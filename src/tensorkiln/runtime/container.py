"""The `.kiln` file: an artifact as bytes. docs/format.md describes it."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ArtifactError, quoted
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import (
    FORMAT_VERSION,
    Array,
    Artifact,
    DeviceCode,
    DeviceKernel,
    ErrorSite,
    ExternSymbol,
    IsaVariant,
    Origin,
    StepInfo,
    TensorInfo,
    aligned_buffer,
)
from tensorkiln.runtime.os import files

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = FORMAT_VERSION

# The magic, the version, the weights' CRC-32, the header's length, and the weights' offset and
# length. Then comes the SHA-256 of these and of all that lies between it and the weights.
_FIELDS = struct.Struct("<8sIIQQQ")
_HEADER_START = _FIELDS.size + hashlib.sha256().digest_size
_PAGE = 4096


def encode(artifact: Artifact) -> list[bytes | memoryview]:
    """The content of a file, in pieces. The weights are not copied."""
    code = bytearray()
    weights: list[bytes | memoryview] = [artifact.weights.data]
    length = artifact.weights.size

    def attached(array: Array) -> tuple[int, int]:
        nonlocal length
        gap, content = -length % abi.CACHE_LINE, np.ascontiguousarray(array).ravel().view(np.uint8)
        weights.extend((bytes(gap), content.data))
        length += gap + content.size
        return length - content.size, content.size

    def placed(piece: bytes) -> tuple[int, int]:
        code.extend(piece)
        return len(code) - len(piece), len(piece)

    def described(variant: IsaVariant) -> dict[str, Any]:
        entry = dataclasses.asdict(variant)
        entry["code"] = list(map(placed, variant.code))
        entry["cells"] = entry.pop("dynamic_buffers")
        if device := entry.pop("device"):
            modules = [{form: placed(x) for form, x in m.items()} for m in device["modules"]]
            entry["device"] = device | {"modules": modules}
        return entry

    description: dict[str, Any] = {
        "system": artifact.system,
        "architecture": artifact.architecture,
        "inputs": [dataclasses.asdict(tensor) for tensor in artifact.inputs],
        "outputs": [dataclasses.asdict(tensor) for tensor in artifact.outputs],
        "returns_tuple": artifact.returns_tuple,
        "metadata": artifact.metadata,
        "needs": [dataclasses.asdict(extern) for extern in artifact.externs],
        "in_place": artifact.in_place,
        "origin": artifact.origin and dataclasses.asdict(artifact.origin),
        "pool_code": placed(artifact.pool_code),
        "levels": list(map(described, artifact.variants)),
    }
    if artifact.delegation:
        from tensorkiln.runtime.delegates import part_files

        description["delegation"] = part_files.describe(artifact.delegation, placed, attached)
        description["own_weights"] = artifact.weights.size
    header = json.dumps(description, separators=(",", ":")).encode()
    body = header + code
    body += bytes(-(_HEADER_START + len(body)) % _PAGE)
    fields = _FIELDS.pack(
        MAGIC,
        artifact.version,
        functools.reduce(lambda checksum, piece: zlib.crc32(piece, checksum), weights, 0),
        len(header),
        _HEADER_START + len(body),
        length,
    )
    return [fields, hashlib.sha256(fields + body).digest(), body, *weights]


def decode(content: bytes | mmap.mmap | memoryview, name: str, verify: bool) -> Artifact:
    """The artifact in a file's content. Its weights are a view of that."""
    again = "copy or compile it again"
    start = bytes(content[:_HEADER_START])
    if not MAGIC.startswith(start[: len(MAGIC)]):
        hint = "pass an ONNX model to kiln.compile" if start.startswith(b"\x08") else again
        raise ArtifactError(f"{name} is no .kiln file, or its start is damaged; {hint}")
    if len(start) < _HEADER_START:
        raise ArtifactError(f"{name} is truncated after {len(content)} bytes; {again}")
    _, version, checksum, header_length, weights_start, weights_length = _FIELDS.unpack_from(start)
    if version > VERSION:
        raise ArtifactError(
            f"{name} has format version {version}, but this tensorkiln reads up to {VERSION};"
            " upgrade tensorkiln, or compile the model again"
        )
    if len(content) != (length := weights_start + weights_length):
        raise ArtifactError(
            f"{name} is truncated or damaged: it has {len(content)} bytes, not {length}; {again}"
        )
    body = bytes(content[_HEADER_START:weights_start])
    if hashlib.sha256(start[: _FIELDS.size] + body).digest() != start[_FIELDS.size :]:
        raise ArtifactError(f"{name} is damaged: its header or code fails the checksum; {again}")
    weights = np.frombuffer(content, np.uint8)[weights_start:]
    if verify and zlib.crc32(weights.data) != checksum:
        raise ArtifactError(f"{name} is damaged: its weights fail the checksum; {again}")
    try:
        return _artifact(json.loads(body[:header_length]), body[header_length:], weights, version)
    except (ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"{name} has an invalid header ({error!r}); {again}") from None


def _tensors(entries: list[dict[str, Any]]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(t["name"], t["dtype"], tuple(t["shape"])) for t in entries)


def _origin(entry: dict[str, Any]) -> Origin:
    fields = {field.name: entry[field.name] for field in dataclasses.fields(Origin)}
    fields |= {key: _tensors(entry[key]) for key in ("inputs", "outputs", "defaults")}
    return Origin(**fields)


def _artifact(header: dict[str, Any], code: bytes, weights: Array, version: int) -> Artifact:
    def piece(place: Sequence[int]) -> bytes:
        return code[place[0] : place[0] + place[1]]

    def attachment(place: Sequence[int]) -> Array:
        return weights[place[0] : place[0] + place[1]]

    def device_code(entry: dict[str, Any]) -> DeviceCode:
        return DeviceCode(
            tuple(DeviceKernel(**x | {"threads": tuple(x["threads"])}) for x in entry["kernels"]),
            tuple({form: piece(at) for form, at in module.items()} for module in entry["modules"]),
            entry["may_fail"],
        )

    delegation = None
    if "delegation" in header:
        from tensorkiln.runtime.delegates import part_files

        delegation = part_files.restore(header["delegation"], piece, attachment)
    variants = tuple(
        IsaVariant(
            variant["target"],
            tuple(map(piece, variant["code"])),
            tuple(
                ErrorSite(s["message"], tuple(map(tuple, s["sizes"])), s["kind"])
                for s in variant["sites"]
            ),
            tuple(StepInfo(s["kernel"], tuple(s["nodes"])) for s in variant["steps"]),
            variant.get("cells", 0),
            device_code(variant["device"]) if "device" in variant else None,
        )
        for variant in header["levels"]
    )
    return Artifact(
        system=header["system"],
        architecture=header["architecture"],
        variants=variants,
        pool_code=piece(header["pool_code"]),
        weights=weights[: header.get("own_weights")],
        inputs=_tensors(header["inputs"]),
        outputs=_tensors(header["outputs"]),
        metadata=header["metadata"],
        returns_tuple=header["returns_tuple"],
        externs=tuple(ExternSymbol(x["function"], x["library"]) for x in header.get("needs", ())),
        in_place=tuple((old, new) for old, new in header.get("in_place", ())),
        version=version,
        origin=_origin(header["origin"]) if header.get("origin") else None,
        delegation=delegation,
    )


def from_memory(content: bytes | Array, name: str) -> Artifact:
    """Generated code needs its weights aligned, so content that is not is copied."""
    array = np.frombuffer(content, np.uint8)
    if array.ctypes.data % abi.CACHE_LINE:
        array, source = aligned_buffer(array.size), array
        array[:] = source
    return decode(array.data, name, verify=True)


def _name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"a .kiln file is given by its path, not by a {type(path).__name__}")
    return quoted(os.fsdecode(path))


def save(artifact: Artifact, path: str | os.PathLike[str]) -> None:
    name = _name(path)
    try:
        with files.replacing(path) as file:
            file.writelines(encode(artifact))
    except (OSError, ValueError) as error:
        raise ArtifactError(f"cannot write {name}: {files.reason(error)}") from None


def load(path: str | os.PathLike[str], verify: bool) -> Artifact:
    """The weights are mapped, so every process that loads the file shares them."""
    name = _name(path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ArtifactError(f"{name} is not a regular file; give the path of a .kiln file")
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if status.st_size else b""
    except (OSError, ValueError) as error:
        raise ArtifactError(f"cannot read {name}: {files.reason(error)}") from None
    if isinstance(content, mmap.mmap):
        with contextlib.suppress(OSError, AttributeError):
            content.madvise(mmap.MADV_HUGEPAGE)
    return decode(content, name, verify)


def is_container(path: str) -> bool:
    """Whether a file is meant to be a saved model, by its name or its first bytes."""
    if path.endswith(".kiln") or not os.path.isfile(path):
        return path.endswith(".kiln")
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
