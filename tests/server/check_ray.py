"""Two replicas on Ray Serve: `make test-ray`. pytest collects this file only when it is named."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from servers import pixels, save_model, server_process, wait_for

START_SECONDS = 300


@pytest.fixture(scope="module", autouse=True)
def isolated():
    """Ray opens ports on every interface, and without this file asks the clouds' metadata addresses."""
    names = [name for _, name in socket.if_nameindex()]
    has_config = (Path.home() / "ray_bootstrap_config.yaml").exists()
    assert names == ["lo"] and has_config and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0", (
        "use make test-ray"
    )


def replicas_of(server):
    found = []
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(child.cmdline()):
                found.append(child)
    return found


def progress_of(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def test_two_replicas_serve_images_and_outlive_the_death_of_one(command, tmp_path):
    [(name, lora), _] = save_model("sd", tmp_path)
    words = [tmp_path / "sd", "--size", "16x16", "--steps", 2]
    assert command("generate", *words, "--prompt", "a cat", "--lora", lora, "--device", "cpu")[0] == 0
    expected = pixels((tmp_path / "surestep.png").read_bytes())
    words += ["--replicas", 2, "--queue", 4, "--lora", f"{name}={lora}"]
    with (
        server_process(tmp_path / "log", *words, seconds=START_SECONDS) as server,
        ThreadPoolExecutor(3) as pool,
    ):

        def require_both_at_work():
            with (
                server.stream(num_inference_steps=900) as first,
                server.stream(num_inference_steps=900) as second,
            ):
                streams = progress_of(first), progress_of(second)
                assert all(next(stream)["progress"] < 50 for stream in (*streams, *streams))
                with server.stream(), server.stream():
                    assert server.generate().json()["error"]["code"] == "queue_full"
            wait_for(lambda: server.metric("surestep_requests_admitted") == 0)

        victim, survivor = replicas_of(server)
        require_both_at_work()
        assert all(
            np.array_equal(pixels(it), expected)
            for it in pool.map(lambda _: server.image(lora=name), range(8))
        )
        assert server.metric('surestep_generations_total{outcome="cancelled"}') >= 2
        assert server.generate(size="20x20").json()["error"]["param"] == "size"

        slow = server.image(num_inference_steps=100)
        with (
            server.stream(num_inference_steps=100) as first,
            server.stream(num_inference_steps=100) as second,
        ):
            streams = progress_of(first), progress_of(second)
            assert all("progress" in next(stream) for stream in streams)
            victim.kill()
            assert [list(stream)[-1]["b64_json"] for stream in streams] == [slow, slow]
        assert "A replica died during a request" in (tmp_path / "log").read_text()

        def is_replaced():
            """A request overtakes a long one only once the new replica is ready."""
            with server.stream(num_inference_steps=900) as response:
                next(stream := progress_of(response))
                quick = pool.submit(server.image)
                return any(quick.done() and event.get("progress", 100) < 90 for event in stream)

        wait_for(is_replaced, START_SECONDS)
        assert survivor in replicas_of(server)

        processes = psutil.Process(server.process.pid).children(recursive=True)
        with server.stream(num_inference_steps=100) as response:
            next(stream := progress_of(response))
            server.process.terminate()
            assert list(stream)[-1]["b64_json"] == slow
        server.process.join(120)
        assert server.process.exitcode == 0
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_video_jobs_have_one_owner(tmp_path):
    save_model("wan", tmp_path)
    words = [tmp_path / "wan", "--size", "16x16", "--frames", 5, "--steps", 2]
    words += ["--replicas", 2, "--data", tmp_path]
    with server_process(tmp_path / "log", *words, seconds=START_SECONDS) as server:
        job_ids = [server.submit(seed=seed) for seed in (0, 0, 0, 0, 1)]
        *same, other = map(server.video, job_ids)
        assert len(set(same)) == 1 and other not in same
