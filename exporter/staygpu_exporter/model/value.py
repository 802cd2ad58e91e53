"""The base of every frozen type. msgspec builds and copies one several times faster than a dataclass."""

from typing import Annotated, dataclass_transform

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

__all__ = ["Count", "Seconds", "Value", "asdict", "field", "replace"]

# Bounds for numbers that are read back from a file, so that no later sum or date can overflow.
Seconds = Annotated[float, Meta(gt=-1e10, lt=2e11)]  # as a time, it still has a year of four digits
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))  # tells mypy that subclasses are frozen too
class Value(Struct, frozen=True):
    """It can cross threads. A default of `{}` is copied for each instance."""
