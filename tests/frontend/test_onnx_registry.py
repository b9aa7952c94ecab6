"""The converters agree with ONNX's schemas, and with the documentation."""

import inspect
import re
from pathlib import Path

import onnx
import pytest

from tensorkiln.frontend import importer  # noqa: F401 (it registers the converters)
from tensorkiln.frontend.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET, find_converter

REFUSED_ATTRIBUTES = {"value_string", "value_strings"}


def versions(op_type):
    opsets = range(OLDEST_OPSET, min(NEWEST_OPSET, onnx.defs.onnx_opset_version()) + 1)
    return [(n, onnx.defs.get_schema(op_type, n)) for n in opsets if onnx.defs.has(op_type, n)]


@pytest.mark.parametrize("op_type", sorted(name for domain, name in CONVERTERS if not domain))
def test_every_version_is_converted_with_its_own_inputs_and_defaults(op_type):
    for opset, schema in versions(op_type):
        signature = inspect.signature(find_converter(op_type, opset))
        required = {name: None for name, spec in schema.attributes.items() if spec.required}
        for count in (schema.min_input, min(schema.max_input, 9)):
            signature.bind("node", *range(count), **required)
        for name, spec in schema.attributes.items():
            if name in REFUSED_ATTRIBUTES:
                continue
            default = signature.parameters[name].default
            if spec.default_value.type:
                value = onnx.helper.get_attribute_value(spec.default_value)
                value = value.decode() if isinstance(value, bytes) else value
                assert default == pytest.approx(value), (opset, name)


def test_the_documentation_lists_the_registered_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    section = page.split("## Operators")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(CONVERTERS)
