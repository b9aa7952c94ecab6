"""Where a model's external data may lie. A model must not get to read any other file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Linux gives up on a path after so many.
_MOST_LINKS = 40
_HUB_REPOSITORY = re.compile(r"[a-z]+s--.+")


def location_entries(message: Any) -> Iterator[Any]:
    """The entries, anywhere in an ONNX message, whose `value` names a file of external data."""
    from google.protobuf.message import Message

    from tensorkiln.frontend.onnx.package import protos

    if isinstance(message, protos.TensorProto):
        if message.data_location == protos.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from location_entries(child)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _hops(path: Path) -> list[Path]:
    """Where a file lies, and then where each symbolic link leads."""
    hops = [_real(path.parent) / path.name]
    while os.path.islink(hops[-1]) and len(hops) <= _MOST_LINKS:
        target = hops[-1].parent / os.readlink(hops[-1])
        hops.append(_real(target.parent) / target.name)
    return hops


def _is_blob_of_same_repository(data: Path, model: Path) -> bool:
    """huggingface_hub links the files of a snapshot to `CACHE/REPOSITORY/blobs/ETAG`.

    That is the content, or one more link, to `CACHE/blobs/HA/HASH`, which all repositories share.
    """
    content, folders = _real(data), {hop.parent for hop in _hops(data)}
    above = {folder for hop in _hops(model) for folder in hop.parents}
    return any(
        content.parent in (repository / "blobs", repository.parent / "blobs" / content.name[:2])
        for repository in above
        if _HUB_REPOSITORY.fullmatch(repository.name) and repository / "blobs" in folders
    )


def is_in_folder(model: Path, location: str) -> bool:
    """Whether a location, as the model's file gives it, stays with the model."""
    if "\0" in location or os.path.isabs(location):
        return False
    if os.path.normpath(location).split(os.sep)[0] == os.pardir:
        return False
    data = model.parent / location
    # The model and its data may both be links into one other folder.
    folders = (_real(model.parent), _real(model).parent)
    return any(map(_real(data).is_relative_to, folders)) or _is_blob_of_same_repository(data, model)
