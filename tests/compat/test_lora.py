"""`onediffx.lora`, against the sum that a LoRA stands for."""

import pytest
import safetensors.torch
import tiny_pipelines
from tiny_loras import diffusers_layout, has_weights, kohya_layout, peft_layout, random_factors, weights_of
from tiny_pipelines import draw

from onediffx import compile_pipe, lora
from surestep.utils.metrics import distance


def drawn_with(scales, text_gain=1.0, unet_gain=1.0):
    """By the seed of each LoRA."""
    pipe = tiny_pipelines.sd()
    for seed, scale in scales.items():
        for part, name, down, up in random_factors(pipe, seed):
            layers = {
                key.removeprefix("text_model."): layer for key, layer in getattr(pipe, part).named_modules()
            }
            weight = layers[name.removeprefix("text_model.")].weight
            gain = unet_gain if part == "unet" else text_gain
            weight += scale * gain * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    return draw(pipe)


@pytest.fixture
def pipe():
    return compile_pipe(tiny_pipelines.sd())


@pytest.mark.parametrize(
    ("layout", "gains"), [(kohya_layout, (0.5, 1.5)), (peft_layout, ()), (diffusers_layout, ())]
)
def test_a_lora_is_fused_and_unfused(layout, gains, pipe, assert_fast):
    base, bare = weights_of(pipe), draw(pipe)
    lora.load_and_fuse_lora(pipe, layout(pipe), lora_scale=0.8, offload_device="cpu", use_cache=True)
    assert (
        distance(draw(pipe), expected := drawn_with({0: 0.8}, *gains))
        < 1e-5
        < 1e-2
        < distance(expected, bare)
    )
    assert lora.get_active_adapters(pipe) == ["default_0"]
    lora.unfuse_lora(pipe)
    assert has_weights(pipe, base) and lora.get_active_adapters(pipe) == []
    assert_fast(pipe)


def test_a_file_is_read_with_onediffs_options(pipe, tmp_path):
    bare = draw(pipe)
    safetensors.torch.save_file(kohya_layout(pipe), tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="no option weights_name"):
        lora.load_and_fuse_lora(pipe, tmp_path, weights_name="a.safetensors")
    lora.load_and_fuse_lora(pipe, tmp_path, weight_name="a.safetensors", offload_weight="lora")
    expected = drawn_with({0: 1}, 0.5, 1.5)
    assert distance(draw(pipe), expected) < 1e-5 < 1e-2 < distance(expected, bare)


def test_adapters_are_set_and_deleted_with_their_own_weights(pipe):
    with pytest.raises(RuntimeError, match="no LoRA"):
        lora.set_and_fuse_adapters(pipe, "a")
    lora.load_and_fuse_lora(pipe, peft_layout(pipe, seed=0), "a")
    with pytest.warns(UserWarning, match="loaded already"):
        lora.load_and_fuse_lora(pipe, peft_layout(pipe, seed=5), "a")
    with pytest.warns(UserWarning, match="on top of a"):
        lora.load_and_fuse_lora(pipe, peft_layout(pipe, seed=1), "b")
    lora.load_lora_and_optionally_fuse(pipe, peft_layout(pipe, seed=2), "c", fuse=False)
    assert distance(draw(pipe), drawn_with({0: 1, 1: 1})) < 1e-5
    with pytest.warns(UserWarning, match="no adapter named x"):
        lora.set_and_fuse_adapters(pipe, ["x", "b", "c"], [9, 0.5, 1.5])
    lora.delete_adapters(self=pipe, adapter_names="c")
    assert distance(draw(pipe), drawn_with({1: 0.5})) < 1e-5
    lora.set_and_fuse_adapters(pipe, adapter_weights=0.3)
    assert distance(draw(pipe), drawn_with({0: 0.3, 1: 0.3})) < 1e-5
    with pytest.raises(KeyError, match="c"):
        lora.delete_adapters(pipe, ["a", "c"])
    lora.delete_adapters(pipe)
    assert has_weights(pipe, weights_of(tiny_pipelines.sd()))


def test_a_file_that_is_no_lora_is_a_value_error(pipe):
    with pytest.raises(ValueError, match="no LoRA factor"):
        lora.load_and_fuse_lora(pipe, pipe.unet.state_dict())
