"""The log: what loads, what is ignored, and what a compilation takes from it."""

import dataclasses
import json
from pathlib import Path

import pytest

import tensorkiln as kiln
from tensorkiln.options import tuning_log
from tensorkiln.options.tuning_log import Record, setting
from tensorkiln.target.machines import resolve
from tensorkiln.tools.cli import main
from tests.support.compiling import decisions_of
from tests.support.faulty_trials import dense

SAMPLE = Path(__file__).parent / "version1.jsonl"


def record(key="k", outcome="wins", ratio=0.9, threads=1, **choices):
    machine = tuning_log.cpu_model(), resolve(None).name, threads
    return Record(*machine, key, setting(choices), outcome, ratio, 0.01)


def log_of(path, *records):
    path.write_bytes(b"".join(x.line() for x in records))
    return path


def tuned(log, threads=1):
    target = resolve(None)
    return dict(dict(tuning_log.tuned_choices([target], log, threads)).get(target.name, ()))


def code(model):
    return model._artifact.variants[-1].code


@pytest.fixture(scope="module")
def win():
    [key] = decisions_of(dense())
    return record(key, unroll=8)


def test_a_log_changes_the_code_and_carries_over(tmp_path, win, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    log, other = log_of(tmp_path / "log", win), dense(name="other")
    assert code(kiln.compile(other)) != code(kiln.compile(other, tuning=log))
    assert code(kiln.compile(dense(97))) == code(kiln.compile(dense(97), tuning=log))
    tuning_log.append(log, dataclasses.replace(win, outcome="withdrawn"))
    assert code(kiln.compile(other)) == code(kiln.compile(other, tuning=log))


@pytest.mark.parametrize("command", ["compile", "inspect", "run", "bench", "verify"])
def test_the_commands_take_a_log(tmp_path, win, command, monkeypatch):
    from tensorkiln.options.choices import Choices

    (tmp_path / "m.onnx").write_bytes(dense().SerializeToString())
    taken, pick = [], Choices.pick
    monkeypatch.setattr(Choices, "pick", lambda *a: taken.append((a[1], pick(*a))) or pick(*a))
    more = {"compile": ["-o", str(tmp_path / "m.kiln")], "bench": ["--runs", "1"]}.get(command, [])
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                command,
                str(tmp_path / "m.onnx"),
                "--tuning",
                str(log_of(tmp_path / "log", win)),
                *more,
            ]
        )
    assert ("unroll", 8) in taken


def test_the_released_sample_loads_whole():
    records = tuning_log.read(SAMPLE)
    assert b"".join(x.line() for x in records) == SAMPLE.read_bytes()
    [winner] = tuning_log.winners(records).values()
    assert winner.choices == (("tile", "4x3x8"),)
    assert winner.key in decisions_of(dense())


def test_a_line_may_be_cut_anywhere(tmp_path):
    first, last, path = record("a", tile="x"), record("b", tile="y"), tmp_path / "log"

    def read():
        with pytest.warns(RuntimeWarning, match="1 damaged line"):
            return tuning_log.read(path)

    for length in range(1, len(last.line()) - 1):
        for before in (b"", first.line()):
            path.write_bytes(before + last.line()[:length])
            assert read() == [first] * bool(before)
        path.write_bytes(path.read_bytes() + last.line())  # as `cat` would join two logs
        assert read() == [first, last]
        path.write_bytes(last.line()[:length])
        tuning_log.append(path, first)
        assert read() == [first]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("end", [b"\r", b"\r\n", b"\r\r\n", b"", b" \n\n", b"\n\xef\xbb\xbf"])
def test_no_line_is_lost_however_lines_end(tmp_path, end):
    records, path = [record(key, tile=key) for key in "abcd"], tmp_path / "log"
    path.write_bytes(end + b"".join(x.line().strip() + end for x in records[:3]))
    assert tuning_log.read(path) == records[:3]
    tuning_log.append(path, records[3])
    assert tuning_log.read(path) == records


@pytest.mark.parametrize(("old", "new"), [(b"wins", b"Wins"), (b'"k"', b'"\xe9"'), (b"}\n", b"\n")])
def test_a_line_that_cannot_count_is_reported(tmp_path, old, new):
    good = record().line()
    (tmp_path / "log").write_bytes((good + good.replace(old, new) + good).replace(b"\n", b"\r"))
    with pytest.warns(RuntimeWarning, match="from line 2 on"):
        assert tuning_log.read(tmp_path / "log") == [record()] * 2


def test_logs_merge_in_any_order(tmp_path):
    a = log_of(tmp_path / "a", record(ratio=0.9, tile="a"), record("j", tile="j"))
    b = log_of(tmp_path / "b", record(ratio=0.8, tile="b"), record("j", "withdrawn", tile="j"))
    assert tuned([a, b]) == tuned([b, a]) == {"k": (("tile", "b"),)}


def test_choices_about_threads_hold_only_for_their_number(tmp_path):
    log = log_of(tmp_path / "log", record(threads=2, tile="a", parallel=False))
    assert tuned(log, 2) == {"k": (("parallel", False), ("tile", "a"))}
    assert tuned(log, 8) == {"k": (("tile", "a"),)}
    tuning_log.append(log, record(outcome="loses", threads=8, tile="a"))
    assert tuned(log, 8) == {}


def test_a_log_for_another_cpu_is_ignored(tmp_path, win):
    log = log_of(tmp_path / "log", dataclasses.replace(win, cpu="Another CPU"))
    with pytest.warns(RuntimeWarning, match='is ignored: it is for another CPU \\("Another CPU"'):
        assert code(kiln.compile(dense(), tuning=log)) == code(kiln.compile(dense()))


def test_a_log_from_a_device_serves_for_compiling_elsewhere(tmp_path, win):
    target = "aarch64" if resolve(None).architecture == "x86_64" else "x86-64-v3"
    log = log_of(tmp_path / "log", dataclasses.replace(win, cpu="Another CPU", target=target))
    assert code(kiln.compile(dense(), target=target, tuning=log)) != code(
        kiln.compile(dense(), target=target)
    )


@pytest.mark.parametrize(
    "change", [{"ratio": None}, {"choices": {"tile": [1]}}, {"key": 3}, {"ratio": -1}]
)
def test_a_damaged_line_is_skipped_with_a_warning(tmp_path, change):
    bad = json.dumps(json.loads(record().line()) | change, separators=(",", ":"))
    (tmp_path / "log").write_bytes(bad.encode() + b"\n" + record("good", tile="a").line())
    with pytest.warns(RuntimeWarning, match="from line 1 on"):
        assert list(tuned(tmp_path / "log")) == ["good"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the tuning log"),
        (b"\x08\x0a binary\n", "is no tuning log"),
        (b'{"name": "other"}\n', "is no tuning log"),
        (b'{"version":2}\n', "of version 2.*upgrade"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(kiln.ArtifactError, match=message):
        kiln.compile(dense(), tuning=tmp_path / "log")
