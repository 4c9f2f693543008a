import atexit
import gc
import os
import sys
from dataclasses import replace

import pytest
import torch

from surestep.cli.app import main
from surestep.utils.support import why_diffusers_before

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Threads that share their cores with other workers wait on each other for most of the time.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("diffusers"):
            if cause := why_diffusers_before(*mark.args):
                item.add_marker(pytest.mark.skip(reason=cause))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif item.get_closest_marker("large") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: `make test-large`"))


def pytest_collection_finish():
    """Or every full collection walks through all that the libraries made when they were imported."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton's bindings report leaks.


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    """No gradients, no TF32 and none of the user's settings, unless a test asks for them."""
    monkeypatch.delenv("SURESTEP_DISABLE", raising=False)
    monkeypatch.delenv("SURESTEP_KERNELS", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def cpu_graphs(monkeypatch):
    """The CPU takes graphs as a GPU does. Interpreted kernels are not recorded."""
    from recorded_graphs import RecordedGraph

    from surestep.runtime.executors import graphs

    monkeypatch.setitem(graphs.FACTORIES, "cpu", RecordedGraph)


@pytest.fixture
def simulated_gpu(monkeypatch):
    """What `vram=` then places models on. It needs no room for the libraries' workspaces."""
    from simulated_gpu import SimulatedGpu

    from surestep.runtime import budget
    from surestep.weights.streaming import gpu

    simulated = SimulatedGpu()
    monkeypatch.setattr(gpu, "default_gpu", lambda: simulated)
    monkeypatch.setattr(budget, "LEAST_ACTIVATIONS", 0)
    return simulated


@pytest.fixture
def streaming_device(device, simulated_gpu, monkeypatch):
    """The simulated GPU or a real one, whose other memory would dwarf a tiny model and is not counted."""
    from surestep.weights.streaming import gpu

    if device.type == "cuda":
        real = gpu.CudaGpu(device)
        real.allocated = real.reserved = lambda: 0
        monkeypatch.setattr(gpu, "default_gpu", lambda: real)
    return device


@pytest.fixture
def offloading_gpu(device, monkeypatch):
    """What training on `device` offloads from, however small a tensor is."""
    from offloading_gpus import SimulatedTwoWayGpu, SlowCudaGpu

    from surestep.recompute import host_memory, offload

    gpu = SlowCudaGpu(device) if device.type == "cuda" else SimulatedTwoWayGpu()
    monkeypatch.setattr(host_memory, "gpu_of", lambda asked: gpu if asked == device else None)
    monkeypatch.setattr(host_memory, "spare_ram", lambda: 2**40)
    monkeypatch.setattr(offload, "SMALLEST", 256)
    yield gpu
    gc.collect()  # Unpinning synchronizes, which must not happen within a later test's graph capture.
    assert gpu.faults == []


@pytest.fixture
def kernel_device(device, monkeypatch):
    """A device that runs our kernels: the GPU, or else the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("a process runs either compiled or interpreted kernels")
    monkeypatch.setenv("SURESTEP_KERNELS", "triton")
    if device.type == "cpu":
        keep_masks_boolean(monkeypatch)
        round_as_a_gpu_does(monkeypatch)
        skip_unread_checks(monkeypatch)
        patch_language_once_per_launch(monkeypatch)
    return device


@pytest.fixture
def unchecked(monkeypatch):
    """As in a new process, no block has been probed and no op checked."""
    from surestep.ops import backend, op
    from surestep.runtime.guards import probe

    monkeypatch.setattr(probe, "_verdicts", {})
    monkeypatch.setattr(op, "_sound", set())
    yield
    op.failures.clear()
    backend._why_no_kernels.cache_clear()


@pytest.fixture
def new_machine(device, unchecked, monkeypatch):
    """A device that passes for a GPU, so that its kernels are checked. On a CPU they are interpreted."""
    from surestep.ops import backend

    pytest.importorskip("triton")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("a process runs either compiled or interpreted kernels")
    if device.type == "cpu":
        keep_masks_boolean(monkeypatch)
        round_as_a_gpu_does(monkeypatch)
        skip_unread_checks(monkeypatch)
        patch_language_once_per_launch(monkeypatch)
    monkeypatch.setattr(backend, "_unfit_device", lambda device: None)
    backend._why_no_kernels.cache_clear()
    return device


def round_as_a_gpu_does(monkeypatch):
    """The interpreter loses the carry when a mantissa rounds up to the next power of two."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(values, source, target, rounding):
        if not target.is_fp8():
            return own(values, source, target, rounding)
        return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def skip_unread_checks(monkeypatch):
    """The interpreter spends most of its time on overflow checks, whose results it reads only to debug."""
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))


def patch_language_once_per_launch(monkeypatch):
    """The interpreter patches all of `tl` again for each call of a helper, which takes 40% of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_unpatched(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)


def keep_masks_boolean(monkeypatch):
    """The interpreter widens a scalar's comparison as it broadcasts it. In 3.9 it then refuses the mask."""
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def splat_as_typed(builder, result_type, scalar):
        result = splat(builder, result_type, scalar)
        if result_type.scalar.is_bool():
            return type(result)(result.data.astype(bool), result_type.scalar)
        return result

    monkeypatch.setattr(InterpreterBuilder, "create_splat", splat_as_typed)


@pytest.fixture
def room(monkeypatch):
    """Calls run out of memory unless their slices have at most `room.elements`."""
    from surestep.runtime.executors.rewritten import Rewritten

    run = Rewritten.run

    def run_within(executor, model, call, attempt):
        if not 0 < attempt.slice_elements <= run_within.elements:
            raise torch.OutOfMemoryError("no room")
        return run(executor, model, call, attempt)

    run_within.elements = 2**40
    monkeypatch.setattr(Rewritten, "run", run_within)
    return run_within


@pytest.fixture
def uncompiled():
    """For tests of other things: torch.compile takes half a minute for each kind of block."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def traced_graphs(device, monkeypatch):
    """The graphs that torch.compile has traced. On a CPU it builds no code for them, which is slow."""
    from surestep.runtime.executors import block_compiler
    from surestep.utils import torch_private

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager" if device.type == "cpu" else "inductor")(
            graph, inputs
        )

    torch.compiler.reset()
    block_compiler._compiled.cache_clear()
    monkeypatch.setattr(torch_private, "inductor", backend)
    yield graphs
    block_compiler._compiled.cache_clear()


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    from surestep.kernels.launch import Kernel

    names, launch = [], Kernel.__call__

    def record(kernel, *args, **kwargs):
        names.append(kernel.jitted.fn.__name__.removesuffix("_kernel"))
        launch(kernel, *args, **kwargs)

    monkeypatch.setattr(Kernel, "__call__", record)
    return names


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run `surestep` in an empty folder. Returns its exit status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["surestep", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def assert_refused(command):
    def assert_refused(*words, saying):
        status, _, errors = command(*words)
        assert status == 1
        assert errors.startswith("surestep: ") and errors.count("\n") == 1 and saying in errors

    return assert_refused
