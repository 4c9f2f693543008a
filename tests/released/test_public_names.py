"""A program written against a release keeps working: its names, arguments, commands and flags all exist."""

import json
import pkgutil
from pathlib import Path

import pytest
from released import release_files

from surestep.bench import catalogue
from surestep.generation import job_lists

SURFACES = sorted(Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=SURFACES, ids=lambda file: file.parent.name)
def surface(request):
    return json.loads(request.param.read_bytes())


def positional(parameters):
    return [each for each in parameters if each[1].startswith("POSITIONAL")]


def test_every_name_takes_the_arguments_that_it_took(surface):
    assert len(surface["names"]) > 100
    for name, then in surface["names"].items():
        now = release_files.parameters_of(pkgutil.resolve_name(name))
        assert all(each in now for each in then), name
        assert positional(now)[: len(positional(then))] == positional(then), name
        added = [each for each in now if each not in then and not each[1].startswith("VAR")]
        assert not then or all(default != "required" for *_, default in added), name


def test_every_command_takes_the_flags_that_it_took(surface):
    now = release_files.command_flags()
    assert {name: set(flags) - set(now[name]) for name, flags in surface["flags"].items()} == {
        name: set() for name in surface["flags"]
    }


def test_every_job_key_workload_and_peer_is_known(surface):
    assert set(surface["job keys"]) <= job_lists._KEYS.keys()
    assert catalogue.expand_workloads(surface["bench names"])
    assert catalogue.parse_peers(",".join(surface["bench peers"])) == surface["bench peers"]
