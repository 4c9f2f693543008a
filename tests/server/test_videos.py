import errno
import io
import sqlite3
from contextlib import closing

import av
import pytest
from PIL import Image
from servers import Gated, encoded, pixels, save_model, server_process, serving, wait_for

from surestep.errors import SurestepError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client's video methods.
DEFAULTS = {"steps": 2, "size": (16, 16), "frames": 5}
FLAGS = ["--steps", 2, "--size", "16x16", "--frames", 5]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model("wan", folder := tmp_path_factory.mktemp("models"))
    return Gated(folder / "wan")


@pytest.fixture
def server(model, tmp_path):
    with serving(model, tmp_path, DEFAULTS, queue_capacity=3) as server:
        yield server


def frames_of(content):
    with av.open(io.BytesIO(content)) as container:
        return [frame.to_ndarray(format="rgb24").tobytes() for frame in container.decode(video=0)]


def test_a_video_equals_generates(server, model, command, tmp_path):
    videos = server.openai().videos
    extra = {"seed": 3, "fps": 8, "flow_shift": 2, "guidance_scale_2": 3}
    job = videos.create(prompt="a cat", model="tiny", seconds="1", size="32x16", extra_body=extra)
    assert (job.object, job.status, job.progress) == ("video", "queued", 0)
    job = videos.poll(job.id, poll_interval_ms=20)
    assert (job.status, job.progress, job.size, job.seconds) == ("completed", 100, "32x16", "1.12")
    assert 3600 <= job.expires_at - job.completed_at <= 3601
    words = ["--prompt", "a cat", "--seed", 3, "--fps", 8, "--flow-shift", 2, "--set", "guidance_scale_2=3"]
    words += ["--size", "32x16", "--frames", 9, "--steps", 2, "--device", "cpu"]
    assert command("generate", model.runner.setup.model, *words)[0] == 0
    served = frames_of(videos.download_content(job.id).read())
    assert len(served) == 9 and served == frames_of((tmp_path / "surestep.mp4").read_bytes())
    shapes = [
        pixels(videos.download_content(job.id, variant=it).read()).shape
        for it in ("thumbnail", "spritesheet")
    ]
    assert shapes == [(16, 32, 3), (16, 9 * 32, 3)]
    assert videos.delete(job.id).deleted and list((tmp_path / "videos").iterdir()) == []
    assert server.http.get(f"/v1/videos/{job.id}").status_code == 404


def test_jobs_wait_in_order_and_deleting_one_cancels_it(server, model):
    with model.holding():
        running, waiting, last = (server.submit(num_inference_steps=steps) for steps in (10, 7, 3))
        assert model.is_held.wait(60)
        states = [(job["status"], job["progress"]) for job in map(server.job, (running, waiting))]
        assert states == [("in_progress", 10), ("queued", 0)]
        assert server.http.post("/v1/videos", json={"prompt": "a"}).status_code == 429
        early = server.http.get(f"/v1/videos/{running}/content")
        assert (early.status_code, early.headers["x-should-retry"]) == (409, "false")
        videos = server.openai().videos
        assert [job.id for job in videos.list(limit=2)] == [last, waiting, running]
        assert [job.id for job in videos.list(order="asc", after=running)] == [waiting, last]
        for job_id in (waiting, running):
            videos.delete(job_id)
    server.video(last)
    assert model.steps == [2, 3] and [job.id for job in videos.list()] == [last]
    assert server.service.queue.admitted == 0


def test_bad_requests_leave_no_job(server):
    for fields in ({"seconds": "soon"}, {"seconds": 1000}, {"fps": 500}, {"input_reference": "a.png"}):
        assert server.http.post("/v1/videos", json={"prompt": "a"} | fields).status_code == 400
    assert "use /v1/videos" in server.generate().json()["error"]["message"]
    assert server.http.get("/v1/videos?limit=many").json()["error"]["param"] == "limit"
    assert server.http.get("/v1/videos").json()["data"] == [] and server.service.queue.admitted == 0


def test_a_full_disk_fails_one_job(server, monkeypatch, tmp_path):
    def fail(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("surestep.utils.files._flush", fail)
        job = server.finished(server.submit())
    assert job["status"] == "failed" and "No space left" in job["error"]["message"]
    assert list((tmp_path / "videos").iterdir()) == []
    assert server.video(server.submit())


def test_jobs_and_their_files_expire(model, tmp_path):
    with serving(model, tmp_path, DEFAULTS, keep_seconds=0.1) as server:
        job_id = server.submit()
        wait_for(lambda: server.http.get(f"/v1/videos/{job_id}").status_code == 404, pause=0.1)
        assert server.metric('surestep_generations_total{outcome="ok"}') == 1
    assert list((tmp_path / "videos").iterdir()) == []


def leave_a_job(model, folder, defaults=DEFAULTS, submit=lambda server: server.submit()):
    """Stop a server while one job runs and another waits."""
    with serving(model, folder, defaults) as server, model.holding():
        job_ids = submit(server), submit(server)
        assert model.is_held.wait(60)
        server.service.stop()
    assert len(model.steps) == 1
    return job_ids


def test_a_stop_finishes_the_running_job_and_keeps_the_others_as_they_were_accepted(model, tmp_path):
    first, second = leave_a_job(model, tmp_path)
    with serving(model, tmp_path, DEFAULTS | {"steps": 3}) as server:
        assert frames_of(server.video(first)) == frames_of(server.video(second))
    assert model.steps == [2, 2]


def test_a_stored_job_keeps_its_image(tmp_path):
    def submit(server, shade="red"):
        image = encoded(Image.new("RGB", (16, 16), shade))
        return server.openai().videos.create(prompt="a", input_reference=image, extra_body={"seed": 0}).id

    save_model("svd", tmp_path)
    model, defaults = Gated(tmp_path / "svd"), DEFAULTS | {"frames": 2}
    job_ids = leave_a_job(model, tmp_path, defaults, submit)
    with serving(model, tmp_path, defaults) as server:
        first, second, other = (frames_of(server.video(it)) for it in (*job_ids, submit(server, "blue")))
    assert first == second != other


@pytest.mark.parametrize(
    ("change", "code"), [("starts = 3", "interrupted"), ("model = 'other'", "model_changed")]
)
def test_a_stored_job_that_must_not_run_fails(change, code, model, tmp_path):
    _, job_id = leave_a_job(model, tmp_path)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        database.execute(f"UPDATE jobs SET {change}")
    with serving(model, tmp_path, DEFAULTS) as server:
        assert server.finished(job_id)["error"]["code"] == code


def test_after_kill_9_finished_jobs_are_there_and_accepted_ones_run(model, tmp_path):
    words = [tmp_path / "log", model.runner.setup.model, *FLAGS, "--data", tmp_path]
    with server_process(*words) as server:
        video = server.video(finished := server.submit())
        running, waiting = server.submit(num_inference_steps=60), server.submit()
        wait_for(lambda: server.job(running)["progress"])
        server.process.kill()
    (litter := tmp_path / "videos" / ".partial-1").touch()
    with server_process(*words) as server:
        assert server.video(finished) == video
        assert frames_of(server.video(waiting)) == frames_of(video) != frames_of(server.video(running))
        assert not litter.exists()
        draining = server.submit(num_inference_steps=30)
        wait_for(lambda: server.job(draining)["progress"])
        server.process.terminate()
        server.process.join(60)
        assert server.process.exitcode == 0
    assert (tmp_path / "videos" / f"{draining}.mp4").exists()
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_store_that_cannot_be_used_is_refused_and_left_alone(tmp_path):
    from surestep.server.job_store import JobStore

    path = tmp_path / "jobs.sqlite"
    with closing(JobStore(path)), pytest.raises(SurestepError, match="another server is using it"):
        JobStore(path)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    for content, saying in (
        (path.read_bytes(), "format 2, which needs a newer"),
        (b"notes" * 100, "not a database"),
    ):
        path.write_bytes(content)
        with pytest.raises(SurestepError, match=saying):
            JobStore(path)
        assert path.read_bytes() == content
