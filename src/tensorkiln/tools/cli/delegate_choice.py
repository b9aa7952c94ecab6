"""What `--delegate` and `--delegate-option` say."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime import container
from tensorkiln.runtime.delegates.interface import Delegate, resolve_delegate


@dataclasses.dataclass(frozen=True)
class DelegateChoice:
    name: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, name: str | None, arguments: Sequence[str]) -> "DelegateChoice":
        options = {}
        for argument in arguments:
            key, equals, text = argument.partition("=")
            if not key or not equals:
                raise InputError(
                    "--delegate-option takes KEY=VALUE, such as float16=true, not"
                    f" {quoted(argument)}"
                )
            if key in options:
                raise InputError(
                    f"--delegate-option gives {quoted(key)} twice; give it once, with a JSON list"
                    " for several values"
                )
            options[key] = _value(key, text)
        return cls(name, options)

    def __bool__(self) -> bool:
        return self.name is not None or bool(self.options)

    def for_onnx(self) -> Delegate | None:
        if self.name is None and self.options:
            raise InputError("--delegate-option needs a delegate; add --delegate NAME")
        return None if self.name is None else resolve_delegate(self.name, self.options)

    def for_saved(self, path: str) -> Delegate | None:
        """The file keeps the options that are not given. None leaves it as it is."""
        if not self:
            return None
        if (saved := container.load(path, verify=False).delegation) is None:
            raise InputError(
                f"{quoted(path)} is compiled without a delegate; compile its ONNX file with"
                " --delegate"
            )
        if self.name not in (None, saved.name):
            raise InputError(
                f"{quoted(path)} is compiled for the delegate {quoted(saved.name)}, not for"
                f" {quoted(self.name)}; leave --delegate out"
            )
        return resolve_delegate(saved.name, {**saved.options, **self.options})


def _value(key: str, text: str) -> Any:
    try:
        # The delegates' messages spell these as Python does.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        if not text.startswith(("[", "{")):
            return text
    raise InputError(
        f"--delegate-option {quoted(key)}: {quoted(text)} is not JSON; put double quotes around"
        """ each name, and single ones around it all, as in 'devices=["a", "b"]'"""
    )
