import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from servers import Gated, encoded, openai, pixels, save_model, serving, wait_for

import surestep

DEFAULTS = {"steps": 2, "size": (16, 16)}
PHOTO = Image.merge("RGB", [Image.radial_gradient("L"), *[Image.linear_gradient("L")] * 2]).resize((24, 16))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return Gated(folder / "sd", loras=save_model("sd", folder))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("data"), DEFAULTS, queue_capacity=4) as server:
        yield server


@pytest.fixture
def generate(command, model, tmp_path):
    def generate(*words):
        status, _, errors = command("generate", model.runner.setup.model, "--device", "cpu", *words)
        assert status == 0, errors
        return pixels((tmp_path / "surestep.png").read_bytes())

    return generate


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def connect(server, fields=None, headers=""):
    """A client that can leave at any time."""
    body = b"" if fields is None else json.dumps({"prompt": "a cat"} | fields).encode()
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)
    headers = headers or f"Content-Length: {len(body)}"
    connection.sendall(
        f"POST /v1/images/generations HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + body
    )
    return connection


def test_an_image_equals_generates_whatever_runs_beside_it(server, model, generate):
    extra = {
        "seed": 7,
        "num_inference_steps": 3,
        "guidance_scale": 4,
        "negative_prompt": "fog",
        "scheduler": "euler",
    }
    others = [{"lora": "oil"}, {"size": "8x24", "scheduler": "dpmpp-2m"}, {"n": 2}]

    def ours(lora):
        answer = server.openai().images.generate(
            model="tiny",
            prompt="a dog",
            size="24x16",
            quality="high",
            user="x",
            extra_body=extra | {"lora": lora},
        )
        assert (answer.size, answer.seed, answer.warnings) == ("24x16", 7, [])
        return pixels(answer.data[0].b64_json)

    with ThreadPoolExecutor(3) as pool:
        beside = [pool.submit(server.image, **fields) for fields in others]
        served = ours({"name": "ink", "scale": 0.5})
    assert len({each.result() for each in beside}) == 3
    words = ["--prompt", "a dog", "--size", "24x16", "--seed", 7, "--steps", 3, "--guidance", 4]
    words += [
        "--negative-prompt",
        "fog",
        "--scheduler",
        "euler",
        "--lora",
        f"{model.runner.setup.loras[0][1]}:0.5",
    ]
    assert np.array_equal(served, generate(*words))
    assert not np.array_equal(served, ours(None))


def test_an_edit_equals_generates_and_repaints_what_is_transparent(server, generate, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # On its side, as a phone saves it.
    (tmp_path / "photo.jpg").write_bytes(photo := encoded(PHOTO, "jpeg", exif=exif))
    white = Image.new("L", (16, 24))
    white.paste(255, (0, 0, 16, 12))
    white.save(tmp_path / "mask.png")
    mask = Image.new("RGBA", (16, 24), "white")
    mask.paste((0, 0, 0, 0), (0, 0, 16, 12))
    extra = {"seed": 1, "strength": 1, "lora": {"name": "ink", "scale": 0}}
    answer = server.openai().images.edit(prompt="a", image=[photo], mask=encoded(mask), extra_body=extra)
    words = ["--prompt", "a", "--image", "photo.jpg", "--mask", "mask.png", "--seed", 1, "--strength", 1]
    assert np.array_equal(pixels(answer.data[0].b64_json), expected := generate(*words, "--steps", 2))
    assert expected.shape == (24, 16, 3)

    body = {"prompt": "a", "images": [{"image_url": data_url(photo)}], **extra}
    masked, whole = (
        pixels(server.http.post("/v1/images/edits", json=body | more).json()["data"][0]["b64_json"])
        for more in ({"mask": {"image_url": data_url(encoded(mask))}}, {})
    )
    assert np.array_equal(masked, expected) and not np.array_equal(whole, expected)


def test_no_size_lora_or_number_of_steps_needs_another_warm_up(server, model, monkeypatch):
    from surestep.runtime.guards import probe

    monkeypatch.setattr(torch, "compile", None)
    probed, before = dict(probe._verdicts), surestep.report(model.runner.pipe)
    server.image(size="24x8", num_inference_steps=3, lora=[{"name": "oil"}, {"name": "ink"}])
    server.image(image=data_url(encoded(PHOTO)), strength=1)
    after = surestep.report(model.runner.pipe)
    assert probed and probe._verdicts == probed
    assert after.parts["unet"].fast_calls - before.parts["unet"].fast_calls == 5
    assert after.plain_calls == before.plain_calls and after.blocks_fast == after.blocks_total


def test_a_random_seed_is_told_and_gives_the_image_again(server):
    first, second = (server.generate(seed=seed).json() for seed in (None, -1))
    assert first["data"] != second["data"]
    assert server.image(seed=first["seed"]) == first["data"][0]["b64_json"]


def test_formats_and_urls(server):
    def fetch(**fields):
        answer = server.openai().images.generate(
            prompt="a", response_format="url", extra_body={"seed": 0}, **fields
        )
        return [server.http.get(image.url) for image in answer.data]

    first, second = fetch(n=2, output_format="webp")
    assert first.headers["content-type"] == "image/webp" and first.content != second.content
    assert Image.open(io.BytesIO(first.content)).format == "WEBP"
    [small], [large] = (fetch(output_format="jpeg", output_compression=level) for level in (5, 100))
    assert Image.open(io.BytesIO(small.content)).format == "JPEG" and len(small.content) < len(large.content)
    assert server.http.get("/files/jobs.sqlite").status_code == 404


def test_an_image_at_a_url_expires(model, tmp_path):
    with serving(model, tmp_path, DEFAULTS, keep_seconds=0.2) as server:
        url = server.generate(response_format="url").json()["data"][0]["url"]
        wait_for(lambda: server.http.get(url).status_code == 404)
    assert list((tmp_path / "images").iterdir()) == []


def test_a_stream_has_only_the_events_that_openais_client_knows(server):
    images = server.openai().images
    [event] = images.generate(prompt="a cat", stream=True, partial_images=2, extra_body={"seed": 0})
    assert (event.type, event.b64_json) == ("image_generation.completed", server.image())
    assert [event.type for event in images.edit(prompt="a", image=encoded(PHOTO), stream=True)] == [
        "image_edit.completed"
    ]


def test_a_stream_tells_its_progress_on_request(server, model):
    with model.holding(), server.stream(num_inference_steps=4) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        assert next(events) == {"type": "image_generation.progress", "progress": 25}
        model.may_go_on.set()
        assert list(events)[-1]["type"] == "image_generation.completed"


def test_the_model_is_listed(server):
    [listed] = server.openai().models.list()
    assert listed == server.openai().models.retrieve("tiny")
    assert (listed.id, listed.loras, listed.size) == ("tiny", ["ink", "oil"], "16x16")
    assert listed.inputs == ["prompt", "negative_prompt", "image", "size", "guidance_scale"]


def test_fields_without_effect_are_named(server):
    warnings = server.generate(cfg_scale=3, style="vivid", generator_device="cuda").json()["warnings"]
    assert len(warnings) == 2 and "'cfg_scale'" in warnings[0] and "generator_device" in warnings[1]


@pytest.mark.parametrize(
    ("fields", "param", "saying"),
    [
        ({"prompt": None}, "prompt", "tiny needs prompt"),
        ({"prompt": "a" * 40_000}, "prompt", "40,000 characters"),
        ({"prompt": "\ud800"}, "prompt", "\\ud800"),
        ({"size": "big"}, "size", "WIDTHxHEIGHT"),
        ({"size": "20x20"}, "size", "multiples of 8"),
        ({"width": 16}, "height", "both"),
        ({"width": 80_000, "height": 8}, "size", "8192"),
        ({"n": 17}, "n", "16"),
        ({"seed": [1, 2]}, "seed", "integer"),
        ({"seed": 2**64}, "seed", "2^63"),
        ({"num_inference_steps": 0}, "num_inference_steps", "at least 1"),
        ({"guidance_scale": float("nan")}, "guidance_scale", "finite"),
        ({"output_format": "gif"}, "output_format", "'png', 'jpeg' or 'webp'"),
        ({"stream": True, "response_format": "url"}, "response_format", "b64_json"),
        ({"flow_shift": 3}, "flow_shift", "not a flow-matching model"),
        ({"true_cfg_scale": 3}, None, "no argument 'true_cfg_scale'"),
        ({"diffusers_kwargs": {"eta": 1}}, "diffusers_kwargs", "does not take"),
        ({"lora": "chalk"}, "lora", "this server has ink, oil"),
        ({"lora": {"name": "ink", "path": "ink.safetensors"}}, "lora", "only the name"),
        ({"image": "photo.png"}, "image", "no path or address"),
        ({"image": "data:image/png;base64,a"}, "image", "base64"),
        ({"image": data_url(b"%!PS-Adobe-3.0 EPSF-3.0")}, "image", "none of PNG"),
        ({"image": data_url(encoded(PHOTO)[:-40])}, "image", "damaged"),
        ({"mask": data_url(encoded(PHOTO))}, "mask", "needs image"),
        ({"input_reference": data_url(encoded(PHOTO))}, "input_reference", "send the image as image"),
    ],
)
def test_a_bad_field_is_refused_by_name_before_it_reaches_the_model(fields, param, saying, server, model):
    runs = len(model.steps)
    response = server.http.post("/v1/images/generations", content=json.dumps({"prompt": "a"} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert saying in error["message"] and len(error["message"]) < 500
    assert len(model.steps) == runs and server.service.queue.admitted == 0


def test_a_file_or_an_address_is_never_opened_for_a_client(server, model):
    assert server.generate(lora=model.runner.setup.loras[0][1]).status_code == 400
    url = server.generate(response_format="url").json()["data"][0]["url"]
    fetched = 'surestep_responses_total{route="/files/{name}",status="200"}'
    before = server.metric(fetched)
    assert server.generate(images=[{"image_url": url}]).status_code == 400
    assert server.metric(fetched) == before


def test_a_small_file_with_a_huge_image_is_refused(server):
    error = server.generate(image=data_url(encoded(Image.new("1", (8100, 8000))))).json()["error"]
    assert "64,000,000 pixels" in error["message"]


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("POST", "/v1/images/generations", {"content": "prompt=a"}, 400),
        ("POST", "/v1/images/generations", {"content": "[" * 100_000}, 400),
        ("POST", "/v1/images/generations", {"json": ["a"]}, 400),
        ("POST", "/v1/images/generations", {"json": {"prompt": "a", "model": "dall-e-3"}}, 404),
        ("POST", "/v1/images/edits", {"json": {"prompt": "a"}}, 400),
        (
            "POST",
            "/v1/images/edits",
            {"content": "a", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            400,
        ),
        ("POST", "/v1/images/edits", {"files": {"image": bytes(2**20)}}, 413),
        ("POST", "/v1/images/edits", {"content": iter([bytes(2**19)] * 3)}, 413),
        ("POST", "/v1/videos", {"json": {"prompt": "a"}}, 400),
        ("GET", "/v1/images/generations", {}, 405),
        ("GET", "/docs", {}, 404),
    ],
)
def test_every_refusal_has_openais_form(method, path, options, status, server):
    response = server.http.request(method, path, **options)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert server.service.queue.admitted == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read(encoding, server):
    response = server.http.post(
        "/v1/images/generations", content='{"prompt": "é", "seed": 0}'.encode(encoding)
    )
    assert response.json()["data"][0]["b64_json"] == server.image(prompt="é")


def test_a_stalled_upload_gives_its_place_up(server, monkeypatch):
    monkeypatch.setattr("surestep.server.bodies.IDLE_SECONDS", 0.05)
    with connect(server, headers="Content-Length: 10") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    assert server.service.queue.admitted == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_cancel_their_work(stream, server, model):
    expected, cancelled = server.image(), 'surestep_generations_total{outcome="cancelled"}'
    before = server.metric(cancelled)
    with model.holding():
        clients = [connect(server, {"num_inference_steps": 50, "stream": stream}) for _ in range(4)]
        wait_for(lambda: model.is_held.is_set() and server.service.queue.waiting == 3)
        assert server.metric("surestep_requests_waiting") == 3
        refusal = server.generate()
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert server.http.get("/health").status_code == 200
        for client in clients:
            client.close()
        wait_for(lambda: server.service.queue.admitted == 0)
    assert server.image() == expected
    assert model.steps == [2, 2] and server.metric(cancelled) == before + 1


def overflow(module, args, output):
    return output * float("nan")


def run_out(module, args, output):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("hook", "code"), [(overflow, "non_finite"), (run_out, "out_of_memory")])
def test_a_failure_costs_one_request_and_is_not_retried(hook, code, stream, server, model):
    expected, runs = server.image(), len(model.steps)
    with (
        model.runner.pipe.unet.conv_out.register_forward_hook(hook),
        pytest.raises(openai.APIError) as failure,
    ):
        list(server.openai().images.generate(prompt="a", stream=stream))
    assert failure.value.code == code and len(model.steps) == runs + 1
    assert server.image() == expected


def test_a_dead_cuda_context_ends_the_server(model, tmp_path, monkeypatch):
    from surestep.server import model as source

    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    require = source.require_working_gpu
    monkeypatch.setattr(source, "require_working_gpu", lambda _: require(torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with serving(model, tmp_path, DEFAULTS) as server, ThreadPoolExecutor(2) as pool:
        with model.holding():
            first = pool.submit(server.generate)
            assert model.is_held.wait(60)
            second = pool.submit(server.generate)
            wait_for(lambda: server.service.queue.waiting)
            monkeypatch.setattr(model.runner.pipe.vae, "decode", fail)
        assert first.result().json()["error"]["code"] == "gpu_lost"
        assert second.result().status_code == 503 and "retry-after" in second.result().headers
        server.thread.join(60)
        assert isinstance(server.failure, source.GpuLostError)


def test_the_server_is_ready_only_after_the_warm_up(model, tmp_path):
    with model.holding(), serving(model, tmp_path, DEFAULTS, waits=False) as server:
        health = server.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "loading"})
        assert server.generate().status_code == 503 and server.metric("surestep_ready") == 0
        model.may_go_on.set()
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert server.generate().status_code == 200 and server.metric("surestep_ready") == 1


def test_a_stopping_server_answers_those_who_wait(model, tmp_path):
    with serving(model, tmp_path, DEFAULTS) as server, ThreadPoolExecutor(2) as pool:
        expected = server.image()
        with model.holding():
            answers = [pool.submit(server.image) for _ in range(2)]
            wait_for(lambda: model.is_held.is_set() and server.service.queue.waiting)
            server.service.stop()
        assert [answer.result() for answer in answers] == [expected] * 2
        server.thread.join(60)
        assert not server.thread.is_alive() and server.failure is None


def test_a_key_guards_all_but_the_page_and_the_health(model, tmp_path):
    from surestep.server.access import Access

    with serving(model, tmp_path, DEFAULTS, access=Access("sesame")) as server:
        with pytest.raises(openai.AuthenticationError):
            server.openai("sesamE").images.generate(prompt="a")
        assert server.openai("sesame").images.generate(prompt="a").data
        paths = ["/", "/health", "/metrics", "/v1/models", "/v1/models/tiny"]
        assert [server.http.get(path).status_code for path in paths] == [200, 200, 401, 401, 401]
        assert server.http.get("/v1/models", headers={"authorization": b"Bearer \xe9"}).status_code == 401


def test_without_a_key_other_sites_are_refused(server, model, tmp_path):
    def statuses(server):
        headers = [{"origin": server.url}, {"origin": "https://site.invalid"}]
        headers += [{"host": host} for host in ("[::1]:80", "site.invalid", "a{b.invalid")]
        return [server.http.get("/v1/models", headers=each).status_code for each in headers]

    assert statuses(server) == [200, 403, 200, 403, 403]
    with serving(
        model, tmp_path, DEFAULTS, access=replace(server.service.settings.access, is_open=True)
    ) as opened:
        assert statuses(opened) == [200, 403, 200, 200, 200]


def test_a_model_without_prompts_serves_openais_client(tmp_path):
    save_model("ddpm", tmp_path)
    with serving(Gated(tmp_path / "ddpm"), tmp_path, {"steps": 1}) as server:
        answer = server.openai().images.generate(prompt="a cat", size="32x32")
        assert [pixels(image.b64_json).shape for image in answer.data] == [(32, 32, 3)]
        assert answer.warnings == ["this model takes no prompt, so it was ignored"]
        assert server.generate(size="64x64").json()["error"]["param"] == "size"
