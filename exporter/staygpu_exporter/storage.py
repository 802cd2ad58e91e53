"""Files in the state directory: JSON with a format version, replaced whole or not at all."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import structlog

from staygpu_exporter.model.value import Value, asdict
from staygpu_exporter.text import plain

LARGEST_FILE = 2**24

_Content = TypeVar("_Content", bound=Value)

log = structlog.get_logger()


class DamagedError(Exception):
    pass


class NewerFormatError(Exception):
    pass


class _Header(Value):
    format: Annotated[int, msgspec.Meta(ge=1)]


class StoredFile(Value, Generic[_Content]):
    """An older format opens through `upgrade`, and through the defaults of the fields that were added since."""

    path: Path
    kind: type[_Content]
    format: int
    upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def read(self) -> _Content | None:
        """None where there is no such file. Raises OSError where there is one that cannot be read."""
        try:
            with self.path.open("rb") as file:
                data = file.read(LARGEST_FILE)
            if (found := msgspec.json.decode(data, type=_Header).format) > self.format:
                raise NewerFormatError(f"{self.path} was written by a newer staygpu (format {found}); run that release")
            if found < self.format:
                return msgspec.convert(self.upgrade(msgspec.json.decode(data)), self.kind)
            return msgspec.json.decode(data, type=self.kind)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError) as error:
            raise DamagedError(plain(error, 160)) from error

    def write(self, content: _Content, *, durable: bool = True) -> None:
        draft = self.path.with_name(f".{self.path.name}.new")
        try:
            draft.unlink(missing_ok=True)  # it may be another user's
            with draft.open("xb") as file:
                file.write(msgspec.json.encode({"format": self.format, **asdict(content)}))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(self.path)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            raise
        if durable:
            directory = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def set_aside(self) -> Path:
        """Keeps a damaged file under a name that no other has."""
        names = (self.path.with_name(f"{self.path.name}.damaged-{number}") for number in itertools.count(1))
        return self.path.rename(next(name for name in names if not name.exists()))


class StateFile(Generic[_Content]):
    """A stored file in a running sidecar, whose problems are logged once and stop nothing."""

    def __init__(self, file: StoredFile[_Content], consequence: str = "staygpu goes on without it") -> None:
        self._file, self._consequence = file, consequence
        self.was_read = False  # until it is, it must not be replaced
        self.problem: str | None = None
        self.damage: str | None = None

    def read(self) -> _Content | None:
        content = None
        try:
            try:
                content = self._file.read()
            except DamagedError as error:
                aside = self._file.set_aside().name
                self.damage = f"{self._file.path} was damaged: {error}. It is kept as {aside}, and starts anew."
                log.warning(self.damage)
            self.was_read = True
        except NewerFormatError as error:
            self._fail(str(error))
        except OSError as error:
            self._fail(f"cannot read {self._file.path} ({error.strerror})")
        return content

    def write(self, content: _Content, *, durable: bool = True) -> bool:
        if not self.was_read:
            return False
        try:
            self._file.write(content, durable=durable)
        except OSError as error:
            self._fail(f"cannot write {self._file.path} ({error.strerror})")
            return False
        if self.problem:
            log.info(f"{self._file.path.name} works again.")
        self.problem = None
        return True

    def _fail(self, problem: str) -> None:
        if not self.problem:
            log.warning(f"{self._file.path.name} does not work, so {self._consequence}.", problem=problem)
        self.problem = problem
