"""The small helpers, the names that refuse, and the check of the install."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

import surestep
from onediff import utils
from onediff.infer_compiler.backends.oneflow.utils.cost_util import cost_cnt
from onediff.optimization.quant_optimizer import quantize_model
from onediff.torch_utils import TensorInplaceAssign
from onediff.torch_utils.module_operations import get_sub_module, modify_sub_module


@pytest.mark.parametrize(
    "name",
    [
        "onediff.infer_compiler:oneflow_compiler_config",
        "onediff.infer_compiler.with_oneflow_compile:oneflow_compile",
        "onediff.infer_compiler.backends.deployable_module:DeployableModule",
        "onediff.infer_compiler.backends.oneflow.transform:register",
        "onediff.optimization:rewrite_self_attention",
        "onediff.utils.import_utils:is_nexfort_available",
        "onediffx:compiler_config",
        "onediffx:compile_options",
        "onediffx:version_tuple",
        "onediffx.lora:update_graph_with_constant_folding_info",
        "nexfort.compilers:transform",
        "oneflow:Tensor",
    ],
)
def test_a_name_can_be_imported(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "onediff.infer_compiler:DeployableModule.apply_online_quant",
        "onediff.quantization:QuantPipeline.from_quantized",
        "onediff.quantization:setup_onediff_quant",
    ],
)
def test_a_function_of_the_paid_edition_names_the_option_to_use(name):
    with pytest.raises(surestep.SurestepError, match="fp8=True"):
        pkgutil.resolve_name(name)(None)


def test_the_paid_editions_package_cannot_be_imported():
    with pytest.raises(ModuleNotFoundError, match=r"onediff_quant needs OneDiff's paid edition.*fp8=True"):
        importlib.import_module("onediff_quant.utils")


def test_quantize_model_warns_and_returns_the_model():
    model = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match=r"stays as it is.*fp8=True"):
        assert quantize_model(model, inplace=True) is model and quantize_model(model=model) is model


@pytest.mark.parametrize(
    "name",
    ["oneflow.float16", "oneflow.cuda.Event", "oneflow.nn.Module", "oneflow.nn.functional.interpolate"],
)
def test_oneflow_says_that_it_is_no_tensor_library(name):
    module, _, attribute = name.rpartition(".")
    with pytest.raises(AttributeError, match=f"{name} is missing.* not the OneFlow tensor library"):
        getattr(importlib.import_module(module), attribute)


def test_a_pipeline_that_onediff_removed_names_its_replacement():
    with pytest.raises(ImportError, match=r"diffusers' StableDiffusionImg2ImgPipeline .*compile_pipe"):
        from onediff import OneFlowStableDiffusionImg2ImgPipeline  # noqa: F401
    assert not hasattr(importlib.import_module("onediff"), "anything_else")


def test_cost_cnt_logs_only_if_asked(caplog):
    assert cost_cnt()(abs)(-1) == 1 and not caplog.messages
    assert cost_cnt(debug=True, message="first")(abs)(-2) == 2 and cost_cnt(abs)(-3) == 3
    with cost_cnt(True, "last"):
        pass
    pattern = r"(\w+) took [\d.]+ s, [+-]\d+ MiB of GPU memory and [+-]\d+ MiB of host memory"
    assert [re.fullmatch(pattern, message)[1] for message in caplog.messages] == ["first", "abs", "last"]


def test_variables_are_written_and_read(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ODD": "many"})
    utils.set_boolean_env_var("A", True)
    utils.set_integer_env_var("B", 7)
    assert (utils.parse_boolean_from_env("A"), utils.parse_integer_from_env("B")) == (True, 7)
    utils.set_boolean_env_var("A", None)
    assert (utils.parse_boolean_from_env("A", False), utils.parse_integer_from_env("ODD", 3)) == (False, 3)


def test_modules_are_found_and_replaced_by_name():
    model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(torch.nn.ReLU())})
    with TensorInplaceAssign(model):
        modify_sub_module(model, "layers.0", tanh := torch.nn.Tanh())
    assert get_sub_module(model, "layers.0") is tanh


@pytest.mark.parametrize("package", ["onediff", "onediffx", "oneflow", "nexfort"])
def test_a_mixed_install_fails_with_the_command_that_repairs_it(package, tmp_path):
    origin = {
        "url": "https://example.org/a.git",
        "vcs_info": {"vcs": "git", "commit_id": "1f"},
        "subdirectory": "compat",
    }
    for name in ("onediff", "surestep_onediff"):
        (record := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (record / "direct_url.json").write_text(json.dumps(origin))
    done = subprocess.run(
        [sys.executable, "-c", f"import {package}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "pip uninstall -y onediff surestep-onediff &&" in done.stderr
    assert "pip install 'git+https://example.org/a.git@1f#subdirectory=compat'" in done.stderr


def test_installing_keeps_an_old_stack():
    old = {"torch": "2.1.0", "diffusers": "0.24.0", "transformers": "4.27.1", "huggingface-hub": "0.19.4"}
    required = map(Requirement, metadata.requires("surestep") + metadata.requires("surestep-onediff"))
    bounds = {need.name: need.specifier for need in required if need.marker is None}
    assert all(version in bounds[name] for name, version in old.items())
