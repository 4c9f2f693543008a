"""OpenAI's videos API."""

import asyncio
import json
import secrets
import time
from contextlib import ExitStack
from typing import Annotated, Any, Literal

from fastapi import Query
from fastapi import Request as Http
from fastapi.responses import FileResponse

from surestep.generation.messages import shorten
from surestep.server.bodies import read_body
from surestep.server.errors import ApiError
from surestep.server.fields import VideoFields, parse, size_text
from surestep.server.job_store import Job
from surestep.server.service import Service
from surestep.server.uploads import contents_of
from surestep.server.video_jobs import VARIANTS, VideoJobs, seconds_text

_COLUMNS = ("id", "status", "model", "size", "seconds", "created_at", "completed_at", "expires_at")


class Videos:
    def __init__(self, service: Service, jobs: VideoJobs) -> None:
        self._service, self._jobs = service, jobs

    async def create(self, http: Http) -> dict[str, Any]:
        with ExitStack() as cleanup:
            task = self._service.admit()
            cleanup.callback(task.close)
            body = await read_body(http, self._service.settings.max_body_bytes)
            upload, columns = await asyncio.to_thread(self._prepare, body)
            job_id = f"video_{secrets.token_hex(16)}"
            self._jobs.store.add(upload, id=job_id, created_at=int(time.time()), **columns)
            self._jobs.resume(**{job_id: task})
            cleanup.pop_all()
        return await self.retrieve(job_id)

    def _prepare(self, body: dict[str, Any]) -> tuple[bytes | None, dict[str, Any]]:
        service, info = self._service, self._service.info
        fields, warnings = parse(VideoFields, body)
        service.require_model(fields.model)
        upload = next(iter(contents_of(body, "input_reference")), None)
        warnings += fields.settle(info, service.settings.defaults)
        request = self._jobs.request_of(fields, upload)
        return upload, {
            "model": service.settings.name,
            "fields": fields.model_dump_json(exclude_none=True),
            "size": size_text(request.size or info.size),
            "seconds": seconds_text(request.frames or info.frames, request.fps or info.fps),
            "warnings": json.dumps(warnings),
        }

    async def retrieve(self, job_id: str) -> dict[str, Any]:
        return self._describe(self._find(job_id))

    async def page(
        self,
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> dict[str, Any]:
        jobs = self._jobs.store.page(self._find(after) if after else None, limit + 1, order == "asc")
        data = [self._describe(job) for job in jobs[:limit]]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {
            "object": "list",
            "data": data,
            "first_id": first,
            "last_id": last,
            "has_more": len(jobs) > limit,
        }

    async def download(
        self, job_id: str, variant: Literal["video", "thumbnail", "spritesheet"] = "video"
    ) -> FileResponse:
        if (status := self._find(job_id)["status"]) != "completed":
            raise ApiError(409, "not_completed", f"the job has no content, since its status is {status}")
        if not (path := self._jobs.path_of(job_id, variant)).is_file():
            raise ApiError(404, "not_found", "the job's file has been removed from the server")
        return FileResponse(path, media_type=VARIANTS[variant][1])

    async def delete(self, job_id: str) -> dict[str, Any]:
        self._jobs.delete(self._find(job_id)["id"])
        return {"id": job_id, "object": "video.deleted", "deleted": True}

    def _find(self, job_id: str) -> Job:
        if (job := self._jobs.store.get(job_id)) is None:
            raise ApiError(404, "not_found", f"there is no job {shorten(job_id)}; it may have expired")
        return job

    def _describe(self, job: Job) -> dict[str, Any]:
        fields = json.loads(job["fields"])
        return {name: job[name] for name in _COLUMNS} | {
            "object": "video",
            "progress": self._jobs.progress_of(job),
            "prompt": fields.get("prompt"),
            "seed": fields["seed"],
            "error": job["error_code"] and {"code": job["error_code"], "message": job["error_message"]},
            "warnings": json.loads(job["warnings"]),
        }
