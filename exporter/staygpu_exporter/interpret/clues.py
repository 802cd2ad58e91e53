"""Learns from a log's lines whose card it is, and how the server is installed."""

import re

from staygpu_exporter.interpret.load import is_gpu
from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.installation import Install, Installation, Vendor
from staygpu_exporter.model.value import replace

_VENDORS: dict[Vendor, re.Pattern[str]] = {
    "amd": re.compile(r"(?i)rocm|amd|radeon"),
    "intel": re.compile(r"(?i)intel|sycl|oneapi"),
    "apple": re.compile(r"(?i)metal|apple|^MTL"),
    "nvidia": re.compile(r"(?i)cuda|nvidia"),
}
_INSTALLS: dict[Install, re.Pattern[str]] = {
    "windows": re.compile(r"\b[A-Z]:\\"),
    "mac": re.compile(r"/Users/|/Applications/"),
    "service": re.compile(r"/usr/share/ollama|/var/lib/ollama"),
    "container": re.compile(r"/root/\.ollama"),
}
_WITH_PATHS = (facts.Configured, facts.LoadBegan, facts.DiscoveryProblem, facts.LoadFailed)


def with_clues(installation: Installation, entry: LogEntry) -> Installation:
    """The first clue of each kind holds."""
    fact = entry.fact
    if not installation.vendor and (vendor := _vendor_in(fact)):
        installation = replace(installation, vendor=vendor)
    if isinstance(fact, facts.GpuError) and fact.vendor == "apple":  # Metal runs nowhere else
        return replace(installation, install="mac")
    if isinstance(fact, facts.RunsAsAService):
        return replace(installation, install="service")
    if isinstance(fact, _WITH_PATHS) or type(fact) is facts.Fact:
        shown = (kind for kind, path in _INSTALLS.items() if path.search(entry.text))
        wsl = installation.wsl or "/usr/lib/wsl" in entry.text
        return replace(installation, install=installation.install or next(shown, None), wsl=wsl)
    return installation


def _vendor_in(fact: facts.Fact) -> Vendor | None:
    """A problem in the search for GPUs is no clue, since it may be about a card that nobody means to use."""
    match fact:
        case facts.GpuError():
            return fact.vendor
        case facts.CudaReady() | facts.CudaInitFailed() | facts.CudaError() | facts.ContextError():
            return "nvidia"
        case facts.GpuDiscovered():
            words = f"{fact.library} {fact.name}"
        case facts.RunnerCard() if is_gpu(fact.device):  # the processor is listed too
            words = f"{fact.device} {fact.name}"
        case facts.Weights():
            words = fact.device
        case _:
            return None
    return next((vendor for vendor, pattern in _VENDORS.items() if pattern.search(words)), None)
