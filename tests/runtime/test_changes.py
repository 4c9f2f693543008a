"""A change after the first run takes effect on the next call. These run with graphs, also on a CPU."""

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0, IPAdapterAttnProcessor2_0
from tiny_models import Twins, add_lora, noise, seeded

from surestep.runtime import dispatch
from surestep.utils.metrics import distance
from surestep.weights.packing import packed

pytestmark = pytest.mark.usefixtures("cpu_graphs")


def scaled_weights(model):
    return {name: 1.1 * weight for name, weight in model.state_dict().items()}


def rebind(model):
    for weight in model.parameters():
        weight.data = 1.1 * weight.data


CHANGES = {
    "in place": lambda model: [weight.data.mul_(1.1) for weight in model.parameters()],
    "rebound": rebind,
    "loaded": lambda model: model.load_state_dict(scaled_weights(model)),
    "assigned": lambda model: model.load_state_dict(scaled_weights(model), assign=True),
    "a setting": lambda model: setattr(model.mid_block.resnets[0], "output_scale_factor", 3.0),
    "the config": lambda model: model.register_to_config(center_input_sample=True),
    "a layer": lambda model: setattr(model.mid_block.resnets[0], "nonlinearity", torch.nn.Tanh()),
    "FreeU": lambda model: model.enable_freeu(s1=0.9, s2=0.2, b1=1.3, b2=1.4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_takes_effect_and_stays_fast(change, device):
    twins = Twins("sd15", device)
    twins.follow(CHANGES[change])
    assert (twins.report.fast_calls, twins.report.fallbacks) == (6, []) and twins.report.graphs_captured


def test_adapter_residuals_added_in_place_between_blocks(device):
    twins = Twins("sd15", device)
    residuals = [noise(2, 32, 8, 12), 5 + noise(2, 64, 4, 6)]
    assert (
        distance(twins.agree(calls=3, down_intrablock_additional_residuals=residuals), twins.agree()) > 0.01
    )
    assert twins.report.fallbacks == []


def test_layers_within_a_lora_are_packed_and_not_called(device, monkeypatch):
    twins = Twins("sd15", device)
    for model in (twins.plain, twins.fast):
        add_lora(model)
    twins.agree(calls=3)
    attention = twins.fast.mid_block.attentions[0].transformer_blocks[0].attn1
    assert packed([layer.weight for layer in (attention.to_q, attention.to_k, attention.to_v)]) is not None
    called, run_block = [], dispatch.run_block
    monkeypatch.setattr(dispatch, "run_block", lambda *args: called.append(args[0]) or run_block(*args))
    twins.agree((1, 4, 4))
    assert called and not {attention.to_q, attention.to_out[0]} & set(called)


@pytest.mark.parametrize("unusual", [{"lora_bias": True}, {"lora_dropout": 0.5}], ids=str)
def test_an_unusual_lora(unusual, device):
    Twins("sd15", device).follow(lambda model: (add_lora(model, **unusual), model.eval()))


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_lora_from_loading_to_unloading(name, device):
    twins = Twins(name, device)
    twins.follow(add_lora)
    twins.follow(lambda model: model.set_adapters("default", 0.5))
    twins.follow(lambda model: None, cross_attention_kwargs={"scale": 0.3})
    twins.follow(lambda model: model.disable_adapters())
    twins.follow(lambda model: model.enable_adapters())
    twins.follow(lambda model: model.fuse_lora(lora_scale=2.0))
    twins.follow(lambda model: (model.unfuse_lora(), model.unload_lora()))
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


def test_sweeping_a_lora_needs_one_graph(device):
    twins = Twins("sd15", device)
    for model in (twins.plain, twins.fast):
        add_lora(model)
    for strength in (0.2, 0.5, 0.8, 1.3):
        for model in (twins.plain, twins.fast):
            model.set_adapters("default", strength)
        twins.agree()
        twins.agree(cross_attention_kwargs={"scale": strength})
    # One with and one without the argument.
    assert twins.report.graphs_captured == 2


def test_sweeping_a_controlnet_needs_one_graph(device):
    twins = Twins("controlnet", device)
    outputs = [twins.agree(conditioning_scale=strength) for strength in (0.2, 0.5, 1.0, 1.3)]
    assert distance(outputs[0], outputs[1]) > 0.1
    assert twins.report.graphs_captured == 1
    twins.agree(calls=3, guess_mode=True)


def add_ip_adapter(model):
    processors = {}
    for name in model.attn_processors:
        if "attn2" in name:
            width = model.get_submodule(name.removesuffix(".processor")).query_dim
            processors[name] = seeded(IPAdapterAttnProcessor2_0, width, 24).to(model.device)
        else:
            processors[name] = AttnProcessor2_0()
    model.set_attn_processor(processors)


def test_sweeping_an_ip_adapter_needs_one_graph(device):
    twins = Twins("sd15", device)
    for model in (twins.plain, twins.fast):
        add_ip_adapter(model)
    outputs = []
    for strength in (1.0, 0.6, 0, 2.0):
        for processor in [*twins.plain.attn_processors.values(), *twins.fast.attn_processors.values()]:
            if isinstance(processor, IPAdapterAttnProcessor2_0):
                processor.scale[0] = strength
        outputs.append(twins.agree(encoder_hidden_states=(noise(2, 7, 24), [noise(2, 1, 4, 24)])))
    assert distance(outputs[2], outputs[3]) > 0.01
    assert (twins.report.fallbacks, twins.report.graphs_captured) == ([], 1)


def test_a_subclass_follows_the_scale_of_a_lora(device):
    twins = Twins("sd15", device)
    twins.fast.__class__ = type("Own", (type(twins.plain),), {})
    twins.follow(add_lora)
    twins.follow(lambda model: None, cross_attention_kwargs={"scale": 0.3})
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])
