"""Whatever is done to a model and its twin, in any order, they agree."""

import copy

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tiny_models import Twins, add_lora, noise

import surestep

pytestmark = pytest.mark.usefixtures("cpu_graphs")

LAYERS = st.sampled_from(
    [
        "conv_in",
        "mid_block.resnets.0.conv2",
        "up_blocks.0.upsamplers.0.conv",
        "up_blocks.1.resnets.0.norm1",
        "mid_block.attentions.0.transformer_blocks.0.attn1.to_k",
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_v",
    ]
)
FACTORS = st.sampled_from([0.5, 0.8, 1.25])


class RandomUse(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.twins = Twins("sd15", device, strict=False)
        self.size, self.changes, self.hooks, self.has_lora = (2, 4, 4), {}, [], False

    def both(self, change):
        return [change(model) for model in (self.twins.plain, self.twins.fast)]

    @invariant()
    def twins_agree(self):
        self.twins.agree(self.size, calls=2, **self.changes)
        assert self.twins.report.plain_calls == 0

    @rule(name=LAYERS, factor=FACTORS, way=st.sampled_from(["in place", "data", "parameter"]))
    def scale_a_weight(self, name, factor, way):
        for layer in self.both(lambda model: model.get_submodule(name)):
            if way == "in place":
                layer.weight.data *= factor
            elif way == "data":
                layer.weight.data = layer.weight * factor
            else:
                layer.weight = torch.nn.Parameter(layer.weight * factor)

    @rule(assign=st.booleans())
    def reload(self, assign):
        self.both(lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign))

    @rule(name=LAYERS, factor=FACTORS)
    def hook(self, name, factor):
        self.hooks += self.both(
            lambda model: model.get_submodule(name).register_forward_hook(
                lambda _, __, output: output * factor
            )
        )

    @precondition(lambda self: self.hooks)
    @rule()
    def unhook(self):
        while self.hooks:
            self.hooks.pop().remove()

    @rule(processor=st.sampled_from([AttnProcessor, AttnProcessor2_0]))
    def set_processor(self, processor):
        self.both(lambda model: model.set_attn_processor(processor()))

    @rule(on=st.booleans())
    def freeu(self, on):
        self.both(lambda model: model.enable_freeu(0.9, 0.2, 1.3, 1.4) if on else model.disable_freeu())

    @rule()
    def load_or_unload_lora(self):
        self.both((lambda model: model.unload_lora()) if self.has_lora else add_lora)
        self.has_lora = not self.has_lora

    @precondition(lambda self: self.has_lora)
    @rule(strength=FACTORS)
    def weigh_lora(self, strength):
        self.both(lambda model: model.set_adapters("default", strength))

    @rule(
        batch=st.integers(1, 2),
        height=st.integers(4, 5),
        tokens=st.sampled_from([1, 7]),
        step=st.sampled_from([3, 2.5]),
    )
    def change_inputs(self, batch, height, tokens, step):
        self.size = (batch, height, 4)
        self.changes = {"encoder_hidden_states": noise(batch, tokens, 24), "timestep": step}

    @rule(graphs=st.sampled_from(["auto", False]), restore_first=st.booleans())
    def accelerate_again(self, graphs, restore_first):
        surestep.accelerate(
            surestep.restore(self.twins.fast) if restore_first else self.twins.fast, graphs=graphs
        )

    @precondition(lambda self: not self.hooks)
    @rule()
    def duplicate(self):
        self.twins.fast = copy.deepcopy(self.twins.fast)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_random_use(device):
    quick = settings(
        max_examples=8,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=["generate"],
    )
    run_state_machine_as_test(lambda: RandomUse(device), settings=quick)
