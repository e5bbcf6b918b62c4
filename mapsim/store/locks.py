"""File locks that record which job builds an entry and which jobs use the store.

Each lock is an empty file in the store's `locks` directory. The kernel releases it when its process
exits.
"""

import errno
import logging
import os
import re
import socket
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

LOCK_DIRECTORY = "locks"
STORE_LOCK_NAME = "mapsim"
"""The store-wide lock. A job holds it while registering, and pruning holds it throughout."""
JOB_LOCK_PATTERN = re.compile(r"job-(?P<host>.*)-(?P<process>\d+)-[0-9a-f]{32}")


def acquire_lock(path: Path, wait: bool) -> FileLock | None:
    """Acquire and return the lock, or return None if it is held elsewhere and `wait` is false."""
    lock = FileLock(path, thread_local=False)
    while True:
        try:
            lock.acquire(blocking=wait)
            return lock
        except Timeout:
            return None
        except OSError as error:
            if error.errno != errno.ESTALE:  # ESTALE on NFS: the holder just removed the file.
                raise


def is_held(path: Path) -> bool:
    try:
        if lock := path.exists() and acquire_lock(path, wait=False):
            lock.release()
    except OSError:  # The lock belongs to another user, so assume that it is held.
        return True
    return lock is None


def remove_lock_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def acquire_store_lock(store_directory: Path) -> FileLock:
    """Acquire the store-wide lock, which blocks the registration of new jobs."""
    lock_path = store_directory / LOCK_DIRECTORY / STORE_LOCK_NAME
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    if not (lock := acquire_lock(lock_path, wait=False)):
        log.info("Waiting for another job to release the store's lock")
        lock = acquire_lock(lock_path, wait=True)
    assert lock
    return lock


def register_job(store_directory: Path) -> ExitStack:
    """Mark the store as in use by this job until the returned stack is closed."""
    job_lock_name = f"job-{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex}"
    job_lock_path = store_directory / LOCK_DIRECTORY / job_lock_name
    registration = ExitStack()
    # Ignore OSError, because a read-only store must remain readable.
    with suppress(OSError), ExitStack() as stack:
        stack.callback(acquire_store_lock(store_directory).release)
        if lock := acquire_lock(job_lock_path, wait=True):
            registration.callback(remove_lock_file, job_lock_path)
            registration.callback(lock.release)
    return registration
