"""Files in the state directory: JSON with a format version, replaced whole or not at all."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

LARGEST_FILE = 2**24


class DamagedError(Exception):
    pass


class NewerFormatError(Exception):
    pass


def read_document(path: Path, format_version: int) -> dict[str, Any] | None:
    """None where there is no such file. Raises OSError where there is one that cannot be read."""
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(LARGEST_FILE))
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not JSON of at most {LARGEST_FILE // 2**20} MiB") from error
    found = document.get("format") if isinstance(document, dict) else None
    if type(found) is not int or found < 1:
        raise DamagedError("it has no format version")
    if found > format_version:
        raise NewerFormatError(f"{path} was written by a newer staygpu (format {found}); run that release")
    return dict(document)


def write_document(path: Path, format_version: int, content: Mapping[str, Any], *, durable: bool = True) -> None:
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.unlink(missing_ok=True)  # it may be another user's
        with draft.open("x") as file:
            file.write(json.dumps({"format": format_version, **content}, indent=1))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
    if durable:
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
