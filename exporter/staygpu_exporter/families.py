"""Builds Prometheus families from a table of metrics and their samples. A reading of None is left out, never 0."""

from collections.abc import Iterable, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from staygpu_exporter.model.counts import Histogram

CONTAINER = "container_name"  # Kubernetes scrapers overwrite a label named `container`

Table = Mapping[str, tuple[str, ...]]  # for each name: its meaning, and then its labels
Sample = tuple[str, tuple[str, ...], float | Histogram | None]  # a name, the values of its labels, and its value


def families(table: Table, samples: Iterable[Sample]) -> list[Metric]:
    """In the table's order. A counter's name ends in _total."""
    built: dict[str, Metric] = {}
    for name, values, value in samples:
        meaning, *labels = table[name]
        if isinstance(value, Histogram):
            family = built[name] = built.get(name) or HistogramMetricFamily(f"staygpu_{name}", meaning, labels=labels)
            assert isinstance(family, HistogramMetricFamily)
            buckets = [(str(float(bound)), count) for bound, count in zip(value.bounds, value.within, strict=True)]
            family.add_metric(values, [*buckets, ("+Inf", value.count)], value.total)
        elif value is not None:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = built[name] = built.get(name) or kind(f"staygpu_{name}", meaning)
            family.add_sample(f"staygpu_{name}", dict(zip(labels, values, strict=True)), float(value))
    return [built[name] for name in table if name in built]
