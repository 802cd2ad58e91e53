"""What /metrics has."""

from itertools import chain
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest

from staygpu import VERSION
from staygpu_exporter import metrics as exporter
from staygpu_exporter.families import families
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_watchdog import metrics as watchdog
from staygpu_watchdog.report import Report

METRICS = {"build_info": ("Names this release. Always 1.", "version"), **exporter.METRICS, **watchdog.METRICS}


def all_families(snapshot: Snapshot, report: Report) -> list[Metric]:
    samples = chain([("build_info", (VERSION,), 1)], exporter.samples(snapshot), watchdog.samples(snapshot, report))
    return families(METRICS, samples)


def scrape(snapshot: Snapshot, report: Report) -> str:
    return generate_latest(SimpleNamespace(collect=lambda: all_families(snapshot, report))).decode()
