"""Atomic file replacement, and exclusive use of an output directory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

LOCK_FILE_NAME = "pymc-inverse.lock"


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a temporary file and rename it to `path`, so that a failure keeps the old file."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def lock_directory(
    directory: str | os.PathLike[str] | None, manifest_name: str, description: str
) -> Iterator[None]:
    """Create `directory` if necessary, and hold its lock. With None, do nothing.

    The operating system releases the lock when this process dies, and forked children do not
    inherit it. The lock file stays, since removing it would let two processes lock two files.

    Parameters
    ----------
    directory
        A new path, an empty directory, or one that holds the file `manifest_name`.
    manifest_name
        The file that the owner of the directory writes first.
    description
        The kind of directory, for error messages.
    """
    if directory is None:
        yield
        return
    path = Path(directory).expanduser()
    if path.exists() and not (path.is_dir() and _has_manifest_or_is_empty(path, manifest_name)):
        raise FileExistsError(
            f"{path} exists and is not {description}, so it was not modified. Give a new path."
        )
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if os.access(path, os.W_OK):  # finished results on read-only storage can still be read
            try:
                stack.enter_context(FileLock(path / LOCK_FILE_NAME, blocking=False))
            except Timeout:
                raise BlockingIOError(
                    f"{path} is locked by another call that is still running, and was not "
                    "modified. Wait until that call ends, or give a new path."
                ) from None
        yield


def _has_manifest_or_is_empty(directory: Path, manifest_name: str) -> bool:
    return (directory / manifest_name).is_file() or all(
        file.name in (LOCK_FILE_NAME, manifest_name) or file.match(f"{manifest_name}.*.partial")
        for file in directory.iterdir()
    )
