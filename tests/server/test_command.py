import socket
import subprocess
import sys

import pytest
from servers import save_model


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (["--api-key", ""], "not empty"),
        (["--max-body", "lots"], "such as 32MiB"),
        (["--keep-hours", "0"], "above 0"),
        (["--lora", "ink.safetensors"], "NAME=FILE"),
        (["--steps", "0"], "--steps must be at least 1"),
        (["--ray-address", "auto"], "needs --replicas"),
    ],
)
def test_bad_options_are_refused(words, saying, assert_refused):
    assert_refused("serve", *words, saying=saying)


@pytest.mark.parametrize(
    ("words", "saying"),
    [([], "give --api-key"), (["--api-key", "k"], "was allowed"), (["--no-api-key"], "was allowed")],
)
def test_another_address_needs_a_key_or_a_waiver(words, saying, assert_refused, monkeypatch):
    def refuse(*_, **__):
        raise OSError(0, "it was allowed")

    monkeypatch.delenv("SURESTEP_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", refuse)
    assert_refused("serve", "--host", "0.0.0.0", *words, saying=saying)


def test_a_port_in_use_is_refused_before_the_model_loads(assert_refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused("serve", "nowhere", "--port", taken.getsockname()[1], saying="in use")


def test_defaults_that_the_model_cannot_take_end_the_server(command, tmp_path):
    save_model("ddpm", tmp_path)
    status, _, errors = command("serve", "ddpm", "--port", 0, "--guidance", 3)
    assert status == 1 and errors.endswith("takes no --guidance\n")


def test_a_missing_extra_is_named(assert_refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_refused("serve", saying="pip install '.[serve]'")


def test_the_commands_load_without_torch_or_fastapi():
    code = "import sys, surestep.cli.app; sys.exit(bool({'torch', 'fastapi'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
