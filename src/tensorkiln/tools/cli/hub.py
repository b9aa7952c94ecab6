"""Models on the Hugging Face Hub, addressed as `hf://OWNER/REPO[@REVISION]/FILE`."""

import posixpath
import re
import urllib.parse
from pathlib import Path

from tensorkiln.errors import ModelError, quoted
from tensorkiln.frontend.onnx.source import Source

SCHEME = "hf://"
# A revision such as refs/pr/1 has three parts. Any other slash in one is written %2F.
_ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|(?!refs/)[^/]+))?/(.+)")


def fetch(address: str) -> str:
    """Downloads a model's main file, and returns its path in the cache."""
    return _download(*_split(address))


def fetch_external_data(address: str, source: Source) -> None:
    """Downloads the data files of a fetched ONNX model, beside it."""
    repository, _, file = _split(address)
    # A branch may move between two downloads. The file lies in snapshots/COMMIT.
    commit = Path(source.name).parents[file.count("/")].name
    for location in dict.fromkeys(map(posixpath.normpath, source.parse().locations)):
        # The importer refuses a place outside the model's folder, and says so.
        if location.split("/")[0] not in ("", ".", ".."):
            _download(repository, commit, posixpath.join(posixpath.dirname(file), location))


def _split(address: str) -> tuple[str, str | None, str]:
    """The repository, the revision and the file."""
    found = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    parts = urllib.parse.unquote("/".join(filter(None, found.groups()))) if found else ""
    if not found or any(part in ("", ".", "..") for part in parts.split("/")):
        raise ModelError(
            f"{quoted(address)} is not of the form hf://OWNER/REPO/FILE or"
            " hf://OWNER/REPO@REVISION/FILE, as in hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    repository, revision, file = found.groups()
    return repository, revision and urllib.parse.unquote(revision), file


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
