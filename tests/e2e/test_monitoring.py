"""The monitoring profile, with Debian's Prometheus and Alertmanager in place of its images."""

import json
import re
import time
import urllib.request
from urllib.parse import urlencode

from tests.harness import PROJECT, fetch, respond, serving, until
from tests.harness.lab import GATEWAY, Box

DASHBOARD = json.loads((PROJECT / "dashboards/staygpu.json").read_text())
QUERIES = [(panel["title"], target["expr"]) for panel in DASHBOARD["panels"] for target in panel["targets"]]
QUERIES += [(annotation["name"], annotation["expr"]) for annotation in DASHBOARD["annotations"]["list"]]


def hurry(directory, webhook):
    """A minute of waiting becomes three seconds. The webhook is set as its comment says."""
    for name, pattern, replacement in (
        ("prometheus/staygpu.rules.yml", r"for: (\d+)m", lambda found: f"for: {3 * int(found[1])}s"),
        ("prometheus/prometheus.yml", "15s", "1s"),
        ("alertmanager/alertmanager.yml", r"(group_wait|group_interval): \d+m", r"\1: 3s"),
        ("alertmanager/alertmanager.yml", r"# (webhook_configs.*)example.invalid", rf"\g<1>{webhook}"),
    ):
        path = directory / "deploy" / name
        text, changes = re.subn(pattern, replacement, path.read_text())
        assert changes
        path.write_text(text)


def ask(route, **parameters):
    return json.loads(fetch(f"http://127.0.0.1:9090/api/v1/{route}?{urlencode(parameters)}"))["data"]


def filled_in(expression):
    return re.sub(r"\$(instance|container)", ".*", expression).replace("$__rate_interval", "20s")


def shown(title, number=-1):
    query = filled_in([expression for name, expression in QUERIES if name == title][number])
    return [float(series["value"][1]) for series in ask("query", query=query)["result"]]


def words_for(title):
    panel = next(panel for panel in DASHBOARD["panels"] if panel["title"] == title)
    words = panel["fieldConfig"]["defaults"]["mappings"][0]["options"]
    return [words[f"{value:.0f}"]["text"] for value in shown(title)]


def test_one_incident_is_one_notification_and_every_query_shows_it(compose, tmp_path):
    notifications, links = [], []

    def webhook(request):
        message = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        notifications.append([(alert["labels"]["alertname"], alert["status"]) for alert in message["alerts"]])
        links.append(message["alerts"][0]["annotations"]["runbook"])
        respond(request)

    with serving(webhook, GATEWAY) as address:
        hurry(tmp_path, address)
        for image in re.findall(r"prom/\S+", (PROJECT / "deploy/monitoring-base.yaml").read_text()):
            compose.lab.script("image", image)
        compose.options += ["--profile", "monitoring"]
        compose.lab.script("image", "ollama/ollama:0.9.0")  # which logs context errors
        compose.variables |= {"STAYGPU_MODE": "observe", "OLLAMA_VERSION": "0.9.0"}
        began, ollama = time.time(), compose.up("ollama", "staygpu", "prometheus", "alertmanager")
        until(lambda: words_for("Where each model runs") == ["no model loaded"], every=0.5)
        ollama.ask()
        until(lambda: words_for("Where each model runs") == ["gpu"], every=0.5)
        assert (words_for("State"), words_for("Last restart"), shown("Not ok")) == (["ok"], ["never"], [])

        timing = ("prompt eval time = 8.50 ms / 12 tokens", "       eval time = 750.00 ms / 300 tokens")
        for _ in range(2):  # as newer releases of Ollama log them
            compose.lab.docker("exec", ollama.name, "sh", "-c", 'printf "%s\\n" "$0" "$1" >/proc/1/fd/2', *timing)
            time.sleep(2)
        until(lambda: 400 in map(round, shown("Tokens a second", 0)), every=0.5)

        ollama.fall_back()
        until(
            lambda: ask("query", query='ALERTS{alertname="StaygpuWatchdogHeld",alertstate="firing"}')["result"], every=1
        )
        assert (words_for("State"), words_for("Where each model runs")) == (["fallback"], ["cpu"])
        ollama.ask()
        time.sleep(5)
        assert notifications == [[("StaygpuFallback", "firing")]]
        assert f'id="{links[0].partition("#")[2]}"' in fetch(links[0])
        compose("restart", "ollama")
        until(lambda: len(notifications) > 1)

        compose("stop", "staygpu")
        until(lambda: shown("State") == [] and shown("Blind spots"), every=0.5)
        compose.variables["STAYGPU_MODE"] = "restart"
        compose("up", "-d", "staygpu")
        until(lambda: words_for("State") == ["ok"], every=0.5)
        ollama.revoke()
        compose.sidecar.wait_for_cure(ollama.name)
        time.sleep(5)
        _, resolution = notifications
        assert {status for _, status in resolution} == {"resolved"}
        assert ("StaygpuFallback", "resolved") in resolution

    compose.lab.switch("xid", 13)
    for context in (1024, 512, 256):  # each is a reload, and the last two cut the prompt
        ollama.ask(prompt="q" * 900, options={"num_ctx": context, "num_predict": 1})
        time.sleep(3)
    until(lambda: all(map(shown, ("Xid errors", "Hints", "Reloads"))), every=0.5)

    assert began * 1000 < shown("Last restart")[0] < time.time() * 1000
    for title, expression in QUERIES:
        found = ask("query_range", query=filled_in(expression), start=began, end=time.time(), step=1)["result"]
        values = {value for series in found for _, value in series["values"]} - {"NaN"}
        assert values - (set() if title == "Blind spots" else {"0"}), (title, expression)
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert ask(f"label/{label}/values", **{"match[]": filled_in(series)})


def test_an_xid_holds_back_only_reports_of_the_driver(lab):
    lab.script("image", image := "prom/alertmanager:lab")
    mount = f"{PROJECT}/deploy/alertmanager:/etc/am:ro"
    lab.docker(
        "run",
        "-d",
        "--name",
        "am",
        "-v",
        mount,
        image,
        "--config.file=/etc/am/alertmanager.yml",
        "--cluster.listen-address=",
    )
    url = Box(lab, "am", port=9093).url("/api/v2/alerts")
    alerts = [("SeriousXid", ""), ("Fallback", ""), ("Down", ""), ("Degraded", "no_gpu"), ("Degraded", "driver_fault")]
    body = [
        {"labels": {"alertname": f"Staygpu{name}", "pod": "a", "container_name": name + cause, "cause": cause}}
        for name, cause in alerts
    ]
    until(lambda: fetch(url))
    fetch(urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}))
    held_back = until(lambda: [alert["labels"] for alert in json.loads(fetch(url)) if alert["status"]["inhibitedBy"]])
    assert [labels["cause"] for labels in held_back] == ["driver_fault"]
