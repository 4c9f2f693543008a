"""2,000 mixed requests from 8 clients: `make test-soak`. pytest collects this file only when it is named."""

import io
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import av
import numpy as np
import psutil
import pytest
from PIL import Image
from servers import encoded, httpx, pixels, save_model, server_process, wait_for

from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup

CLIENTS = 8
MAX_GROWTH = 16 * 2**20
PHOTO = Image.radial_gradient("L").resize((24, 16)).convert("RGB")
BAD = [
    {"size": "20x20"},
    {"num_inference_steps": 0},
    {"lora": "chalk"},
    {"seed": "x"},
    {"prompt": "a" * 2**21},
]


def draw_request(number, loras):
    """Each has its own seed, so no two results are alike."""
    choose = random.Random(number).choice
    return Request(
        "",
        prompt=choose(["a cat", "a lighthouse at dusk", "fog"]),
        seed=number,
        steps=choose([2, 3]),
        size=choose([(16, 16), (32, 16), (16, 32)]),
        guidance=choose([1.0, 5.0]),
        loras=choose([None, *(((name, 0.5),) for name, _ in loras)]),
        **({"image": choose([None, None, PHOTO]), "count": choose([1, 1, 2])} if loras else {"frames": 5}),
    )


def fields_of(request):
    fields = {
        "prompt": request.prompt,
        "seed": request.seed,
        "num_inference_steps": request.steps,
        "size": "{}x{}".format(*request.size),
        "guidance_scale": request.guidance,
        "n": request.count,
        "lora": request.loras
        and json.dumps([{"name": name, "scale": scale} for name, scale in request.loras]),
    }
    return {name: value for name, value in fields.items() if value is not None}


def fetch_images(server, request):
    fields = fields_of(request)
    if request.image:
        response = server.http.post("/v1/images/edits", data=fields, files={"image": encoded(request.image)})
    elif request.seed % 4 == 0:
        with server.stream(**fields, progress=False) as response:
            return [
                pixels(json.loads(line[6:])["b64_json"])
                for line in response.iter_lines()
                if line.startswith("data")
            ]
    else:
        response = server.generate(**fields, response_format="url" if request.seed % 4 == 1 else "b64_json")
    data = response.raise_for_status().json()["data"]
    return [pixels(each.get("b64_json") or server.http.get(each["url"]).content) for each in data]


def abandon_images(server, request):
    fields = fields_of(request) | {"num_inference_steps": 900}
    if request.seed % 40 < 20:
        with server.stream(**fields) as response:
            assert "progress" in next(response.iter_lines())
    else:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/images/generations", json=fields, timeout=httpx.Timeout(60, read=0.3))


def frames_of(content):
    with av.open(io.BytesIO(content)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def fetch_video(server, request):
    job_id = server.submit(**fields_of(request))
    wait_for(lambda: server.job(job_id)["completed_at"], pause=0.25)
    return frames_of(server.video(job_id))


def abandon_video(server, request):
    job_id = server.submit(**fields_of(request) | {"num_inference_steps": 900})
    time.sleep(0.6)
    assert server.http.delete(f"/v1/videos/{job_id}").json()["deleted"]


def run_alone(runner, request, folder):
    from surestep.generation.writing import write_video

    result = runner.run(request)
    if not runner.makes_video:
        return [np.asarray(image) for [image] in result.clips]
    write_video(result.clips[0], path := folder / "expected.mp4", result.fps)
    return frames_of(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "total", "route", "fetch", "abandon"),
    [
        ("sd", 2000, "/v1/images/generations", fetch_images, abandon_images),
        ("wan", 500, "/v1/videos", fetch_video, abandon_video),
    ],
    ids=["images", "videos"],
)
def test_none_is_lost_or_mixed_up_and_memory_stays_flat(name, total, route, fetch, abandon, tmp_path):
    loras, results, memory = save_model(name, tmp_path), {}, []
    words = [tmp_path / name, "--size", "16x16", "--max-body", "1MiB", "--data", tmp_path]
    words += [f"--lora={lora}={path}" for lora, path in loras] or ["--frames", 5]

    def send(number):
        request = draw_request(number, loras)
        memory.append((process.memory_info().rss, process.num_fds()))
        if number % 20 == 7:
            response = server.http.post(route, json=fields_of(request) | random.Random(number).choice(BAD))
            assert response.status_code in (400, 413) and response.json()["error"]["message"]
            return "refused"
        if number % 20 == 13:
            abandon(server, request)
            return "abandoned"
        results[number] = fetch(server, request)
        return "answered"

    with server_process(tmp_path / "log", *words) as server, ThreadPoolExecutor(CLIENTS) as clients:
        process, start = psutil.Process(server.process.pid), time.monotonic()
        counts = Counter(clients.map(send, range(total)))
        seconds = time.monotonic() - start
        wait_for(lambda: server.metric("surestep_requests_admitted") == 0)
        made, stopped = (
            server.metric(f'surestep_generations_total{{outcome="{it}"}}') for it in ("ok", "cancelled")
        )

    runner = Runner(Setup(str(tmp_path / name), device="cpu", loras=loras), print)
    # In another order, so that whatever one request leaves behind for the next would show.
    wrong = [
        number
        for number in sorted(results, reverse=True)
        if not np.array_equal(results[number], run_alone(runner, draw_request(number, loras), tmp_path))
    ]
    quarters = [memory[start : start + total // 4] for start in range(0, total, total // 4)]
    rss, files = ([median(sample[index] for sample in quarter) for quarter in quarters] for index in (0, 1))
    print(
        f"\n{total} requests in {seconds:.0f} s: {dict(counts)}",
        f"{stopped:.0f} stopped mid-run, {len(wrong)} wrong",
    )
    print(
        "Median RSS of each quarter, in MiB:", *(f"{size / 2**20:.1f}" for size in rss), "Open files:", *files
    )
    assert wrong == [] and made == counts["answered"] == total * 9 // 10
    assert rss[-1] - rss[1] < MAX_GROWTH and files[-1] <= files[0] + CLIENTS
    assert "Traceback" not in (tmp_path / "log").read_text()
