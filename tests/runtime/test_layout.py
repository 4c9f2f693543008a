"""surestep keeps convolutions' weights and images channels-last. Other code never sees that."""

import copy
import pickle

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import CASES, Twins, noise
from torch import nn

from surestep.runtime.executors import rewritten
from surestep.utils.arguments import tensors_in
from surestep.utils.metrics import distance
from surestep.weights.channels_last import ChannelsLastWeight, as_stored

SMALL = (1, 4, 4)


def is_channels_last(model):
    weight = model.mid_block.resnets[0].conv1.weight
    return type(weight) is ChannelsLastWeight and not as_stored(weight).is_contiguous()


class Training:
    def __init__(self, model):
        self.model, self.losses = model, []
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, fused=True)

    def forward(self):
        with torch.enable_grad():
            self.losses.append(CASES["ddpm"].run(self.model, SMALL).square().mean())

    def backward(self):
        while self.losses:
            self.losses.pop().backward()

    def step(self):
        if not self.losses:
            self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()

    def save(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        assert all(weight.is_contiguous() for weight in self.model.state_dict().values())

    def validate(self):
        return CASES["ddpm"].run(self.model, SMALL)


def train_twins(events, device):
    twins = Twins("ddpm", device)
    before = twins.agree(SMALL)
    runs = Training(twins.plain), Training(twins.fast)
    for event in (*events, "backward", "validate"):
        expected, result = (getattr(run, event)() for run in runs)
        assert event != "validate" or distance(result, expected) < 1e-3
    assert distance(expected, before) > 0.05 and twins.report.fast_calls > 1
    return twins


def test_validating_between_updates_leaves_a_fused_optimizer_right(device):
    twins = train_twins(["forward", "backward", "step", "zero_grad", "validate"] * 2, device)
    assert is_channels_last(twins.fast)


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.permutations(["validate", "validate", "save", "forward", "backward"]), min_size=2, max_size=2)
)
def test_training_is_right_in_any_order_of_events(rounds):
    train_twins([event for events in rounds for event in (*events, "backward", "validate", "step")], "cpu")


USES = {
    "a view": lambda conv: conv.weight.view(-1),
    "its data": lambda conv: conv.weight.data,
    "a tensor like it": lambda conv: torch.zeros_like(conv.weight),
    "a list of weights": lambda conv: torch._foreach_mul([conv.weight], 2)[0],
    "a cast": lambda conv: conv.weight.double(),
    "a new parameter": lambda conv: nn.Parameter(conv.weight),
    "one of its class": lambda conv: type(conv.weight)(conv.weight.detach(), requires_grad=False),
    "a deep copy": lambda conv: copy.deepcopy(conv).weight,
    "a pickle": lambda conv: pickle.loads(pickle.dumps(conv.weight)),
    "the layer's own call": lambda conv: conv(noise(1, 64, 3, 3).to(conv.weight.device)),
}


@pytest.mark.parametrize("use", USES)
def test_a_weight_shows_other_code_what_it_would_without_surestep(use, device):
    twins = Twins("ddpm", device)
    twins.agree(SMALL, calls=3)
    assert is_channels_last(twins.fast)
    expected, seen = (USES[use](model.mid_block.resnets[0].conv1) for model in (twins.plain, twins.fast))
    assert (type(seen), seen.stride()) == (type(expected), expected.stride()) and torch.equal(seen, expected)
    del seen
    twins.agree(SMALL, calls=3)
    assert is_channels_last(twins.fast)


def test_what_pipelines_and_offloading_do_at_every_step_costs_no_graph(device):
    twins = Twins("ddpm", device)
    twins.agree(SMALL, calls=3)
    address = as_stored(twins.fast.conv_in.weight).data_ptr()
    assert (twins.fast.device, twins.fast.dtype, twins.fast.num_parameters()) == (
        device,
        torch.float32,
        twins.plain.num_parameters(),
    )
    twins.fast.to(device, torch.float32).eval().requires_grad_(False).zero_grad()
    twins.fast.load_state_dict(twins.plain.state_dict())
    assert is_channels_last(twins.fast) and as_stored(twins.fast.conv_in.weight).data_ptr() == address
    twins.agree(SMALL)
    assert twins.report.graphs_captured == (device.type == "cuda")


def test_weights_that_are_read_at_every_step_stay_contiguous_for_a_while(device, monkeypatch):
    monkeypatch.setattr(rewritten, "_CALLS_WITHOUT_LAYOUT", 3)
    twins, layouts = Twins("ddpm", device), []
    for _ in range(8):
        twins.agree(SMALL)
        layouts.append(is_channels_last(twins.fast))
        twins.fast.state_dict()
    assert layouts == [True] * 3 + [False] * 3 + [True] * 2


def test_a_call_that_takes_diffusers_code_gives_its_bits(device):
    twins = Twins("sd15", device)
    twins.agree(calls=3)
    with torch.enable_grad():
        assert torch.equal(twins.case.run(twins.fast), twins.case.run(twins.plain))


def test_torch_compile_takes_such_a_weight_without_a_graph_break():
    twins, x = Twins("ddpm"), noise(1, 32, 4, 4)
    twins.agree(SMALL)
    assert type(twins.fast.conv_out.weight) is ChannelsLastWeight
    compiled = torch.compile(nn.Sequential(twins.fast.conv_out), backend="eager", fullgraph=True)
    assert distance(compiled(x), twins.plain.conv_out(x)) < 1e-5


@pytest.mark.gpu
def test_a_users_own_graph_keeps_reading_the_weights():
    twins, sample, timestep = Twins("ddpm", "cuda"), noise(1, 3, 4, 4).cuda(), torch.tensor(5).cuda()
    twins.fast(sample, timestep)
    twins.plain(sample, timestep)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = twins.fast.conv_in(sample)
    for model in (twins.plain, twins.fast):
        model.conv_in.weight.data.mul_(2)
    graph.replay()
    assert distance(output, twins.plain.conv_in(sample)) < 1e-5


def view_images(*values):
    images = [tensor for tensor in tensors_in(values) if tensor.dim() > 3]
    return [image.is_contiguous() for image in images]


@pytest.mark.parametrize("name", ["sd15", "svd", "vae-decode", "wan-vae-decode", "cogvideox-vae-decode"])
def test_a_hook_on_any_module_sees_contiguous_images(name, device):
    twins = Twins(name, device, strict=False)
    twins.agree(SMALL)
    half = getattr(twins.fast, "decoder", twins.fast)
    # One of each class in each role.
    modules = {(type(module), path.rpartition(".")[2]): path for path, module in half.named_modules() if path}
    seen = {}
    for path in modules.values():
        layouts = []

        def look(module, args, output, layouts=layouts):
            layouts += view_images(args[:1], tensors_in(output)[:1])

        for model in (twins.plain, twins.fast):
            layouts.clear()
            with getattr(model, "decoder", model).get_submodule(path).register_forward_hook(look):
                twins.case.run(model, SMALL)
            seen[path, model is twins.fast] = list(layouts)
    assert sum(map(len, seen.values())) > 40 and twins.report.plain_calls == 0
    for path in modules.values():
        pairs = zip(seen[path, False], seen[path, True], strict=True)
        assert all(ours for theirs, ours in pairs if theirs), path


def test_a_hook_may_write_into_its_input(device):
    twins = Twins("sd15", device, strict=False)
    for name in ("down_blocks.0.resnets.0.norm1", "down_blocks.1.resnets.0"):
        twins.follow(
            lambda model, name=name: model.get_submodule(name).register_forward_pre_hook(
                lambda _, args: (args[0].mul_(2), *args[1:])
            )
        )


class Flattening(ResnetBlock2D):
    def forward(self, x, temb):
        x = super().forward(x + x.view(len(x), -1).mean() + self.conv1.weight.view(-1)[1], temb)
        return x - x.view(-1).mean()


class Viewing(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, **_):
        return super().__call__(attn, hidden_states) + hidden_states.view(-1)[1]


def test_unknown_layers_may_view_their_inputs_and_weights(device):
    twins = Twins("ddpm", device, strict=False)
    twins.follow(lambda model: setattr(model.down_blocks[1].resnets[0], "__class__", Flattening))
    twins = Twins("ddpm", device, capturable=Viewing)
    twins.follow(lambda model: model.down_blocks[1].attentions[0].set_processor(Viewing()))
    assert twins.report.plain_calls == 0
