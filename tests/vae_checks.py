"""Checks that the tests of several video VAEs share."""

import copy

from tiny_models import CASES, Twins

import surestep
from surestep.utils.metrics import distance

SMALL = (1, 4, 4)


def twins_with(name, settings, device="cpu", strict=True):
    """Of a case with some other settings."""
    twins, case = Twins(name, device), CASES[name]
    twins.case = case._replace(settings=case.settings | settings)
    twins.plain = twins.case.build(device)
    twins.fast = surestep.accelerate(copy.deepcopy(twins.plain), strict=strict)
    return twins


def assert_all_fast(model):
    report = surestep.report(model)
    assert (report.plain_calls, report.fallbacks, report.blocks_fast) == (0, [], report.blocks_total)
    assert report.fast_calls > 0


def assert_every_hook_is_heeded(name):
    """On one module of each kind in each place, since the levels repeat."""
    twins, half = Twins(name, strict=False), name.rpartition("-")[2] + "r"
    paths = {
        (type(module), *(word for word in path.split(".") if not word.isdigit())): path
        for path, module in twins.fast.named_modules()
        if path.startswith(half) and "mid_block.resnets" not in path and not hasattr(module, "__len__")
    }
    before = twins.agree(SMALL)

    def spoil(module, args, output):
        return output * 1.5 + 0.5

    for path in paths.values():
        first, second = (model.get_submodule(path) for model in (twins.plain, twins.fast))
        with first.register_forward_hook(spoil), second.register_forward_hook(spoil):
            assert distance(twins.agree(SMALL), before) > 10 * twins.tolerance, path
    assert len(paths) > 15 and twins.report.plain_calls == 0


def assert_runs_on_kernels(name, device, dtype, launches, monkeypatch):
    if device.type == "cpu":  # Interpreted, the probes take minutes.
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    twins = Twins(name, device, dtype)
    twins.agree(SMALL)
    assert "pad_clip" in launches and not {"moments", "coarsen"} & set(launches)
    assert_all_fast(twins.fast)
