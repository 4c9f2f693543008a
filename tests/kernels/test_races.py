"""Without TMA, a kernel runs only where it has beaten the library, and the result is kept on disk."""

import pytest
import torch

from surestep import ops
from surestep.cli.doctor import _print_races
from surestep.ops import backend, flash_attention, races
from surestep.ops.op import OPS
from surestep.utils.metrics import distance

RACES = [each.race for op in OPS for each in op.implementations if each.race]


@pytest.fixture
def new_process(new_machine, tmp_path, monkeypatch):
    """Forgets all but the disk."""
    from triton.runtime import cache

    def folder_for(key, own=cache.get_cache_manager):
        with monkeypatch.context() as patch:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path))
            return own(key)

    def forget():
        for race in RACES:
            monkeypatch.setattr(race, "_times", {})

    monkeypatch.setattr(cache, "get_cache_manager", folder_for)
    monkeypatch.setattr(backend, "uses_tma", False)
    forget()
    return forget


@pytest.fixture
def geglu(new_machine, launches):
    """The kernel that a call ends in."""

    def geglu():
        x, weight, bias = (torch.randn(shape).to(new_machine).half() for shape in ((5, 8), (16, 8), (16,)))
        assert (
            distance(ops.geglu(x, weight, bias), ops.geglu(x.double(), weight.double(), bias.double())) < 2e-3
        )
        return launches[-1]

    return geglu


@pytest.mark.parametrize(("ours", "kernel"), [(0.9, "masked_geglu"), (0.99, "gate")])
def test_the_first_result_decides_in_every_later_process(ours, kernel, geglu, new_process, monkeypatch):
    results = [races.Times(ours, 1), races.Times(2 - ours, 1)]
    monkeypatch.setattr(races.Race, "_run", lambda *_: results.pop(0))
    assert geglu() == kernel
    new_process()
    assert geglu() == kernel and len(results) == 1


def test_a_race_that_failed_or_whose_file_is_damaged_is_run_again(geglu, new_process, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(races.Race, "_run", out_of_memory)
    assert geglu() == "gate"
    monkeypatch.setattr(races.Race, "_run", lambda *_: races.Times(1, 2))
    new_process()
    assert geglu() == "masked_geglu"
    next(tmp_path.rglob("race.json")).write_text("[1,")
    monkeypatch.setattr(races.Race, "_run", lambda *_: races.Times(2, 1))
    new_process()
    assert geglu() == "gate"


@pytest.mark.parametrize("race", RACES, ids=lambda race: race.name)
def test_each_races_example_is_one_that_its_kernel_takes(race, new_machine, new_process):
    [implementation] = (each for op in OPS for each in op.implementations if each.race is race)
    args = race._example(lambda *shape: torch.empty(shape, device=new_machine, dtype=torch.float16))
    assert implementation.supports(*args)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)], ids=["cuda"])
def test_the_doctor_runs_and_shows_every_race(device, new_process, launches, capsys, monkeypatch):
    monkeypatch.setattr(flash_attention, "is_installed", lambda: False)
    _print_races(device)
    assert capsys.readouterr().out.count(" ms against ") == 2 * len(RACES) == 10
    assert {"masked_conv", "masked_geglu"} < set(launches)
