"""Text that is at fault gets an ArtifactError that says where."""

import json
import random
import sys

import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.ir import load_json, save_json
from tests.support import ir_samples as samples

KERNEL = save_json(samples.scheduled_product())
GRAPH = save_json(samples.graph())


def changed(text, key, /, **fields):
    """The text with other fields in the last node of a type."""
    document = json.loads(text)
    entry = next(entry for entry in reversed(document["nodes"]) if entry["type"] == key)
    for name, value in fields.items():
        entry["fields"][name] = value(entry["fields"][name]) if callable(value) else value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "line 1 column 1"),
        (KERNEL[:900], r"line \d+ column \d+"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (None, "expected str or bytes"),
        ("[]", "expected an object"),
        ("{}", '"format"'),
        ("[" * 100_000, "nested too deeply"),
        (KERNEL.replace('"version": 1', '"version": 2'), "version 2, which is newer"),
        (KERNEL.replace('"version": 1', '"version": true'), "positive integer"),
        (KERNEL.replace('"version": 1', '"version": 1, "version": 1'), "appears twice"),
        (KERNEL.replace('"pick": 0', '"pick": 0, "pick": 0'), r"\(Reduce\).*appears twice"),
        (KERNEL.replace('"pick": 0', '"pick": NaN'), 'field "pick": nan is not JSON'),
        (KERNEL.replace(', "pick": 0', ""), 'field "pick" is missing'),
        (KERNEL.replace('"sum.float32"', '"sum.text"'), "there is no combiner"),
        (KERNEL.replace('"spatial"', '"lane"'), r"nodes\[\d+\]"),
        (KERNEL.replace('"reduced"', '"lane"'), "must list reduced axes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damaged_text(text, problem):
    with pytest.raises(kiln.ArtifactError, match=problem):
        load_json(text)


@pytest.mark.parametrize(
    ("key", "fields", "problem"),
    [
        ("Op", {"name": "launch"}, "no operation"),
        ("Op", {"name": 3}, 'field "name" must be str'),
        ("Op", {"args": lambda args: args[:1]}, "takes 2 operands"),
        ("Op", {"args": lambda args: [args[0], {"ref": 0}]}, "operands of"),
        ("Op", {"args": [{"ref": 10**6}]}, "cyclic"),
        ("Op", {"args": [{"ref": -1}]}, "no earlier node"),
        ("Op", {"type": "int8"}, "does not give"),
        ("Op", {"colour": 1}, "no field"),
        ("Load", {"indices": []}, "2 axes but 0 indices"),
        ("Const", {"value": 300, "type": "int8"}, "does not fit"),
        ("Const", {"value": 0.1, "type": "float32"}, "does not fit"),
        ("Const", {"value": 1, "type": "bool"}, "needs a value"),
        ("Var", {"type": "text"}, "is not one of"),
        ("ndarray", {"shape": [4, 7]}, "96 bytes"),
        ("ndarray", {"dtype": "object"}, "is not one of"),
        ("ndarray", {"shape": [6, 4]}, "does not fit the tensor"),
        ("Compute", {"axes": lambda axes: axes[::-1]}, "an axis of its own"),
        ("Compute", {"axes": [], "shape": []}, "which nothing runs over"),
        ("Compute", {"dtype": "int8"}, "the body must be"),
        ("Reduce", {"pick": 1}, "pick"),
        ("Reduce", {"over": lambda over: over * 2}, "each once"),
        ("Step", {"primitive": "__init__"}, "no primitive"),
        ("LoopOf", {"position": 9}, "no loop number 9"),
    ],
)
def test_ill_typed_kernels(key, fields, problem):
    with pytest.raises(kiln.ArtifactError, match=rf"nodes\[\d+\] \(.*{problem}"):
        load_json(changed(KERNEL, key, **fields))


@pytest.mark.parametrize(
    ("key", "fields", "problem"),
    [
        ("operator", {"key": "os.system"}, "there is no operator"),
        ("Call", {"inputs": []}, r"\(Call\)"),
        ("Value", {"position": 1}, "no output at that position"),
        ("Graph", {"guards": []}, "lacks the guard"),
        ("Guard", {"message": "{0.__class__}"}, "braces"),
    ],
)
def test_ill_typed_graphs(key, fields, problem):
    with pytest.raises(kiln.ArtifactError, match=problem):
        load_json(changed(GRAPH, key, **fields))


def test_a_variable_cannot_claim_to_be_a_size():
    text = save_json(te.placeholder(te.var("n") + 5))
    with pytest.raises(kiln.ArtifactError, match="is_size"):
        load_json(changed(text, "Var", is_size=True))


def test_a_type_is_never_imported():
    with pytest.raises(kiln.ArtifactError, match=r'nodes\[0\]: node type "this.d" is unknown'):
        load_json(KERNEL.replace('"type": "', '"type": "this.d", "fields": {}}, {"type": "', 1))
    assert "this" not in sys.modules


def test_changed_kernels_are_refused_or_compile():
    choose, outcomes = random.Random(0), set()
    for _ in range(400):
        document = json.loads(KERNEL)
        number = choose.randrange(1, len(document["nodes"]))
        fields = document["nodes"][number]["fields"]
        reference = {"ref": choose.randrange(number)}
        values = [None, -1, 0, 7, True, "index", "int32", "add", [], reference, [reference] * 2]
        fields[choose.choice(list(fields))] = choose.choice([*values, reference, reference])
        try:
            A, R, _, schedule = load_json(json.dumps(document))
            kiln.lower([A], R, schedule)
            outcomes.add("lowered")
        except kiln.Error:
            outcomes.add("refused")
    assert outcomes == {"lowered", "refused"}
