"""Makes sure that the state directory can be used, and by one sidecar only."""

import errno
import fcntl
import os
import tempfile
from pathlib import Path

from staygpu.terminal import CannotError
from staygpu_exporter.text import plain

_FULL = (errno.ENOSPC, errno.EDQUOT)


def try_writing(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"\n")


def unwritable(directory: Path, error: OSError) -> str:
    fix = "Free some space" if error.errno in _FULL else f"Let user {os.getuid()} write there, or set --state-dir"
    return f"cannot write to the state directory {plain(directory)}: {error.strerror}. {fix}."


def claim(directory: Path) -> None:
    """The lock lasts as long as this process. A full disk is let pass, as it only holds restarts."""
    try:
        try:
            try_writing(directory)
        except OSError as error:
            if error.errno not in _FULL or not directory.is_dir():
                raise
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise CannotError(f"another staygpu is using {plain(directory)}. Stop it, or set --state-dir.") from error
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.ENOLCK):  # NFS cannot lock a directory
            raise CannotError(unwritable(directory, error)) from error


def is_claimed(directory: Path) -> bool:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False
