"""What /metrics has."""

from collections.abc import Iterator
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from staygpu import VERSION
from staygpu_exporter import metrics as exporter_metrics
from staygpu_exporter.families import gauge
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_watchdog import metrics as watchdog_metrics
from staygpu_watchdog.report import Report


def all_families(snapshot: Snapshot, report: Report) -> Iterator[Metric]:
    yield gauge("build_info", "Names this release. Always 1.", ["version"], [([VERSION], 1)])
    yield from exporter_metrics.families(snapshot)
    yield from watchdog_metrics.families(snapshot, report)


def scrape(snapshot: Snapshot, report: Report) -> str:
    families = [family for family in all_families(snapshot, report) if family.samples]
    return generate_latest(SimpleNamespace(collect=lambda: families)).decode()
