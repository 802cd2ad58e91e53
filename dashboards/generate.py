"""Prints staygpu.json. `make generate` runs it."""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
HOST = 'instance=~"$instance"'
CONTAINER = f'{HOST}, container_name=~"$container"'
# Many pods have a container of the same name, so every query keeps these labels. Each pod is its own instance.
WHO = "instance, namespace, pod, container_name"
WHERE = "({{instance}})"
NAME = f"{{{{container_name}}}} {WHERE}"
MODEL = f"{{{{model}}}} in {NAME}"
NO_DATA = "No data"
FROM_NVML = "From NVML, NVIDIA's management library."

STATES = {
    "ok": "green",
    "unknown": "text",
    "down": "purple",
    "degraded": "yellow",
    "at_risk": "orange",
    "fallback": "red",
}
PLACEMENTS = {"gpu": "green", "partial": "yellow", "cpu": "red", "unknown": "text"}
WATCHED = f"max by ({WHO}) (staygpu_container_state{{{CONTAINER}}})"


def as_number(metric: str, label: str, values: dict[str, str], by: str) -> str:
    """One series in place of one for each value: 1 for the first, 2 for the second, and so on."""
    picks = (f'(staygpu_{metric}{{{CONTAINER}, {label}="{value}"}} == 1) * {n}' for n, value in enumerate(values, 1))
    return f"max by ({by}) ({' or '.join(picks)})"


def words(values: dict[str, str], zero: str | None = None) -> list[models.ValueMap]:
    named = {str(n): (value.replace("_", " "), colour) for n, (value, colour) in enumerate(values.items(), 1)}
    named |= {"0": (zero, "text")} if zero else {}
    return [models.ValueMap(options={n: models.ValueMappingResult(text=t, color=c) for n, (t, c) in named.items()})]


def over_time(expression: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend).range()


def at_present(expression: str, legend: str = "") -> prometheus.Dataquery:
    """An instant query, or a sidecar that has died would go on showing its last good value."""
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend).instant()


def panel(builder, title: str, description: str, *queries: prometheus.Dataquery, span: int = 12, height: int = 8):
    targets = [query.ref_id(ref) for ref, query in zip("ABC", queries, strict=False)]
    made = builder.title(title).description(description).datasource(SOURCE).targets(targets)
    return made.span(span).height(height).no_value(NO_DATA)


def neutral() -> dashboard.ThresholdsConfig:
    """Grafana's default is green, which would make no data look healthy."""
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps([models.Threshold(color="text")])


def answer(title: str, description: str, query: prometheus.Dataquery, span: int) -> stat.Panel:
    return (
        panel(stat.Panel(), title, description, query, span=span, height=5)
        .thresholds(neutral())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.VALUE)
    )


def graph(title: str, description: str, unit: str, *queries: prometheus.Dataquery) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    made = panel(timeseries.Panel(), title, description, *queries).unit(unit).min(0).fill_opacity(10)
    return made.legend(legend.display_mode(kinds.LegendDisplayMode.LIST))


def timeline(title: str, description: str, query: prometheus.Dataquery, mappings: list) -> statetimeline.Panel:
    made = panel(statetimeline.Panel(), title, description, query).mappings(mappings).merge_values(True)
    colours = dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text")
    return made.color_scheme(colours).legend(common.VizLegendOptions().show_legend(False)).fill_opacity(70)


def listing(title: str, description: str, expression: str, empty: str) -> table.Panel:
    hidden = dict.fromkeys(("Time", "Value", "__name__", "job"), True)
    tidy = models.DataTransformerConfig(id_val="organize", options={"excludeByName": hidden})
    query = at_present(expression).format(PromQueryFormat.TABLE)
    return panel(table.Panel(), title, description, query, height=6).with_transformation(tidy).no_value(empty)


def variable(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(SOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(text="All", value="$__all"))
    )


def the_answer() -> list:
    state = as_number("container_state", "state", STATES, WHO)
    placement = as_number("model_placement", "placement", PLACEMENTS, f"{WHO}, model")
    last_restart = f"max by ({WHO}) (staygpu_last_restart_timestamp_seconds{{{CONTAINER}}}) * 1000"
    sources = f"staygpu_source_up{{{HOST}}} == 0 or staygpu_container_source_up{{{CONTAINER}}} == 0"
    sidecars = f'up{{{HOST}, job=~".*staygpu.*"}} == 0'
    return [
        answer("State", "No data means that staygpu is down or watches nothing.", at_present(state, NAME), 8).mappings(
            words(STATES)
        ),
        answer(
            "Where each model runs",
            "By the log and NVML, not by the server's word.",
            at_present(f"{placement} or on ({WHO}) {WATCHED} * 0", f"{{{{model}}}} {NAME}"),
            10,
        ).mappings(words(PLACEMENTS, "no model loaded")),
        answer("Last restart", "By staygpu.", at_present(f"{last_restart} or {WATCHED} * 0", NAME), 6)
        .unit("dateTimeFromNow")
        .mappings(words({}, "never")),
        listing(
            "Not ok",
            "Every container in another state.",
            f'max by ({WHO}, state) (staygpu_container_state{{{CONTAINER}, state!="ok"}}) == 1',
            "None of those that report",
        ),
        listing(
            "Hints",
            "Costs that one setting would remove. `staygpu status` names it.",
            f"max by ({WHO}, hint) (staygpu_hint_active{{{CONTAINER}}}) == 1",
            "None reported",
        ),
        listing(
            "Faults",
            "The cause of each state that is not ok.",
            f"max by ({WHO}, cause) (staygpu_fault_active{{{CONTAINER}}}) == 1",
            "None reported",
        ),
        listing(
            "Blind spots",
            "Sources that staygpu cannot read. A row without a source is a sidecar that does not answer.",
            f"max by ({WHO}, source) ({sources} or {sidecars})",
            "None reported",
        ),
    ]


def placement_and_memory() -> list:
    gpu = f"{{{{uuid}}}} {WHERE}"
    return [
        graph(
            "VRAM by GPU",
            FROM_NVML,
            "bytes",
            over_time(f"staygpu_gpu_memory_used_bytes{{{HOST}}}", f"used: {gpu}"),
            over_time(f"staygpu_gpu_memory_total_bytes{{{HOST}}}", f"total: {gpu}"),
        ),
        graph(
            "VRAM by container",
            "Every holder, watched or not. Needs pid: host.",
            "bytes",
            over_time(f"sum by ({WHO}) (staygpu_container_gpu_memory_bytes{{{HOST}}})", NAME),
        ),
        timeline(
            "Placement over time",
            "A gap is a model that was not loaded.",
            over_time(as_number("model_placement", "placement", PLACEMENTS, f"{WHO}, model"), MODEL),
            words(PLACEMENTS),
        ),
        graph(
            "Real against claimed share on the GPU",
            "After a loss, Ollama can claim 100% while nothing is on the GPU.",
            "percentunit",
            over_time(f"staygpu_model_gpu_layers_ratio{{{CONTAINER}}}", f"real: {MODEL}"),
            over_time(f"staygpu_model_reported_gpu_memory_ratio{{{CONTAINER}}}", f"claimed: {MODEL}"),
        ).max(1),
    ]


def losses_and_cures() -> list:
    requests = f"sum by ({WHO}, le) (rate(staygpu_request_duration_seconds_bucket{{{CONTAINER}}}[$__rate_interval]))"
    errors = f"sum by ({WHO}, code) (increase(staygpu_cuda_context_errors_total{{{CONTAINER}}}[$__rate_interval]))"
    held = f"max by ({WHO}, reason) (staygpu_watchdog_held{{{CONTAINER}}}) == 1"
    return [
        graph(
            "CUDA errors in the log",
            "Code 800 is a lost GPU. Newer Ollama logs only a failed init.",
            "short",
            over_time(errors, f"context {{{{code}}}}: {NAME}"),
            over_time(f"increase(staygpu_cuda_init_failures_total{{{CONTAINER}}}[$__rate_interval])", f"init: {NAME}"),
        ),
        graph(
            "Request latency",
            "Ollama's inference routes. The marks are restarts.",
            "s",
            over_time(f"histogram_quantile(0.5, {requests})", f"median: {NAME}"),
            over_time(f"histogram_quantile(0.95, {requests})", f"95%: {NAME}"),
        ).show_points(kinds.VisibilityMode.ALWAYS),
        timeline(
            "State over time",
            "A gap is a time without data.",
            over_time(as_number("container_state", "state", STATES, WHO), NAME),
            words(STATES),
        ),
        timeline(
            "Why the watchdog holds",
            "A row for each reason that a needed restart waited.",
            over_time(f"{held} or on ({WHO}) {WATCHED} * 0", f"{{{{reason}}}} {NAME}"),
            words({"held": "orange"}, "not held"),
        ),
    ]


def speed_and_remedies() -> list:
    def increase(metric: str, more: str = "") -> str:
        return f"sum by ({WHO}{more}) (increase(staygpu_{metric}{{{CONTAINER}}}[$__rate_interval]))"

    def speed(tokens: str, seconds: str) -> str:
        return f"{increase(tokens)} / ({increase(seconds)} > 0)"

    return [
        graph(
            "Tokens a second",
            "While the server works. Only llama-server and Ollama 0.30 or later log this.",
            "short",
            over_time(speed("generated_tokens_total", "generation_seconds_total"), f"answer: {NAME}"),
            over_time(speed("prompt_tokens_total", "prompt_seconds_total"), f"prompt: {NAME}"),
        ).show_points(kinds.VisibilityMode.ALWAYS),
        graph(
            "Requests on the CPU",
            "Those that ended while a model meant for the GPU was on the CPU.",
            "short",
            over_time(increase("requests_on_cpu_total"), NAME),
        ),
        graph(
            "Reloads",
            "Why models were loaded again: for other options, after an eviction, or after their keep-alive.",
            "short",
            over_time(f"{increase('model_reloads_total', ', reason')} > 0", f"{{{{reason}}}}: {NAME}"),
        ).draw_style(kinds.GraphDrawStyle.BARS),
        graph(
            "Time spent loading",
            "In which requests waited.",
            "s",
            over_time(increase("model_load_seconds_total"), NAME),
        ),
        graph(
            "Loads",
            "By where the log put the model.",
            "short",
            over_time(f"{increase('model_loads_total', ', placement')} > 0", f"{{{{placement}}}}: {NAME}"),
        ).draw_style(kinds.GraphDrawStyle.BARS),
        graph(
            "Xid errors",
            "The driver's codes. 13, 31, 43 and 45 are a program's own, and 79 is a card that has fallen off the bus.",
            "short",
            over_time(f"staygpu_gpu_xid_errors_total{{{HOST}}}", f"Xid {{{{xid}}}}: {{{{uuid}}}} {WHERE}"),
        ),
        timeline(
            "Guard",
            "A guarded container cannot lose its GPU. One that has no row needs no guard.",
            over_time(f"max by ({WHO}) (staygpu_container_guarded{{{CONTAINER}}}) + 1", NAME),
            words({"not guarded": "orange", "guarded": "green"}),
        ),
        graph(
            "Remedies",
            "Each guard, move back, kill, start and restart, by its outcome.",
            "short",
            over_time(
                f"{increase('remedies_total', ', remedy, outcome')} > 0", f"{{{{remedy}}}} {{{{outcome}}}}: {NAME}"
            ),
        ).draw_style(kinds.GraphDrawStyle.BARS),
    ]


def cards() -> list:
    readings = (
        ("GPU utilization", "percentunit", "utilization_ratio"),
        ("GPU temperature", "celsius", "temperature_celsius"),
        ("GPU power", "watt", "power_watts"),
    )
    return [
        graph(title, FROM_NVML, unit, over_time(f"staygpu_gpu_{metric}{{{HOST}}}", f"{{{{uuid}}}} {WHERE}")).span(8)
        for title, unit, metric in readings
    ]


def build() -> str:
    restarts = (
        dashboard.AnnotationQuery()
        .name("Restarts")
        .datasource(SOURCE)
        .enable(True)
        .icon_color("blue")
        .expr(f"changes(staygpu_restarts_total{{{CONTAINER}}}[$__rate_interval]) > 0")
        .title_format(f"staygpu restarted {NAME}")
        .step("15s")
    )
    board = (
        dashboard.Dashboard("staygpu")
        .uid("staygpu")
        .description("Is my model on the GPU?")
        .tags(["staygpu", "gpu", "ollama"])
        .time("now-3h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("instance", "Instance", "label_values(staygpu_build_info, instance)"))
        .with_variable(
            variable("container", "Container", f"label_values(staygpu_container_state{{{HOST}}}, container_name)")
        )
        .annotation(restarts)
    )
    for number, made in enumerate(
        [*the_answer(), *placement_and_memory(), *speed_and_remedies(), *losses_and_cures(), *cards()], 1
    ):
        board.with_panel(made.id(number))
    return json.dumps(board.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    print(build(), end="")
