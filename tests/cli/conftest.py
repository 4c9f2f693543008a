import sys

import pytest

from surestep.cli.app import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run `surestep` in an empty folder. Returns its exit status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["surestep", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def assert_refused(command):
    def assert_refused(*words, saying):
        status, _, errors = command(*words)
        assert status == 1
        assert errors.startswith("surestep: ") and errors.count("\n") == 1 and saying in errors

    return assert_refused
