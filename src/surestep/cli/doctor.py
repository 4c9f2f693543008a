"""`surestep doctor`."""

import os
import platform
import shutil
from importlib import metadata
from typing import Annotated, Any

import typer

from surestep.cli.messages import say
from surestep.cli.onediff_variables import explain_variables
from surestep.errors import SurestepError
from surestep.runtime.support import require_support, why_unsupported
from surestep.utils.sizes import parse_size
from surestep.utils.support import note_on_newer_diffusers, why_diffusers_before

_PACKAGES = ("surestep", "torch", "triton", "diffusers", "transformers", "accelerate", "av")
_USUAL_HEAD_DIMS = (64, 128)


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="A diffusers pipeline, to see what fits. Only its configs are read.")
    ] = None,
    vram: Annotated[str | None, typer.Option(help="With MODEL: the VRAM to plan for, such as 24GiB.")] = None,
) -> None:
    """Check each kernel on this machine and say what to do about problems, or say how MODEL fits the GPU."""
    if model is not None:
        _explain_fit(model, vram)
    elif vram is not None:
        raise SurestepError("--vram needs a model: surestep doctor MODEL --vram 24GiB")
    else:
        _check_machine()


def _explain_fit(model: str, vram: str | None) -> None:
    nbytes = None if vram is None else parse_size(vram)
    if vram is not None and not nbytes:
        raise SurestepError(f"--vram must be a size such as 24GiB, not {vram!r}")
    require_support("doctor MODEL")
    from surestep.generation.fitting import explain
    from surestep.weights.streaming.gpu import default_gpu

    if not nbytes:
        if (gpu := default_gpu()) is None:
            raise SurestepError("there is no CUDA GPU here; say what to plan for, as in --vram 24GiB")
        nbytes = gpu.capacity()
    for line in explain(model, nbytes):
        say(line)


def _check_machine() -> None:
    import torch

    from surestep.ops.backend import why_no_kernels

    versions = {name: _version(name) for name in _PACKAGES}
    print(f"{'python':14}{platform.python_version()}")
    for name, version in versions.items():
        print(f"{name:14}{version or 'missing'}")
    has_gpu = torch.cuda.is_available()
    print(f"{'gpu':14}{_describe_gpu() if has_gpu else 'none'}")
    advice = _advice(versions, has_gpu, built_for_cuda=torch.version.cuda is not None)
    if explanations := explain_variables(os.environ):
        print("\nOneDiff's variables:", *(f"  {line}" for line in explanations), sep="\n")
    if unsupported := why_unsupported():
        print("", *advice, f"surestep leaves every model as it is, since {unsupported}.", sep="\n")
        return
    advice += _advice_on_diffusers()

    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    if not has_gpu and versions["triton"] and not os.environ.get("SURESTEP_KERNELS"):
        advice.append(
            "To check the kernels without a GPU, set TRITON_INTERPRET=1 and SURESTEP_KERNELS=triton."
        )
    reason = why_no_kernels(device)
    print(
        f"\nChecking the PyTorch reference ops, since {reason}:"
        if reason
        else "\nChecking the Triton kernels:"
    )
    passed = _print_checks(device)
    if has_gpu and not reason:
        _print_races(device)
    if not passed:
        advice.append(
            "A check failed. Set SURESTEP_KERNELS=torch to do without the kernels, and report this output."
        )
    if has_gpu and reason:
        advice.append(f"For full speed surestep needs Triton 3.6 and an Ampere or newer GPU, but {reason}.")
    print("", *advice or ["No problems found."], sep="\n")
    if not passed:
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_gpu() -> str:
    import torch

    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, {libraries}"


def _advice(versions: dict[str, str | None], has_gpu: bool, built_for_cuda: bool) -> list[str]:
    advice = []
    if not has_gpu:
        fix = "check the driver with nvidia-smi" if built_for_cuda else "install a CUDA build of torch"
        advice.append(f"No CUDA GPU is in use, so surestep runs on PyTorch ops. If you have one, {fix}.")
    elif not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        advice.append("Triton needs a C compiler: install gcc, or name one in CC.")
    if os.environ.get("SURESTEP_DISABLE", "") not in ("", "0"):
        advice.append("SURESTEP_DISABLE is set, so accelerate does nothing. Unset it.")
    for package, purpose in (("av", "write videos"), ("transformers", "load text and image encoders")):
        if not versions[package]:
            advice.append(f"To {purpose}, run: pip install {package}")
    return advice


def _advice_on_diffusers() -> list[str]:
    from surestep.models.registry import ENTRIES

    advice = [
        f"{entry.class_name} has no rewrite, since {cause}. If you use that model, upgrade diffusers."
        for entry in ENTRIES
        if (cause := why_diffusers_before(entry.oldest))
    ]
    return [*advice, note] if (note := note_on_newer_diffusers()) else advice


def _print_checks(device: Any) -> bool:
    import torch

    from surestep.ops.selfcheck import check_kernels

    # Triton's interpreter has no bf16.
    dtypes = (torch.float16, *([torch.bfloat16] if device.type == "cuda" else []), torch.float32)
    passed = True
    for check in check_kernels(device, dtypes):
        outcome = check.error or f"{check.distance:.1e} from float64"
        dtype = str(check.dtype).removeprefix("torch.")
        print(f"  {'ok' if check.ok else 'FAILED':8}{check.name:26}{dtype:10}{outcome}", flush=True)
        passed &= check.ok
    return passed


def _print_races(device: Any) -> None:
    from surestep.ops import flash_attention
    from surestep.ops.attention import flash_race
    from surestep.ops.backend import HALVES, forced_backend, has_tma, is_hopper
    from surestep.ops.op import OPS

    races = [each.race for op in OPS for each in op.implementations if each.race and not has_tma(device)]
    if is_hopper(device) and flash_attention.is_installed() and not forced_backend():
        races += map(flash_race, _USUAL_HEAD_DIMS)
    if races:
        print("\nThis GPU runs these kernels only where they beat cuDNN or cuBLAS:")
    for race in races:
        for dtype in HALVES:
            if times := race.times(device, dtype):
                figures = f"{1000 * times.ours:.2f} ms against {1000 * times.library:.2f}"
            else:
                figures = f"could not run: {race.errors.get((device, dtype))}"
            verdict = "used" if times and times.is_won else "unused"
            print(f"  {verdict:8}{race.name:44}{str(dtype).removeprefix('torch.'):10}{figures}", flush=True)
