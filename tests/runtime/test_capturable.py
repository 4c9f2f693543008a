"""A processor that the user declares safe is replayed from a graph, and still follows every change."""

import copy
import pickle

import pytest
import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from tiny_models import Twins, add_lora
from torch import nn

import surestep

pytestmark = pytest.mark.usefixtures("cpu_graphs")


class Amplifying(AttnProcessor2_0):
    shared_gain = 1.0

    def __init__(self):
        self.gain, self.schedule = 2.0, {"gains": [1.0]}

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, temb=None):
        out = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, temb)
        return out * self.gain * self.shared_gain * self.schedule["gains"][0]


class Counting(Amplifying):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        self.gain += 0.25
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return self.gain * AttnProcessor2_0()(attn, hidden_states, encoder_hidden_states, attention_mask)


def attention_layers(model):
    return [module for module in model.modules() if isinstance(module, Attention)]


def twins_with(cls, name, device):
    def install(model):
        for layer in attention_layers(model):
            layer.set_processor(cls())
        model.to(device)

    # Strict, so that a fallback or a refused graph raises.
    twins = Twins(name, device, graphs=True, capturable=cls)
    twins.follow(install)
    return twins


@pytest.mark.parametrize("name", ["ddpm", "sd15", "svd", "vae-decode"])
def test_a_declared_processor_is_captured(name, device):
    twins = twins_with(Amplifying, name, device)
    # One graph from before the processors were set, and one with them.
    assert (twins.report.fallbacks, twins.report.graphs_captured) == ([], 2)


@pytest.mark.parametrize(
    ("cls", "change"),
    [
        (Amplifying, lambda processor: setattr(processor, "gain", 0.5)),
        (Amplifying, lambda processor: setattr(processor, "shared_gain", 0.5)),
        (Amplifying, lambda processor: processor.schedule["gains"].insert(0, 0.5)),
        (Learned, lambda processor: processor.gain.data.fill_(0.5)),
        (Learned, lambda processor: setattr(processor, "gain", nn.Parameter(processor.gain / 4))),
    ],
)
def test_its_attributes_are_followed(cls, change, device):
    twins = twins_with(cls, "sd15", device)
    twins.follow(lambda model: [change(layer.processor) for layer in attention_layers(model)])


def test_its_class_and_the_loras_that_it_calls_are_followed(device, monkeypatch):
    twins = twins_with(Amplifying, "sd15", device)
    twins.follow(lambda model: monkeypatch.setattr(Amplifying, "shared_gain", 0.5))
    twins.follow(add_lora)
    twins.follow(lambda model: model.set_adapters("default", 0.3))


def test_one_that_counts_its_calls_is_never_replayed(device):
    twins = Twins("sd15", device, graphs=True, capturable=[Counting])
    for model in (twins.plain, twins.fast):
        attention_layers(model)[0].set_processor(Counting())
    outputs = [twins.agree() for _ in range(4)]
    assert not torch.equal(outputs[2], outputs[3]) and twins.report.graphs_captured == 0


def test_a_subclass_is_not_declared_with_it(device):
    twins = Twins("sd15", device, capturable=Amplifying)
    attention_layers(twins.fast)[0].set_processor(Counting())
    with pytest.raises(surestep.SurestepError, match="has the processor Counting"):
        twins.agree()


def test_a_tensor_that_it_holds_gets_its_gradient():
    twins = twins_with(Amplifying, "sd15", torch.device("cpu"))
    gain = attention_layers(twins.fast.requires_grad_(False))[0].processor.gain = torch.ones(())
    with torch.enable_grad():
        gain.requires_grad_()
        twins.case.run(twins.fast).sum().backward()
    assert gain.grad != 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_declaration(duplicate):
    twins = twins_with(Amplifying, "sd15", torch.device("cpu"))
    twins.fast = duplicate(twins.fast)
    twins.agree()
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])


@pytest.mark.parametrize("mistake", [Amplifying(), "Amplifying"])
def test_only_classes_can_be_declared(mistake):
    with pytest.raises(surestep.SurestepError, match="takes classes"):
        Twins("sd15", capturable=mistake)


def test_attributes_that_cannot_be_watched_are_refused():
    class Slotted(AttnProcessor2_0):
        __slots__ = ("gain",)

    with pytest.raises(surestep.SurestepError, match="__slots__"):
        Twins("sd15", capturable=Slotted)
