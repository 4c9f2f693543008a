import copy

import peft
import pytest
import torch
from tiny_text_encoders import PARTS, build_text_encoder

import surestep
from surestep.runtime.executors.graphs import MOST_GRAPHS
from surestep.utils.arguments import tensors_in
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")


class Encoders:
    def __init__(self, name, device, dtype=torch.float32):
        self.device, self.plain = device, build_text_encoder(name).to(device, dtype)
        self.fast = surestep.accelerate(copy.deepcopy(self.plain), strict=True)
        self.tolerance = 1e-5 if dtype == torch.float32 else 1e-2

    def agree(self, seed=0, length=9, is_masked=False, **options):
        tokens = torch.randint(2, 20, (2, length), generator=torch.Generator().manual_seed(seed))
        tokens = tokens.to(self.device)
        if is_masked:
            options["attention_mask"] = (torch.arange(length) < 3 + seed).long().expand(2, -1).to(self.device)
        expected, result = (model(tokens, **options) for model in (self.plain, self.fast))
        assert type(result) is type(expected)
        pairs = zip(tensors_in(result), tensors_in(expected), strict=True)
        assert all(distance(ours, theirs) < self.tolerance for ours, theirs in pairs)
        return result[0]

    @property
    def graphs(self):
        return surestep.report(self.fast).graphs_captured


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}, {"is_masked": True}], ids=str)
@pytest.mark.parametrize("name", PARTS)
def test_one_graph_serves_every_prompt_with_the_same_bits(name, options, dtype, device):
    encoders = Encoders(name, device, dtype)
    outputs = [encoders.agree(seed, **options) for seed in (0, 1, 20, 0)]
    assert torch.equal(outputs[0], outputs[3]) and not torch.equal(outputs[0], outputs[1])
    # transformers reads a mask in Python unless a real capture is under way.
    assert encoders.graphs == (device.type == "cuda" or "is_masked" not in options), surestep.report(
        encoders.fast
    )


def add_lora(model):
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False), model)


def last_norm(model):
    return getattr(model, "text_model", model).final_layer_norm


CHANGES = {
    "in place": (lambda model: last_norm(model).weight.data.mul_(2), 1),
    "rebound": (lambda model: setattr(last_norm(model).weight, "data", 2 * last_norm(model).weight), 2),
    "a setting": (lambda model: setattr(last_norm(model), "eps", 1.0), 2),
    "a hook": (lambda model: last_norm(model).register_forward_hook(lambda *given: 2 * given[2]), 1),
    "a LoRA": (add_lora, 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_take_effect(name, device):
    encoders, (change, graphs) = Encoders("clip", device), CHANGES[name]
    before = encoders.agree()
    change(encoders.plain)
    change(encoders.fast)
    assert distance(encoders.agree(), before) > 1e-3 and distance(encoders.agree(), before) > 1e-3
    assert encoders.graphs == graphs


def test_the_config_is_followed_and_lengths_do_not_evict_each_other(device):
    encoders = Encoders("clip", device)
    encoders.agree()
    for model in (encoders.plain, encoders.fast):
        model.config.output_hidden_states = True
    for length in 2 * list(range(9, 10 + MOST_GRAPHS)):
        encoders.agree(length=length)
    assert encoders.graphs in (MOST_GRAPHS, MOST_GRAPHS + 1)  # transformers 5 adds hooks, which is a change.


@pytest.mark.gpu
def test_code_that_waits_for_the_gpu_costs_only_the_graph(monkeypatch):
    encoders, own = Encoders("clip", "cuda"), torch.nn.functional.layer_norm
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *rest: own(x + x.sum().item(), *rest))
    encoders.agree()
    encoders.agree()
    assert encoders.graphs == 0 and "waits for the GPU" in str(surestep.report(encoders.fast))
    assert torch.randn(2, device="cuda").isfinite().all()
