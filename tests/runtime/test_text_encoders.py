import copy
from types import MethodType

import peft
import pytest
import torch
from recorded_graphs import RecordedGraph
from tiny_text_encoders import LANGUAGE_MODELS, PIPELINE_PARTS, build_text_encoder
from torch.utils._python_dispatch import _get_current_dispatch_mode

import surestep
from surestep.runtime.executors.graphs import MOST_GRAPHS
from surestep.utils.arguments import tensors_in
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")


def cache_in(output):
    fields = output.values() if isinstance(output, dict) else output
    return next((field for field in fields if hasattr(field, "get_seq_length")), None)


def all_tensors(output):
    layers = getattr(cache_in(output), "layers", [])
    return tensors_in((output, [(layer.keys, layer.values) for layer in layers]))


class Encoders:
    def __init__(self, name, device, dtype=torch.float32, graphs="auto", **settings):
        self.device, self.plain = device, build_text_encoder(name, **settings).to(device, dtype)
        self.fast = surestep.accelerate(copy.deepcopy(self.plain), strict=True, graphs=graphs)
        self.tolerance = 1e-5 if dtype == torch.float32 else 1e-2

    def agree(self, *prompt, **options):
        return self.outputs(*prompt, **options)[0][0]

    def outputs(self, seed=0, length=9, is_masked=False, **options):
        """Ours and the plain model's, which must agree."""
        tokens = torch.randint(2, 20, (2, length), generator=torch.Generator().manual_seed(seed))
        tokens = tokens.to(self.device)
        if is_masked:
            options["attention_mask"] = (torch.arange(length) < 3 + seed).long().expand(2, -1).to(self.device)
        expected, result = (model(tokens, **options) for model in (self.plain, self.fast))
        assert type(result) is type(expected)
        pairs = zip(all_tensors(result), all_tensors(expected), strict=True)
        assert all(distance(ours, theirs) < self.tolerance for ours, theirs in pairs)
        return result, expected

    @property
    def graphs(self):
        return surestep.report(self.fast).graphs_captured


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}, {"is_masked": True}], ids=str)
@pytest.mark.parametrize("name", PIPELINE_PARTS)
def test_one_graph_serves_every_prompt_with_the_same_bits(name, options, dtype, device):
    encoders = Encoders(name, device, dtype)
    outputs = [encoders.agree(seed, **options) for seed in (0, 1, 20, 0)]
    assert torch.equal(outputs[0], outputs[3]) and not torch.equal(outputs[0], outputs[1])
    # transformers reads a mask in Python unless a real capture is under way.
    assert encoders.graphs == (device.type == "cuda" or "is_masked" not in options), surestep.report(
        encoders.fast
    )


@pytest.fixture
def seen_captures(monkeypatch):
    """transformers leaves a mask unread within a capture. Let it see the CPU's stand-in as one."""
    own = torch.cuda.is_current_stream_capturing

    def is_capturing():
        return type(_get_current_dispatch_mode()) is RecordedGraph or (torch.cuda.is_available() and own())

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", is_capturing)


PIPELINES_OPTIONS = {
    "z-image": {"output_hidden_states": True},
    "flux2 klein": {"output_hidden_states": True, "use_cache": False},
    "as a tuple": {"return_dict": False},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("caller", PIPELINES_OPTIONS)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_one_graph_serves_a_language_models_padded_prompts(name, caller, dtype, device, seen_captures):
    encoders, options = Encoders(name, device, dtype), PIPELINES_OPTIONS[caller]
    outputs = [encoders.agree(seed, is_masked=True, **options) for seed in (0, 1, 4, 0)]
    assert torch.equal(outputs[0], outputs[3]) and not torch.equal(outputs[0], outputs[1])
    assert encoders.graphs == 1, surestep.report(encoders.fast)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_each_output_has_a_kv_cache_of_its_own(name, device, seen_captures):
    encoders, token = Encoders(name, device), torch.full((2, 1), 5, device=device)
    outputs = [encoders.outputs(seed, is_masked=True) for seed in range(3)]
    for ours, theirs in outputs:
        continued = encoders.fast(token, past_key_values=ours.past_key_values)[0]
        assert distance(continued, encoders.plain(token, past_key_values=theirs.past_key_values)[0]) < 1e-5
        assert cache_in(ours).get_seq_length() == 10
    assert cache_in(encoders.outputs(is_masked=True)[0]).get_seq_length() == 9 and encoders.graphs == 1


def test_a_cache_with_other_state_costs_only_the_graph(device, seen_captures):
    encoders = Encoders("qwen3", device, use_sliding_window=True, sliding_window=4, max_window_layers=1)
    for seed in range(2):
        encoders.agree(seed, is_masked=True)
    assert encoders.graphs == 0 and "holds a DynamicCache" in str(surestep.report(encoders.fast))


@pytest.mark.parametrize("graphs", ["auto", True])
def test_a_language_model_captures_other_prompts_only_on_request(graphs, device, seen_captures):
    encoders = Encoders("qwen3", device, graphs=graphs)
    encoders.agree()
    encoders.agree(attention_mask=torch.ones(2, 9, dtype=torch.int64, device=device).tril(7))
    assert encoders.graphs == (2 if graphs is True else 0)


@pytest.mark.parametrize("graphs", ["auto", True])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
def test_generate_gives_the_same_text(options, graphs, device, seen_captures):
    encoders = Encoders("qwen3 with its head", device, graphs=graphs)
    tokens = torch.arange(2, 12, device=device).view(2, 5)
    options = options | {
        "attention_mask": torch.ones_like(tokens).triu(),
        "max_new_tokens": 3,
        "pad_token_id": 0,
    }
    ours, theirs = (
        model.generate(tokens, return_dict_in_generate=True, output_logits=True, **options)
        for model in (encoders.fast, encoders.plain)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-5
    assert encoders.graphs == (3 if graphs is True and "use_cache" in options else 0)


def subclass_a_layer(model, strength):
    class Scaled(type(model.layers[0])):
        def forward(self, *args, **kwargs):
            return strength[0] * super().forward(*args, **kwargs)

    model.layers[0].__class__ = Scaled


def replace_rope(model, strength):
    """As `kernelize` does."""
    functions = vars(model.layers[0].self_attn).get("_kernel_funcs")
    if not functions:
        pytest.skip("needs transformers with the kernels package")
    (rope,) = functions.values()
    rope.forward = MethodType(lambda self, q, k, *_, **__: (strength[0] * q, k), rope)


@pytest.mark.parametrize("change", [subclass_a_layer, replace_rope])
def test_a_users_code_within_a_language_model_runs_in_every_call(change, device, seen_captures):
    encoders, strength = Encoders("qwen3", device), [2.0]
    before = encoders.agree(is_masked=True)
    change(encoders.plain, strength)
    change(encoders.fast, strength)
    for value in (2.0, 0.5):
        strength[0] = value
        after = encoders.agree(is_masked=True)
        assert distance(after, before) > 1e-3
        before = after
    assert encoders.graphs == 1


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
