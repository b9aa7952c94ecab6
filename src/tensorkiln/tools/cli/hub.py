"""Models on the Hugging Face Hub, addressed as `hf://OWNER/REPO[@REVISION]/FILE`."""

import posixpath
import re
import urllib.parse
from pathlib import Path

from tensorkiln.errors import ModelError, quoted
from tensorkiln.frontend.onnx.locations import location_entries
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.runtime import container

SCHEME = "hf://"
# A revision such as refs/pr/1 has three parts. Any other slash in one is written %2F.
_ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|(?!refs/)[^/]+))?/(.+)")


def fetch(address: str) -> str:
    """The path of the model in the download cache, with its external data beside it."""
    found = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    parts = urllib.parse.unquote("/".join(filter(None, found.groups()))) if found else ""
    if not found or any(part in ("", ".", "..") for part in parts.split("/")):
        raise ModelError(
            f"{quoted(address)} is not of the form hf://OWNER/REPO/FILE or"
            " hf://OWNER/REPO@REVISION/FILE, as in hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    repository, revision, file = found.groups()
    path = _download(repository, revision and urllib.parse.unquote(revision), file)
    if container.is_container(path):
        return path
    # A branch may move between two downloads. The file lies in snapshots/COMMIT.
    commit = Path(path).parents[file.count("/")].name
    entries = location_entries(Source(path).parse().proto)
    for location in dict.fromkeys(posixpath.normpath(str(entry.value)) for entry in entries):
        # The importer refuses a place outside the model's folder, and says so.
        if location.split("/")[0] not in ("", ".", ".."):
            _download(repository, commit, posixpath.join(posixpath.dirname(file), location))
    return path


def _download(repository: str, revision: str | None, file: str) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    name = quoted(repository)
    try:
        return str(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except errors.HFValidationError:
        problem = f"{name} is no valid name for a repository"
    except errors.GatedRepoError:
        problem = f"repository {name} is gated; ask for access on its page, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = f"there is no repository {name}; check its name, or set HF_TOKEN if it is private"
    except errors.RevisionNotFoundError:
        problem = f"repository {name} has no branch, tag or commit {quoted(revision)}"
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
    place = f"{repository}@{revision}" if revision else repository
    raise ModelError(f"cannot fetch {quoted(f'{SCHEME}{place}/{file}')}: {problem}")
