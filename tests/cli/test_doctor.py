import torch

from surestep.ops import selfcheck


def test_doctor_names_versions_and_checks_every_operation(command):
    status, output, _ = command("doctor")
    assert status == 0 and torch.__version__.split("+")[0] in output
    assert "  ok      GEGLU" in output and "FAILED" not in output
    assert torch.cuda.is_available() or "No CUDA GPU" in output


def test_doctor_fails_and_advises_when_a_kernel_is_wrong(command, monkeypatch):
    def wrong_but_in_float64(x):
        return x if x.dtype == torch.float64 else 1.1 * x

    monkeypatch.setattr(selfcheck, "_CASES", {"broken": (wrong_but_in_float64, [(4, 4)])})
    status, output, _ = command("doctor")
    assert status == 1 and "FAILED  broken" in output and "SURESTEP_KERNELS=torch" in output


def test_doctor_explains_onediffs_variables_but_shows_no_value(command, monkeypatch):
    monkeypatch.setattr(selfcheck, "_CASES", {})
    for name in ("ONEFLOW_CONV_ALLOW_HALF_PRECISION_ACCUMULATION", "ONEDIFF_DEBUG", "NEXFORT_NEW"):
        monkeypatch.setenv(name, "secret")
    status, output, _ = command("doctor")
    assert status == 0 and "secret" not in output and "ONEDIFF_DEBUG: if true" in output
    assert (
        "ACCUMULATION: no effect: surestep always accumulates" in output
        and "NEXFORT_NEW: no effect" in output
    )
