"""Rewrites get their weights from the source, and only while their block is acquired."""

from contextlib import contextmanager

import pytest
import torch
from tiny_models import CASES, Twins

from surestep.models import spec_for
from surestep.runtime.attachment import engine_of, models_in
from surestep.runtime.executors.graphs import Pool
from surestep.weights.channels_last import as_stored
from surestep.weights.source import Resident

SMALL = (1, 4, 4)


class Streamed(Resident):
    """A block's weights are NaN, except while it is acquired."""

    def __init__(self, model):
        self.values, self.blocks = {}, set(filter(spec_for(model).is_block, model.modules()))
        for weight in {weight for block in self.blocks for weight in block.parameters()}:
            self.values[weight] = weight.clone()
            weight.fill_(torch.nan)

    @contextmanager
    def acquire(self, block):
        missing = (
            [weight for weight in block.parameters() if as_stored(weight).isnan().any()]
            if block in self.blocks
            else []
        )
        for weight in missing:
            as_stored(weight).copy_(self.values[weight])
        try:
            yield
        finally:
            for weight in missing:
                as_stored(weight).fill_(torch.nan)

    def graph_key(self):
        return None


class Doubled(Resident):
    """Patches what rewrites read, and leaves the layers as they are."""

    def __init__(self):
        self.read = set()

    def get(self, layer, name):
        if (value := super().get(layer, name)) is None:
            return None
        self.read.add((layer, name))
        return 2 * value


def use(source, model):
    engine = engine_of(model)
    engine.configure(engine.options, Pool(), source)


@pytest.mark.parametrize("name", ["sdxl", "svd", "flux", "wan", "wan-vae-decode", "cogvideox-vae-encode"])
def test_each_block_is_acquired_while_it_runs(name):
    twins = Twins(name)
    use(Streamed(twins.fast), twins.fast)
    twins.agree(SMALL, calls=2)
    assert twins.report.fast_calls == 2 and any(weight.isnan().any() for weight in twins.fast.parameters())


@pytest.mark.parametrize("name", ["vae-encode", "video-vae-decode", "wan-vae-decode", "cogvideox-vae-encode"])
def test_each_block_is_acquired_while_its_bands_run(name, room):
    twins = Twins(name)
    half = twins.fast.encoder if name.endswith("encode") else twins.fast.decoder
    model = twins.fast if engine_of(twins.fast) else half
    use(Streamed(model), model)
    with pytest.warns(UserWarning, match="rerun in slices"):
        twins.agree(SMALL)
    assert (twins.report.fast_calls, len(twins.report.fallbacks)) == (1, 1)


def test_fallbacks_and_plain_calls_acquire_too_and_no_graph_is_captured(cpu_graphs):
    twins = Twins("sd15", strict=False)
    use(Streamed(twins.fast), twins.fast)
    for model in (twins.plain, twins.fast):
        model.mid_block.resnets[0].dropout.register_forward_hook(lambda *_: None)
    with torch.autocast("cpu", torch.bfloat16):
        twins.agree(SMALL)
    twins.agree(SMALL, calls=3)
    reasons = " ".join(reason for *_, reason in twins.report.fallbacks)
    assert "Dropout that has a hook" in reasons
    assert (twins.report.plain_calls, twins.report.graphs_captured) == (1, 0)


@pytest.mark.parametrize(
    "name", ["sd15", "svd", "flux", "sd3.5", "wan", "wan-vae-decode", "cogvideox-vae-decode"]
)
def test_what_the_source_gives_is_what_the_rewrites_use(name):
    twins, source = Twins(name), Doubled()
    before = twins.agree(SMALL)
    for model in models_in(twins.fast).values():
        use(source, model)
    CASES[name].run(twins.fast, SMALL)
    for path, layer in twins.fast.named_modules():
        for key, weight in twins.plain.get_submodule(path).named_parameters(recurse=False):
            weight *= 1 + ((layer, key) in source.read)
    twins.tolerance = 1e-3  # Doubled weights make these models less stable.
    assert not torch.allclose(twins.agree(SMALL), before, rtol=0.1)
