"""The listings and the table of passes in docs/architecture.md are those of today's compiler."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from tensorkiln.pipeline.driver import PASSES
from tensorkiln.tools.cli import main

PAGE = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
LISTINGS = re.findall(r"```console\n\$ tensorkiln (.*?)\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize(("command", "listing"), LISTINGS, ids=[x.split()[-1] for x, _ in LISTINGS])
def test_a_listing(command, listing, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    with pytest.raises(SystemExit, match=r"^0$"):
        main(shlex.split(command))
    pattern = re.sub(r"^ *\.\.\.\n", "...", f"...\n{listing}...\n", flags=re.MULTILINE)
    out = capsys.readouterr().out
    assert doctest.OutputChecker().check_output(pattern, out, doctest.ELLIPSIS), out


def test_every_level_is_shown():
    shown = {command.split()[-1] for command, _ in LISTINGS}
    assert {x.level for x in PASSES if x.name in shown} == {x.level for x in PASSES}


def test_the_table_of_passes():
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \| (yes )?\|", PAGE, re.MULTILINE)
    assert rows == [(x.name, x.level, "yes " if x.instead else "") for x in PASSES]
