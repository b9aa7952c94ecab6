"""Models on the Hugging Face Hub, addressed as `hf://OWNER/REPO/FILE`."""

import posixpath
from collections.abc import Iterator
from typing import Any

from tensorkiln.errors import ModelError, quoted
from tensorkiln.frontend.source import Source
from tensorkiln.runtime import container

SCHEME = "hf://"


def fetch(address: str) -> str:
    """The path of the model in the download cache, with its external data beside it."""
    parts = address.removeprefix(SCHEME).split("/")
    if len(parts) < 3 or any(part in ("", ".", "..") for part in parts):
        raise ModelError(
            f"{quoted(address)} is not of the form hf://OWNER/REPO/FILE,"
            " as in hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    path = _download(repository, file)
    if container.is_container(path):
        return path
    locations = map(posixpath.normpath, _external_locations(Source(path).parse().proto))
    for location in dict.fromkeys(locations):
        # The importer refuses a place outside the model's folder, and says so.
        if location.split("/")[0] not in ("", ".", ".."):
            _download(repository, posixpath.join(posixpath.dirname(file), location))
    return path


def _external_locations(message: Any) -> Iterator[str]:
    import onnx
    from google.protobuf.message import Message

    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (str(e.value) for e in message.external_data if e.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _external_locations(child)


def _download(repository: str, file: str) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    name = quoted(repository)
    try:
        return str(huggingface_hub.hf_hub_download(repository, file))
    except errors.HFValidationError:
        problem = f"{name} is no valid name for a repository"
    except errors.GatedRepoError:
        problem = f"repository {name} is gated; ask for access on its page, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = f"there is no repository {name}; check its name, or set HF_TOKEN if it is private"
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        problem = (
            f"the Hub answered with status {status}; check the address and your access to it"
            if status
            else "the Hub cannot be reached and the file is not in the cache;"
            " check the network and HF_HUB_OFFLINE"
        )
    except errors.EntryNotFoundError:
        problem = f"repository {name} has no such file"
    except Exception as error:
        # A failed transfer raises the errors of whichever HTTP library this version uses.
        problem = " ".join(str(error).split()) or type(error).__name__
    raise ModelError(f"cannot fetch {quoted(f'{SCHEME}{repository}/{file}')}: {problem}")
