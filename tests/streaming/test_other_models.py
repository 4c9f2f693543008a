"""Streaming models without rewrites, text encoders, and weights that other libraries have quantized."""

import copy

import diffusers
import pytest
import torch
from seeding import seeded
from tiny_models import noise
from tiny_streaming import SMALL, Pair, component_of, deep, place
from tiny_text_encoders import build_text_encoder
from torch import nn

import surestep


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.attn(self.norm(x)).relu()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(6))

    def forward(self, x, timestep):
        for block in self.blocks:
            x = block(x)
        return x


def test_compiled_blocks_stream_and_are_compiled_and_checked_once(streaming_device, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr("surestep.utils.torch_private.inductor", backend)
    model, x = seeded(Stack), noise(2, 4, 32).to(streaming_device)
    expected = copy.deepcopy(model).to(streaming_device)(x, 0)
    place(model, 0.4, strict=True)
    assert torch.equal(model(x, 0), expected)
    monkeypatch.setattr("surestep.runtime.executors.block_compiler._check", None)
    assert torch.equal(model(x, 0), expected) and torch.equal(model(x, 0), expected)
    assert len(graphs) == 1 and surestep.report(model).blocks_fast == 6
    assert component_of(model).blocks.streamed


def test_a_weight_that_blocks_share_or_that_is_read_outside_its_block(streaming_device, uncompiled):
    class Peeking(Stack):
        def forward(self, x, timestep):
            return super().forward(x @ self.blocks[4].attn.weight, timestep)

    model, x = seeded(Peeking), noise(2, 4, 32).to(streaming_device)
    model.blocks[1].attn.weight = model.blocks[0].attn.weight
    expected = copy.deepcopy(model).to(streaming_device)(x, 0)
    assert torch.equal(place(model, 0)(x, 0), expected)
    assert model.blocks[1].attn.weight is model.blocks[0].attn.weight


def test_a_language_model_streams_while_it_generates(streaming_device):
    model = build_text_encoder("qwen3 with its head", num_hidden_layers=5, layer_types=None)
    tokens = torch.arange(6, device=streaming_device)[None]
    plain = copy.deepcopy(model).to(streaming_device)
    place(model, 0)
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens, **settings), plain.generate(tokens, **settings))
    assert torch.equal(model.model(tokens)[0], plain.model(tokens)[0])
    assert len(component_of(model).blocks.streamed) == 5


def cast_layerwise(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skip_modules_pattern=("embed",))


def to_gguf(model):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def convert(layer):
        quant_type = gguf.GGMLQuantizationType.Q8_0
        new = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.float32)
        values = torch.from_numpy(gguf.quantize(layer.weight.numpy(), quant_type))
        new.weight, new.bias = GGUFParameter(values, quant_type=quant_type), layer.bias
        return new

    replace_layers(model, convert)


def to_nf4(model):
    bnb = pytest.importorskip("bitsandbytes")

    def convert(layer):
        new = bnb.nn.Linear4bit(
            layer.in_features, layer.out_features, compute_dtype=torch.float32, quant_type="nf4"
        )
        new.load_state_dict(layer.state_dict())
        return new.to("cpu")

    replace_layers(model, convert)


def to_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model.transformer_blocks, quantization.Int8WeightOnlyConfig())


def replace_layers(model, convert):
    for block in model.transformer_blocks:
        block.ff.net[2] = convert(block.ff.net[2])


@pytest.mark.filterwarnings("ignore:surestep")
@pytest.mark.parametrize("quantize", [cast_layerwise, to_gguf, to_nf4, to_torchao])
def test_weights_that_are_quantized_already_stream_as_they_are(streaming_device, simulated_gpu, quantize):
    case = deep("flux")
    resident, streamed = case.build(), case.build()
    exact = case.run(resident, SMALL)
    for model in (resident, streamed):
        quantize(model)
    surestep.accelerate(resident.to(streaming_device))
    blocks = component_of(place(streamed, 0)).blocks
    groups = list(blocks.groups)
    for _ in range(3):
        assert torch.equal(case.run(streamed, SMALL), case.run(resident, SMALL))
    assert not torch.allclose(case.run(streamed, SMALL).cpu(), exact, rtol=1e-4)
    assert blocks.groups == groups and len(groups[0]) == len(
        list(streamed.transformer_blocks[0].parameters())
    )
    assert sum(blocks.sizes) < sum(Pair("flux").blocks.sizes)


def test_diffusers_first_block_cache_works_on_a_streamed_model(streaming_device):
    pair = Pair("flux", streaming_device, strict=False)
    pair.agree()  # Under diffusers' hooks, a resident model's q, k and v would not be packed.
    for model in (pair.resident, pair.streamed):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    with pair.resident.cache_context("cond"), pair.streamed.cache_context("cond"):
        pair.agree(calls=3)
        pair.require_same_matmuls()
    assert len(pair.blocks.streamed) > 2
