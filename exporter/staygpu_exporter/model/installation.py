"""What a server runs on, as far as its advice depends on that."""

from dataclasses import dataclass
from typing import Literal

Vendor = Literal["nvidia", "amd", "intel", "apple"]
Install = Literal["container", "service", "windows", "mac"]


@dataclass(frozen=True, kw_only=True)
class Installation:
    """None where nothing has shown it."""

    vendor: Vendor | None = None
    install: Install | None = None
    wsl: bool = False
    runs_ggml: bool = True  # otherwise options such as num_ctx do not exist
