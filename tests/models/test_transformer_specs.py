"""What people add to a transformer, for every one that has rewrites."""

import copy

import peft
import pytest
import torch
from diffusers.models import attention_dispatch
from tiny_models import CASES, Twins, first_cases, noise

from surestep.models import registry, spec_for
from surestep.parallel import batches
from surestep.utils.arguments import map_tensors, tensors_in
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)
SPECS = {name: spec for name in first_cases() if (spec := registry.spec_of_class(CASES[name].cls))}
TRANSFORMERS = [name for name, spec in SPECS.items() if spec.is_transformer and spec.rewrites]


def first_blocks(model):
    """One of each class, by name."""
    blocks = [(path, block) for path, block in model.named_modules() if spec_for(model).is_block(block)]
    return dict({type(block): (path, block) for path, block in reversed(blocks)}.values())


@pytest.mark.parametrize("name", [*TRANSFORMERS, "sd3.5", "wan-from-image", "cogvideox-5b"])
def test_a_hook_on_any_module_of_a_block_fires(name):
    def spoil(module, args, output):
        return map_tensors(lambda tensor: 1.5 * tensor, output)

    twins = Twins(name, strict=False)
    before, moved = twins.agree(SMALL), []
    for prefix, block in first_blocks(twins.fast).items():
        for path, module in block.named_modules(prefix=prefix):
            if not isinstance(module, torch.nn.ModuleList):
                with (
                    module.register_forward_hook(spoil),
                    twins.plain.get_submodule(path).register_forward_hook(spoil),
                ):
                    moved.append(distance(twins.agree(SMALL), before) > 10 * twins.tolerance)
    assert sum(moved) > max(15, len(moved) / 2) and twins.report.plain_calls == 0


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_users_processors_are_called(name):
    def set_own(model):
        for block in first_blocks(model).values():
            for layer in [layer for layer in block.modules() if hasattr(layer, "processor")]:

                class Halving(type(layer.processor)):
                    def __call__(self, *args, **kwargs):
                        return map_tensors(lambda tensor: tensor / 2, super().__call__(*args, **kwargs))

                # The layer passes only the arguments that the processor's signature names.
                Halving.__call__.__wrapped__ = type(layer.processor).__call__
                layer.processor = copy.copy(layer.processor)
                layer.processor.__class__ = Halving

    twins = Twins(name, strict=False)
    twins.follow(set_own, size=SMALL)
    assert "Halving" in str(twins.report) and twins.report.plain_calls == 0


@pytest.mark.diffusers("0.38")  # Z-Image used to send a mask in every call.
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen-image", {"encoder_hidden_states_mask": None}),
        ("z-image", {"cap_feats": [noise(7, 24), noise(9, 24)]}),
    ],
)
def test_a_back_end_that_takes_no_mask_passes_the_probe(name, changes, unchecked, monkeypatch):
    def without_masks(attn_mask=None, **kwargs):
        assert attn_mask is None
        return 2 * own(**kwargs)

    backends, key = attention_dispatch._AttentionBackendRegistry._backends, "_native_math"
    own, twins = backends[key], Twins(name, graphs=False)
    monkeypatch.setitem(backends, key, without_masks)
    with attention_dispatch.attention_backend(key):
        doubled = twins.agree(SMALL, **changes)
    assert distance(twins.agree(SMALL, **changes), doubled) > 1e-3
    assert (twins.report.fast_calls, twins.report.fallbacks) == (2, [])


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize("name", ["qwen-image", "z-image"])  # Their processors do without a dropout.
def test_attention_may_end_without_a_dropout_or_in_another_layer(name):
    def last_layers(model):
        return [layer.to_out for layer in model.modules() if hasattr(layer, "to_out")]

    twins = Twins(name, strict=False)
    for layers in (*last_layers(twins.plain), *last_layers(twins.fast)):
        del layers[1]
    twins.agree(SMALL)
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])
    twins.follow(lambda model: last_layers(model)[0].append(Doubling()), size=SMALL)
    assert twins.report.plain_calls == 0 and "Doubling" in str(twins.report)


@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if hasattr(CASES[name].cls, "add_adapter")])
def test_a_lora_on_every_linear_layer_stays_fast(name, device):
    def add_loras(model):
        model.add_adapter(peft.LoraConfig(r=2, target_modules="all-linear"))
        for key, weight in model.named_parameters():
            if "lora_" in key:
                weight.copy_(0.2 * noise(*weight.shape))

    twins = Twins(name, device)
    twins.follow(add_loras, size=SMALL)
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


@pytest.mark.parametrize("samples", [3, 7, 16])  # Some are as many as the prompt's or the image's tokens.
@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if spec.parallel == "batch"])
def test_the_shards_of_a_batch_make_up_the_whole(name, samples, monkeypatch):
    case, shards = CASES[name], []
    model, inputs = case.build(), case.inputs(samples, 4, 4)
    expected = tensors_in(model(**inputs))
    batches.shard(model)
    monkeypatch.setattr(batches, "gather", lambda own, lengths: own)
    monkeypatch.setattr(batches.dist, "get_world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(batches.dist, "get_rank", lambda rank=rank: rank)
        shards.append(tensors_in(model(**inputs)))
    for whole, *parts in zip(expected, *shards, strict=True):
        assert len(parts[0]) < len(whole) and distance(torch.cat(parts), whole) < 1e-5
