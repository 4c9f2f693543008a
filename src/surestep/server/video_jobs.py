"""Run stored video jobs, take them up again after a restart, and delete them when they expire."""

import asyncio
import json
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from surestep.generation.request import Request
from surestep.generation.result import Result
from surestep.generation.writing import encode_image, write_video
from surestep.server.errors import ApiError
from surestep.server.fields import VideoFields, size_text
from surestep.server.job_store import Job, JobStore
from surestep.server.queue import Task
from surestep.server.service import Service
from surestep.server.uploads import Decoder
from surestep.utils.files import replacing

# The suffix and the media type of each of a job's files.
VARIANTS = {
    "video": ("mp4", "video/mp4"),
    "thumbnail": ("webp", "image/webp"),
    "spritesheet": ("jpeg", "image/jpeg"),
}
# A job that kills the process would otherwise do so after every restart.
MAX_STARTS = 3
_SPRITES, _SPRITE_SIDE = 10, 256


class VideoJobs:
    """Its methods run on the event loop, so none sees another half done."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._folder = service.settings.folder / "videos"
        self.store = JobStore(service.settings.folder / "jobs.sqlite")
        self._tasks: dict[str, Task] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._in_order = asyncio.Lock()
        self.store.requeue()
        for path in [*self._folder.glob("video_*"), *self._folder.glob(".partial-*")]:
            if (job := self.store.get(path.stem)) is None or job["status"] != "completed":
                path.unlink()  # What a killed process left.

    def path_of(self, job_id: str, variant: str) -> Path:
        return self._folder / f"{job_id}.{VARIANTS[variant][0]}"

    def progress_of(self, job: Job) -> int:
        if job["status"] == "completed":
            return 100
        return min(task.progress, 99) if (task := self._tasks.get(job["id"])) else 0

    def request_of(self, fields: VideoFields, upload: bytes | None) -> Request:
        image = None if upload is None else Decoder().decode(upload, "input_reference")
        request = fields.to_request(self._service.settings.defaults.model, image=image)
        self._service.backend.check(request)
        return request

    def resume(self, **admitted: Task) -> None:
        """Queue the unfinished jobs that are not in the queue, oldest first. `admitted` have their place."""
        for job in self.store.unfinished():
            if (job_id := job["id"]) not in self._tasks:
                self._tasks[job_id] = task = admitted.get(job_id) or self._service.queue.admit(
                    even_if_full=True
                )
                self._running.add(running := asyncio.create_task(self._run(job, task)))
                running.add_done_callback(self._running.discard)

    def delete(self, job_id: str) -> None:
        self.store.delete(job_id)
        if task := self._tasks.get(job_id):
            task.close()
        self._delete_files(job_id)

    def delete_expired(self) -> None:
        for job in self.store.expired(time.time()):
            self.delete(job["id"])

    async def close(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)
        self.store.close()

    async def _run(self, job: Job, task: Task) -> None:
        job_id, is_kept = job["id"], False
        try:
            async with self._in_order:
                request = await asyncio.to_thread(self._stored_request, job, self.store.upload(job_id))
                task.on_start = partial(self.store.start, job_id)
                making = task.submit(request)
            result, warnings = await making
            await asyncio.to_thread(self._write, job_id, result)
            [frames] = result.clips
            self._finish(
                job_id,
                status="completed",
                size=size_text(frames[0].size),
                seconds=seconds_text(len(frames), result.fps),
                warnings=json.dumps(json.loads(job["warnings"]) + warnings),
            )
            is_kept = self.store.get(job_id) is not None
        except Exception as error:
            failure = self._service.explain(error)
            if failure.code != "stopping":  # Or it stays queued, for the next start.
                self._finish(job_id, status="failed", error_code=failure.code, error_message=failure.message)
        finally:
            task.close()
            del self._tasks[job_id]
            if not is_kept:
                self._delete_files(job_id)

    def _stored_request(self, job: Job, upload: bytes | None) -> Request:
        service = self._service
        if job["model"] != service.settings.name:
            message = f"the job was for {job['model']}, but the server now runs {service.settings.name}"
            raise ApiError(500, "model_changed", message)
        if job["starts"] >= MAX_STARTS:
            raise ApiError(
                500, "interrupted", f"the job was cut short {MAX_STARTS} times, and may be the cause"
            )
        fields = VideoFields.model_validate_json(job["fields"])
        fields.require_loras(service.info)
        return self.request_of(fields, upload)

    def _finish(self, job_id: str, **columns: Any) -> None:
        now = time.time()
        expires_at = math.ceil(now + self._service.settings.keep_seconds)
        self.store.finish(job_id, completed_at=int(now), expires_at=expires_at, **columns)

    def _write(self, job_id: str, result: Result) -> None:
        [frames], audio = result.clips, result.audio[0] if result.audio else None
        assert result.fps is not None
        write_video(frames, self.path_of(job_id, "video"), result.fps, audio, result.settings)
        for variant, image in (("thumbnail", frames[0]), ("spritesheet", _spritesheet(frames))):
            with replacing(self.path_of(job_id, variant), is_shared=True) as path:
                path.write_bytes(encode_image(image, VARIANTS[variant][0]))

    def _delete_files(self, job_id: str) -> None:
        for variant in VARIANTS:
            self.path_of(job_id, variant).unlink(missing_ok=True)


def seconds_text(frames: int, fps: float | None) -> str:
    return f"{round(frames / (fps or 1), 2):g}"


def _spritesheet(frames: list[Image.Image]) -> Image.Image:
    """A row of small frames, evenly spaced."""
    sprites = [frame.copy() for frame in frames[:: math.ceil(len(frames) / _SPRITES)]]
    for sprite in sprites:
        sprite.thumbnail((_SPRITE_SIDE, _SPRITE_SIDE))
    width, height = sprites[0].size
    sheet = Image.new("RGB", (width * len(sprites), height))
    for index, sprite in enumerate(sprites):
        sheet.paste(sprite, (index * width, 0))
    return sheet
