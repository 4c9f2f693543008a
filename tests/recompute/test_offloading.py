"""Saved activations go to the host when the GPU is full, and come back as they were."""

import copy
import pickle

import pytest
import torch
from interrupting import interrupt_at_each_step
from live_tensors import LiveTensors
from tiny_models import noise
from tiny_vaes import IMAGE_VAES, build_vae
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.recompute import host_memory, layer, stages
from surestep.recompute.offload import Offloading
from surestep.recompute.prologues import ClipNorm
from surestep.utils.metrics import distance

pytestmark = pytest.mark.filterwarnings("error:surestep saves no memory")
on_the_cpu = pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])


@pytest.fixture(autouse=True)
def gradients(inference):
    with torch.enable_grad():
        yield


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_same(found, expected):
    """cuDNN may sum in another order each time, so a GPU is given float64."""
    assert distance(found, expected) < 1e-10 if found.is_cuda else torch.equal(found, expected)


def loss_of(vae, shape=(1, 3, 9, 16, 16)):
    x = noise(*shape).to(next(vae.parameters()))
    return (vae.decode(vae.encode(x).latent_dist.mode()).sample - x).square().sum()


def gradient_of(loss, vae, **options):
    return flat(torch.autograd.grad(loss, list(vae.parameters()), **options))


class Blocks:
    """Residual blocks, of which the first halves the channels."""

    def __init__(self, device="cpu", dtype=torch.float64, depth=3):
        self.offloading, self.device, self.leaves = Offloading(), torch.device(device), []
        self._dtype = dtype
        self.x = self._leaf(1, 5, 4, 4, 16)
        shortcut = layer.Layer(tensors={"weight": self._leaf(8, 16, 1, 1, 1), "bias": self._leaf(8)})
        self._blocks = [(self._layer(16), self._layer(8), shortcut)]
        self._blocks += [(self._layer(8), self._layer(8), None) for _ in range(depth - 1)]

    def forward(self, x):
        with self.offloading.on(self.device):
            for block in self._blocks:
                x = stages.residual_block(x, *block)[0]
        return x

    def loss(self):
        return self.forward(self.x * 1).square().sum()

    def gradient(self, loss=None, **options):
        return flat(torch.autograd.grad(self.loss() if loss is None else loss, self.leaves, **options))

    @property
    def pool(self):
        return self.offloading.offloaders[self.device].pool

    def _leaf(self, *shape):
        self.leaves.append(noise(*shape, seed=len(self.leaves)).to(self.device, self._dtype).requires_grad_())
        return self.leaves[-1]

    def _layer(self, depth):
        shapes = {"weight": (8, depth, 3, 3, 3), "bias": (8,), "gamma": (depth,), "beta": (depth,)}
        tensors = {name: self._leaf(*shape) for name, shape in shapes.items()}
        return layer.Layer(ClipNorm(2, 1e-6), tensors, padding=(1, 1), lead="first frame")


@pytest.mark.parametrize("name", ["cogvideox", "magvit", "wan-2.2", "sd"])
def test_gradients_are_those_without_offloading(name, offloading_gpu, device):
    vae, gpu = surestep.low_memory(build_vae(name, torch.float64).to(device)), offloading_gpu
    # 17 frames are two of CogVideoX's chunks, so the second has histories to offload.
    shape = (2, 3, 16, 16) if name in IMAGE_VAES else (1, 3, 17 if name == "cogvideox" else 9, 16, 16)
    expected = gradient_of(loss_of(vae, shape), vae)
    assert gpu.downloads == 0
    # Without prefetching, with it, and with prefetched tensors that must go again.
    for forwards, backwards in ((1, 1), (1, 0), (0.7, 0.7)):
        gpu.pressure, gpu.uploads = forwards, 0
        loss = loss_of(vae, shape)
        gpu.pressure = backwards
        assert_same(gradient_of(loss, vae), expected)
        assert gpu.uploads > 10


@pytest.mark.parametrize("elements", [1, 600, 2**26])
def test_a_block_that_shares_its_buffers_has_the_same_gradients(
    elements, offloading_gpu, device, monkeypatch
):
    monkeypatch.setattr(layer, "SLICE_ELEMENTS", elements)
    blocks, shared, share = Blocks(device), [], stages._shared_buffers
    monkeypatch.setattr(stages, "_shared_buffers", lambda *args: shared.append(1) or share(*args))
    expected = blocks.gradient()
    offloading_gpu.pressure = 1
    assert_same(blocks.gradient(), expected)
    assert shared == [1]


def test_the_kernels_work_in_shared_buffers(offloading_gpu, kernel_device, launches):
    expected = Blocks(kernel_device, depth=2).gradient()
    offloading_gpu.pressure = 1
    assert distance(Blocks(kernel_device, torch.float32, depth=2).gradient(), expected) < 1e-3
    assert offloading_gpu.uploads > 0 and {"modulate", "unmodulate"} <= set(launches)


def test_a_retained_graph_gives_its_gradients_again(offloading_gpu, device):
    blocks = Blocks(device)
    expected, offloading_gpu.pressure = blocks.gradient(), 1
    first, second = blocks.loss(), blocks.loss()
    for loss in (first, second, first):
        assert_same(blocks.gradient(loss, retain_graph=True), expected)
    assert offloading_gpu.downloads == 6 and offloading_gpu.uploads == 9
    assert_same(blocks.gradient(first), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        blocks.gradient(first)


def test_offloading_works_on_a_side_stream(offloading_gpu, device):
    blocks, module = Blocks(device), torch.get_device_module(device)
    expected, offloading_gpu.pressure = Blocks(device).gradient(), 1
    module.synchronize()
    with module.stream(module.Stream()):
        found = blocks.gradient()
    module.synchronize()
    assert_same(found, expected)
    assert offloading_gpu.uploads == 2


def test_only_a_small_vram_offloads(offloading_gpu, device, monkeypatch):
    if device.type == "cuda":  # The real one, but for its capacity, which depends on other processes.
        monkeypatch.setattr(host_memory, "gpu_of", host_memory._CudaGpu)
        monkeypatch.setattr(host_memory._CudaGpu, "capacity", lambda gpu: 2**40)
    vae, found, has_offloaded = build_vae("wan", torch.float64).to(device), [], []
    for vram in ("auto", 1, "auto"):
        found.append(gradient_of(loss_of(surestep.low_memory(vae, vram=vram)), vae))
        has_offloaded.append(vae._decode._offloading.offloaders[device].has_offloaded)
    assert_same(found[1], found[0])
    assert has_offloaded == [False, True, False]


@on_the_cpu
def test_the_peak_stays_within_vram(offloading_gpu, monkeypatch):
    def peak(vram):
        with LiveTensors() as live:
            offloading_gpu.allocated = lambda: live.now
            offloading_gpu.empty = lambda nbytes: torch.empty(nbytes, dtype=torch.uint8)
            loss_of(surestep.low_memory(vae, vram=vram), (1, 3, 9, 32, 32)).backward()
        return live.peak

    monkeypatch.setattr(layer, "SLICE_ELEMENTS", 2**14)
    vae = build_vae("cogvideox", block_out_channels=(8, 8, 8, 8))
    vram = int(0.7 * peak("auto"))
    assert offloading_gpu.downloads == 0 and 0.5 * vram < peak(vram) <= vram


@on_the_cpu
def test_copies_run_beside_the_computation(offloading_gpu):
    def steps():
        """Each with the number of its host buffer."""
        found = [f"{step} {buffers.setdefault(address, len(buffers))}" for step, address in gpu.log]
        gpu.log.clear()
        return found

    blocks, gpu, buffers = Blocks(), offloading_gpu, {}
    gpu.pressure = 1
    loss, gpu.pressure = blocks.loss(), 0
    assert steps() == ["download 0", "wait 0", "download 1", "wait 1"]
    blocks.gradient(loss)
    assert steps() == ["upload 1", "upload 0", "wait 1", "wait 0"]
    # The next step starts the same copies as soon as it can, and into the same buffers.
    loss = blocks.loss()
    assert steps() == ["download 0", "download 1"]


@on_the_cpu
def test_the_callers_input_is_left_alone_and_a_write_to_it_is_noticed(offloading_gpu):
    blocks, offloading_gpu.pressure = Blocks(), 1
    x = blocks.x * 1
    loss = blocks.forward(x).sum()
    assert offloading_gpu.downloads == 2 and torch.equal(x, blocks.x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        blocks.gradient(loss)


@on_the_cpu
def test_second_derivatives_are_still_refused(offloading_gpu):
    blocks, offloading_gpu.pressure = Blocks(), 1
    with pytest.raises(RuntimeError, match="once_differentiable"):
        blocks.gradient(create_graph=True).sum().backward()


@on_the_cpu
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_it_works_within_checkpointing(is_reentrant, offloading_gpu):
    blocks = Blocks()
    expected, offloading_gpu.pressure = blocks.gradient(), 1
    checkpoint(blocks.forward, blocks.x, use_reentrant=is_reentrant).square().sum().backward()
    assert_same(flat(leaf.grad for leaf in blocks.leaves), expected)


@on_the_cpu
def test_inference_may_offload_a_waiting_graph(offloading_gpu):
    blocks = Blocks()
    expected, loss, offloading_gpu.pressure = blocks.gradient(), blocks.loss(), 1
    with torch.inference_mode():
        blocks.forward(blocks.x)
    assert offloading_gpu.downloads == 3
    assert_same(blocks.gradient(loss), expected)


@on_the_cpu
def test_a_graph_that_is_dropped_midway_waits_for_its_copies(offloading_gpu):
    blocks, gpu = Blocks(), offloading_gpu
    expected, gpu.pressure = blocks.gradient(), 1
    loss, gpu.pressure = blocks.loss(), 0
    torch.autograd.grad(loss, blocks.leaves[-1])  # Only the last block's, which prefetches.
    assert gpu.log[-1][0] == "upload"
    del loss
    blocks.loss()  # It downloads early.
    assert gpu._in_flight == [] and gpu.faults == [] and blocks.pool._in_use == 0
    assert_same(blocks.gradient(), expected)


@on_the_cpu
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_spoils_no_other_graph(offloading_gpu):
    blocks, gpu = Blocks(depth=1), offloading_gpu
    expected = blocks.gradient()

    def prepare():
        gpu.pressure, blocks.offloading = 1, Offloading()
        return blocks.loss()

    def action(waiting):
        blocks.gradient()
        blocks.gradient(waiting, retain_graph=True)

    def check(waiting):
        assert_same(blocks.gradient(waiting), expected)
        gpu.wait_for_all()
        assert gpu.faults == []

    assert interrupt_at_each_step(prepare, action, check, ["recompute/offload.py"]) > 80


@on_the_cpu
def test_a_copy_whose_event_was_lost_is_waited_for(offloading_gpu, monkeypatch):
    def interrupted(target, host):
        upload(target, host)
        raise KeyboardInterrupt

    blocks, upload = Blocks(), offloading_gpu.upload
    expected, offloading_gpu.pressure = blocks.gradient(), 1
    loss = blocks.loss()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(offloading_gpu, "upload", interrupted)
        blocks.gradient(loss, retain_graph=True)
    assert_same(blocks.gradient(loss), expected)
    assert offloading_gpu.faults == []


@on_the_cpu
def test_with_no_ram_left_it_warns_and_goes_on(offloading_gpu, monkeypatch):
    blocks = Blocks()
    expected, offloading_gpu.pressure = blocks.gradient(), 1
    monkeypatch.setattr(host_memory, "spare_ram", lambda: 0)
    with pytest.warns(UserWarning, match="the RAM is full"):
        assert_same(blocks.gradient(), expected)
    assert offloading_gpu.downloads == 0


@on_the_cpu
def test_clips_of_new_sizes_do_not_pile_up_buffers(offloading_gpu):
    pool = host_memory.HostPool(offloading_gpu)
    for nbytes in range(10_000, 10_100):
        pool.give_back(pool.take(nbytes))
    assert 10_099 <= pool.nbytes <= 3 * 10_099


@on_the_cpu
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda vae: pickle.loads(pickle.dumps(vae))])
def test_a_copy_keeps_vram_and_takes_no_buffers(duplicate, offloading_gpu):
    vae = surestep.low_memory(build_vae("wan"), vram="1KiB")
    loss = loss_of(vae)
    twin, offloaded = duplicate(vae), offloading_gpu.downloads
    assert twin._encode._offloading is twin._decode._offloading and not twin._encode._offloading.offloaders
    twins_loss = loss_of(twin)
    assert offloading_gpu.downloads == 2 * offloaded > 0
    assert_same(gradient_of(twins_loss, twin), gradient_of(loss, vae))


@pytest.mark.parametrize("vram", ["plenty", 0, 22.5, None])
def test_a_vram_that_is_no_size_is_refused(vram):
    with pytest.raises(surestep.SurestepError, match='vram must be "auto", a size'):
        surestep.low_memory(build_vae("wan"), vram=vram)
