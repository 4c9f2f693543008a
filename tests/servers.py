"""Servers for tests, on a free port of this machine: on a thread, or as a process."""

import base64
import io
import os
import re
import ssl
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from child_processes import quick_context
from PIL import Image
from safetensors.torch import save_file

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytest.importorskip("prometheus_client")
openai = pytest.importorskip("openai")
httpx = pytest.importorskip("httpx2")

PATIENCE_SECONDS = 120
# Or each client would read the system's certificates.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def wait_for(condition, seconds=PATIENCE_SECONDS, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


def save_model(name, folder):
    """A tiny pipeline. Returns its LoRAs as `Setup` takes them."""
    import tiny_loras
    import tiny_pipelines

    (pipe := getattr(tiny_pipelines, name)()).save_pretrained(folder / name)
    loras = [(lora, str(folder / f"{lora}.safetensors")) for lora in ("ink", "oil") if name == "sd"]
    for seed, (_, path) in enumerate(loras):
        save_file(tiny_loras.peft_layout(pipe, seed=seed), path)
    return tuple(loras)


def encoded(image, format="png", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def pixels(content):
    """Of a file's bytes, or of their base64."""
    return np.asarray(
        Image.open(io.BytesIO(base64.b64decode(content) if isinstance(content, str) else content))
    )


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(
            base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, verify=_NO_CERTIFICATES
        )

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, http_client=self.http)

    def generate(self, **fields):
        return self.http.post("/v1/images/generations", json={"prompt": "a cat", "seed": 0} | fields)

    def image(self, **fields):
        return self.generate(**fields).raise_for_status().json()["data"][0]["b64_json"]

    def stream(self, **fields):
        body = {"prompt": "a cat", "seed": 0, "stream": True, "progress": True} | fields
        return self.http.stream("POST", "/v1/images/generations", json=body)

    def submit(self, **fields):
        return (
            self.http.post("/v1/videos", json={"prompt": "a cat", "seed": 0} | fields)
            .raise_for_status()
            .json()["id"]
        )

    def job(self, job_id):
        return self.http.get(f"/v1/videos/{job_id}").raise_for_status().json()

    def finished(self, job_id):
        return wait_for(lambda: (job := self.job(job_id))["completed_at"] and job)

    def video(self, job_id):
        assert self.finished(job_id)["error"] is None
        return self.http.get(f"/v1/videos/{job_id}/content").raise_for_status().content

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.+)", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0


class Gated:
    """A model that warms up once, and can be held after a request's first step."""

    def __init__(self, model, **setup):
        from surestep.generation.setup import Setup
        from surestep.server.model import LocalModel

        self._model, self._info = LocalModel(Setup(str(model), device="cpu", **setup), print), None
        self.may_go_on, self.is_held = threading.Event(), threading.Event()
        self.may_go_on.set()
        # The steps that each request has run.
        self.steps = []

    def __getattr__(self, name):
        return getattr(self._model, name)

    def start(self, defaults):
        assert self.may_go_on.wait(PATIENCE_SECONDS)
        self._info = self._info or self._model.start(defaults)
        return self._info

    def run(self, request, on_step):
        def hold(done, total):
            self.steps[-1] = done
            on_step(done, total)
            self.is_held.set()
            assert self.may_go_on.wait(PATIENCE_SECONDS)

        self.steps.append(0)
        return self._model.run(request, hold)

    @contextmanager
    def holding(self):
        self.steps.clear()
        self.is_held.clear()
        self.may_go_on.clear()
        try:
            yield
        finally:
            self.may_go_on.set()


@contextmanager
def serving(model, folder, defaults, waits=True, **changes):
    from surestep.generation.request import Request
    from surestep.server.listening import listen, url_of
    from surestep.server.running import Server
    from surestep.server.settings import Settings

    settings = {"name": "tiny", "queue_capacity": 8, "max_body_bytes": 2**20, "keep_seconds": 3600} | changes
    request = Request(model.runner.setup.model, **defaults)

    def run():
        try:
            server.run(lambda: None)
        except Exception as error:
            client.failure = error

    with listen("127.0.0.1", 0) as listener:
        server = Server(model, Settings(defaults=request, folder=folder, **settings), listener)
        client = Client(url_of(listener))
        client.service, client.failure, client.thread = server.service, None, threading.Thread(target=run)
        client.thread.start()
        try:
            wait_for(lambda: not waits or server.service.state != "loading")
            if server.service.state == "stopping":
                client.thread.join()
                raise client.failure
            yield client
        finally:
            model.may_go_on.set()
            client.http.close()
            server.service.stop()
            client.thread.join()


@contextmanager
def server_process(log, *words, seconds=PATIENCE_SECONDS):
    """`surestep serve`, once it is ready."""
    log.write_text("")
    argv = ["surestep", "serve", "--port", "0", "--device", "cpu", *map(str, words)]
    process = quick_context().Process(target=_serve, args=(argv, log))
    process.start()

    def address():
        assert process.is_alive(), log.read_text()
        return re.search(r"Ready at (\S+)", log.read_text())

    try:
        client = Client(wait_for(address, seconds)[1])
        client.process = process
        with client.http:
            yield client
    finally:
        process.terminate()
        process.join(PATIENCE_SECONDS)
        process.kill()


def _serve(argv, log):
    import gc

    import torch

    from surestep.cli.app import main

    gc.freeze()
    torch.set_num_threads(1)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = argv
    main()
