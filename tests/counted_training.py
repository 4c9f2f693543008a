"""Count the VRAM of a full-size update on a CPU. Run this file to count the training workloads named."""

import mmap
import sys
from unittest import mock

import diffusers
import torch
from live_tensors import LiveTensors
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from surestep.bench import training
from surestep.bench.catalogue import TRAINING
from surestep.bench.models import _ARCHITECTURES
from surestep.recompute import host_memory
from surestep.recompute.families import family_of
from surestep.train.config.settings import TrainerSettings
from surestep.train.data.loading import Batch
from surestep.train.losses.lpips import Lpips
from surestep.train.ranks import Ranks
from surestep.train.trainer import Trainer

GIB = 2**30


class ShapesOnly(TorchDispatchMode):
    """Computes nothing, like FakeTensorMode, but asks that slow mode only once for each signature.

    Every result has a storage of its true size, and all storages lie over the same untouched pages.
    """

    def __init__(self):
        super().__init__()
        self._fake_mode, self._results, self._pages = FakeTensorMode(), {}, mmap.mmap(-1, 8 * GIB)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        key = op, signature_of(args), signature_of(list(kwargs.items()))
        if key not in self._results:
            with self._fake_mode:
                args, kwargs = tree_map_only(torch.Tensor, empty_like, (args, kwargs))
                self._results[key] = op(*args, **kwargs)
        if isinstance(result := self._results[key], torch.Tensor):
            return self._allocate(result)
        return tree_map_only(torch.Tensor, self._allocate, result)

    def _allocate(self, fake):
        if not (size := fake.untyped_storage().nbytes()):
            return empty_like(fake)
        flat = torch.frombuffer(self._pages, dtype=fake.dtype, count=size // fake.itemsize)
        return flat.as_strided_(fake.shape, fake.stride())


def signature_of(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(signature_of, value)) if isinstance(value, list | tuple) else (type(value), value)


def empty_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


class CountingGpu:
    """It copies nothing. What it has allocated is what `live` counts, and `untracked` bytes more."""

    def __init__(self, live, size, untracked):
        self._live, self._size, self.untracked = live, size, untracked
        self.downloaded = 0

    def empty(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def download(self, host, source):
        self.downloaded += host.nbytes

    def upload(self, target, host):
        pass

    def wait_for_all(self):
        pass

    def capacity(self):
        return self._size

    def allocated(self):
        return self._live.now + self.untracked


class UncountedBuffer:
    def __init__(self, gpu, nbytes):
        self.bytes = mock.Mock(nbytes=nbytes)


def build(workload, **changes):
    architecture = _ARCHITECTURES[workload.vae]
    with torch.device("meta"):
        return getattr(diffusers, architecture["class"])(**architecture["config"] | changes).eval()


def count(workload, vae, vram):
    """Bytes, under bf16 autocast: the peak on the GPU, the host's buffers, and what was copied to them."""
    vae, live = vae.to_empty(device="cpu"), LiveTensors()
    family_of(type(vae))  # Its probe needs real values.
    loss = training._FULL_LOSS if workload.has_full_loss else training._L1_AND_KL
    lpips = Lpips(None) if workload.has_full_loss else None
    untracked = sum(weight.nbytes for model in (vae, lpips) if model for weight in model.parameters())
    gpu = CountingGpu(live, vram, untracked)
    replaced = {"gpu_of": lambda device: gpu, "HostBuffer": UncountedBuffer, "spare_ram": lambda: 2**40}
    with mock.patch.multiple(host_memory, **replaced), ShapesOnly(), torch.enable_grad(), live:
        settings, cpu = TrainerSettings(precision="bf16"), torch.device("cpu")
        trainer = Trainer(vae, lpips, loss, settings, Ranks(cpu), 1e-4, 0.9)
        for optimizer in trainer.optimizers.values():  # As after a first update.
            for weight in optimizer.weights.values():
                optimizer._adam.state[weight] = {name: torch.empty_like(weight) for name in "mv"}
        shape = workload.batch_size, 3, workload.frames, workload.side, workload.side
        batch = Batch(torch.empty(shape), [0] * workload.batch_size)
        results = trainer.backward_vae(batch, 1.0, workload.has_full_loss)
        trainer.offloading.fetch_state()
        vae.zero_grad()
        if workload.has_full_loss:
            trainer.backward_discriminators(batch, 1.0)
        del results  # An update holds the reconstruction to its end.
    return live.peak + untracked, trainer.offloading.offloaders[cpu].pool.nbytes, gpu.downloaded


if __name__ == "__main__":
    for name in sys.argv[1:]:
        workload = TRAINING[name]
        counted = count(workload, build(workload), (workload.vram_gib or 80) * GIB)
        peak, host, copied = (nbytes / GIB for nbytes in counted)
        print(f"{name}: {peak:.1f} GiB of VRAM, {host:.1f} GiB of RAM, {copied:.1f} GiB copied", flush=True)
