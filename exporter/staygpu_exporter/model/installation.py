"""What a server runs on, as far as its advice depends on that."""

from typing import Literal

from staygpu_exporter.model.value import Value

Vendor = Literal["nvidia", "amd", "intel", "apple"]
Install = Literal["container", "service", "windows", "mac"]


class Installation(Value, kw_only=True):
    """None where nothing has shown it."""

    vendor: Vendor | None = None
    install: Install | None = None
    wsl: bool = False
    runtime: str = "docker"  # of a container: docker, podman or kubernetes
    cdi_may_be_stale: bool | None = None  # it has its GPU through CDI, and NVML finds the driver in order
    runs_ggml: bool = True  # otherwise options such as num_ctx do not exist
