"""Video jobs in SQLite. Each change is on the disk before its method returns."""

import sqlite3
import threading
from pathlib import Path
from typing import Any

from surestep.errors import SurestepError

JOBS_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    model TEXT NOT NULL,
    fields TEXT NOT NULL,  -- the request as JSON, in the API's names, with its seed
    status TEXT NOT NULL DEFAULT 'queued',
    starts INTEGER NOT NULL DEFAULT 0,
    size TEXT NOT NULL,
    seconds TEXT NOT NULL,
    warnings TEXT NOT NULL,  -- a JSON array
    created_at INTEGER NOT NULL,
    completed_at INTEGER,
    expires_at INTEGER,
    error_code TEXT,
    error_message TEXT
);
CREATE TABLE uploads (id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE, image BLOB NOT NULL);
PRAGMA user_version = {JOBS_FORMAT};
COMMIT;
"""
Job = sqlite3.Row


class JobStore:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            # The lock lasts until this process ends, so that two servers never run the same job.
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA foreign_keys = ON; BEGIN EXCLUSIVE; COMMIT;"
            )
            [[version]] = self._db.execute("PRAGMA user_version")
            if version == 0:
                self._db.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", None) or str(error)
            if "locked" in reason:
                reason = "another server is using it; give each server a folder of its own"
            raise SurestepError(f"cannot open {path}: {reason}") from error
        if version > JOBS_FORMAT:
            self.close()
            raise SurestepError(f"cannot open {path}: it has format {version}, which needs a newer surestep")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add(self, upload: bytes | None, **columns: Any) -> None:
        names, marks = ", ".join(columns), ", ".join(f":{name}" for name in columns)
        with self._lock, self._db:
            self._db.execute(f"INSERT INTO jobs ({names}) VALUES ({marks})", columns)
            if upload is not None:
                self._db.execute("INSERT INTO uploads VALUES (?, ?)", (columns["id"], upload))

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._run("SELECT * FROM jobs WHERE id = ?", job_id)), None)

    def upload(self, job_id: str) -> bytes | None:
        return next((image for [image] in self._run("SELECT image FROM uploads WHERE id = ?", job_id)), None)

    def page(self, after: Job | None, limit: int, ascending: bool) -> list[Job]:
        later, order = (">", "ASC") if ascending else ("<", "DESC")
        number = None if after is None else after["number"]
        query = f"SELECT * FROM jobs WHERE ? IS NULL OR number {later} ? ORDER BY number {order} LIMIT ?"
        return self._run(query, number, number, limit)

    def unfinished(self) -> list[Job]:
        return self._run("SELECT * FROM jobs WHERE completed_at IS NULL ORDER BY number")

    def expired(self, now: float) -> list[Job]:
        return self._run("SELECT * FROM jobs WHERE expires_at <= ?", now)

    def start(self, job_id: str) -> None:
        self._run("UPDATE jobs SET status = 'in_progress', starts = starts + 1 WHERE id = ?", job_id)

    def requeue(self) -> None:
        self._run("UPDATE jobs SET status = 'queued' WHERE status = 'in_progress'")

    def finish(self, job_id: str, **columns: Any) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        with self._lock, self._db:
            self._db.execute(f"UPDATE jobs SET {changes} WHERE id = ?", (*columns.values(), job_id))
            self._db.execute("DELETE FROM uploads WHERE id = ?", (job_id,))

    def delete(self, job_id: str) -> None:
        self._run("DELETE FROM jobs WHERE id = ?", job_id)

    def _run(self, statement: str, *values: Any) -> list[Job]:
        with self._lock, self._db:
            return self._db.execute(statement, values).fetchall()
