"""The shipped alert rules, through promtool."""

import json
import tempfile
from pathlib import Path

from tests.harness import PROJECT, run

RULES_FILE = PROJECT / "deploy/prometheus/staygpu.rules.yml"


def assert_alerts(series, alerts):
    """Each series has a sample a minute. Within an hour those alerts fire, and no other."""
    fired = 'group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    expected = [{"labels": f'{{alertname="Staygpu{alert}"}}', "value": 1} for alert in alerts]
    case = {
        "interval": "1m",
        "input_series": [{"series": key, "values": values} for key, values in series.items()],
        "promql_expr_test": [{"expr": fired, "eval_time": "59m", "exp_samples": expected}],
    }
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "test.yml")).write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
        assert "SUCCESS" in run("promtool", "test", "rules", file).stdout
