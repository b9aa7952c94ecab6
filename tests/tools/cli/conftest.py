from types import SimpleNamespace

import pytest

from tensorkiln.tools.cli import main


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return call


@pytest.fixture
def succeeds(cli):
    def call(*arguments):
        result = cli(*arguments)
        assert (result.status, result.err) == (0, "")
        return result.out

    return call


@pytest.fixture
def fails(cli):
    def call(*arguments):
        result = cli(*arguments)
        assert (result.status, result.out) == (1, "")
        [message] = result.err.splitlines()
        assert message.startswith("error: ")
        return message

    return call
