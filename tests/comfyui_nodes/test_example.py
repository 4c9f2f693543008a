"""The example workflow and the pack's metadata. With a real checkout, its server runs the example."""

import io
import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from importlib.metadata import version

import numpy as np
import pytest
from comfyui_nodes.checks import images
from comfyui_nodes.hosts import CHECKOUT, PACK, tiny_model
from PIL import Image
from safetensors.torch import save_file

EXAMPLE = json.loads((PACK / "example_workflows" / "surestep_vae.json").read_text("utf-8"))
IDS = {node["type"]: str(node["id"]) for node in EXAMPLE["nodes"]}
WIDGETS = {"VAELoader": ["vae_name"], "LoadImage": ["image"], "SaveImage": ["filename_prefix"]}
TIMEOUT_SECONDS = 300
needs_checkout = pytest.mark.skipif(not CHECKOUT, reason="needs COMFYUI_PATH")


def example_prompt():
    """In the form that the front end sends."""
    sources = {link: [str(source), slot] for link, source, slot, *_ in EXAMPLE["links"]}
    return {
        str(node["id"]): {
            "class_type": node["type"],
            "inputs": {each["name"]: sources[each["link"]] for each in node["inputs"]}
            | dict(zip(WIDGETS.get(node["type"], ()), node["widgets_values"], strict=False)),
        }
        for node in EXAMPLE["nodes"]
    }


def test_the_example_connects_only_inputs_that_its_nodes_have(pack):
    prompt = example_prompt()
    for name, unused in (("SurestepVAE", set()), ("SurestepReport", {"model"})):
        groups = pack.NODE_CLASS_MAPPINGS[name].INPUT_TYPES().values()
        assert set(prompt[IDS[name]]["inputs"]) == {key for group in groups for key in group} - unused
    assert prompt[IDS["VAEDecode"]]["inputs"]["vae"] == [IDS["SurestepVAE"], 0]


def test_the_pack_requires_this_release_of_surestep_and_nothing_else():
    text = (PACK / "pyproject.toml").read_text("utf-8")
    assert re.findall(r"^dependencies = (.*)", text, re.MULTILINE) == [f'["surestep=={version("surestep")}"]']


@needs_checkout
def test_comfyui_reads_the_registrys_metadata(comfy):
    from comfy_config.config_parser import extract_node_configuration

    metadata = extract_node_configuration(str(PACK))
    assert (metadata.project.version, metadata.tool_comfy.display_name) == (version("surestep"), "Surestep")


class Server:
    def __init__(self, port):
        self._address = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with self._opener.open(self._address + path, data, TIMEOUT_SECONDS) as response:
            return response.read()

    def is_up(self):
        try:
            return bool(self.ask("/queue"))
        except urllib.error.URLError:
            return False

    def run(self, prompt):
        """Returns the saved image and the report."""
        key = json.loads(self.ask("/prompt", {"prompt": prompt}))["prompt_id"]
        entry = wait_for(lambda: json.loads(self.ask(f"/history/{key}")).get(key))
        assert entry["status"]["status_str"] == "success", entry["status"]
        file = self.ask("/view?" + urllib.parse.urlencode(entry["outputs"][IDS["SaveImage"]]["images"][0]))
        return np.asarray(Image.open(io.BytesIO(file)), int), entry["outputs"][IDS["PreviewAny"]]["text"][0]


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


@pytest.fixture
def server(tmp_path):
    """On the loopback interface and without its API nodes. It writes only to `tmp_path`."""
    for folder in ("custom_nodes", "input", "models/vae"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "custom_nodes" / "surestep").symlink_to(PACK)
    save_file(tiny_model("wan-2.1").state_dict(), tmp_path / "models/vae/wan_2.1_vae.safetensors")
    Image.fromarray((255 * images(1, 50, 70)[0]).byte().numpy()).save(tmp_path / "input" / "example.png")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--cpu", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", tmp_path]
    flags += ["--disable-api-nodes", "--disable-auto-launch", "--database-url", f"sqlite:///{tmp_path}/db"]
    with subprocess.Popen([sys.executable, "main.py", *flags], cwd=CHECKOUT) as process:
        try:
            server = Server(port)
            wait_for(lambda: process.poll() is not None or server.is_up())
            assert process.poll() is None
            yield server
        finally:
            process.kill()


@needs_checkout
def test_the_server_runs_the_example_and_leaves_a_plain_workflow_as_it_was(server):
    def without_the_node(prefix):
        prompt = example_prompt()
        for name in ("VAEEncode", "VAEDecode", "SurestepReport"):
            prompt[IDS[name]]["inputs"]["vae"] = [IDS["VAELoader"], 0]
        prompt[IDS["SaveImage"]]["inputs"]["filename_prefix"] = prefix
        return prompt

    first, plain_report = server.run(without_the_node("first"))
    fast, report = server.run(example_prompt())
    last, _ = server.run(without_the_node("last"))
    assert first.shape == (48, 64, 3) and first.std() > 5
    assert np.array_equal(first, last) and np.abs(fast - first).max() <= 1
    assert "did not come from" in plain_report and "own code" not in report
    assert all(f"{half}: 1 call ran through surestep" in report for half in ("encode", "decode"))
    assert json.loads(server.ask("/workflow_templates")) == {"surestep": ["surestep_vae"]}
