"""Which containers are watched."""

import pytest

from staygpu_exporter.model.errors import ForbiddenError, NotFoundError
from staygpu_exporter.runtimes.docker.answers import Summary
from staygpu_exporter.runtimes.docker.selection import Selector
from tests.unit.docker.fake import FakeDocker, container, details

WATCH, OPT_OUT = {"staygpu.watch": "true"}, {"staygpu.watch": "false"}
ONE_OFF = {"com.docker.compose.oneoff": "True"}
STOPPED = {"Running": False}


def app(name="jellyfin", **fields):
    return container(name, image="jellyfin/jellyfin", command="/jellyfin/jellyfin", **fields)


def service(name, project="home"):
    return {"com.docker.compose.project": project, "com.docker.compose.service": name}


def select(*containers, docker=None, wanted=(), watch_all=False, own=None):
    docker = docker or FakeDocker(*containers, *([own] if own else []))
    summaries = docker.get("/containers/json", list[Summary])
    return Selector(docker, wanted, watch_all=watch_all).select(summaries, own and details(own), own and own["Id"])


def names(chosen):
    return [each.name.removeprefix("/") for each in chosen]


def test_a_name_selects_that_container_and_no_other():
    selection = select(container(labels=WATCH), app(), wanted=["jellyfin"])
    assert names(selection.servers) == ["jellyfin"]
    assert selection.missing is None
    assert selection.left_out == ["ollama"]
    assert selection.warnings == []


def test_a_name_that_matches_nothing_is_reported_and_the_rest_are_watched():
    selection = select(container(), wanted=["olama", "ollama"])
    assert names(selection.servers) == ["ollama"]
    assert "named olama;" in selection.missing


def test_a_name_that_starts_an_id_by_chance_selects_nothing():
    selection = select(container(Id="db" + "0" * 62), wanted=["db"])
    assert selection.servers == []
    assert "named db;" in selection.missing


@pytest.mark.parametrize("length", [12, 64])
def test_an_id_selects_its_container(length):
    assert names(select(app(), wanted=[app()["Id"][:length]]).servers) == ["jellyfin"]


def test_a_container_that_is_named_twice_is_watched_once():
    assert names(select(app(), wanted=["jellyfin", app()["Id"]]).servers) == ["jellyfin"]


def test_a_name_needs_no_list_of_containers():
    selection = Selector(FakeDocker(container()), ["ollama"], watch_all=False).select([], None, None)
    assert names(selection.servers) == ["ollama"]


def test_a_service_selects_its_lasting_replicas_in_the_sidecars_own_project():
    selection = select(
        container("home-llm-1", labels=service("llm")),
        container("home-llm-2", labels=service("llm")),
        container("home-llm-run-1", labels=service("llm") | ONE_OFF),
        container("home-other-1", labels=service("other")),
        container("work-llm-1", labels=service("llm", project="work")),
        container("llm"),
        wanted=["llm"],
        own=app("staygpu", labels=service("staygpu")),
    )
    assert names(selection.servers) == ["home-llm-1", "home-llm-2"]


def test_a_sidecar_outside_compose_selects_no_service():
    assert select(container("home-llm-1", labels=service("llm")), wanted=["llm"], own=app("staygpu")).servers == []


@pytest.mark.parametrize(
    "image", ["ollama/ollama:0.24.0", "docker.io/ollama/ollama", "ghcr.io/ggml-org/llama.cpp:server-cuda"]
)
def test_a_known_image_is_found(image):
    selection = select(container("llm", image=image), app())
    assert names(selection.servers) == ["llm"]
    assert selection.missing is None


def test_an_image_with_a_similar_name_is_not_found():
    selection = select(container(image="ollama/ollama-webui"))
    assert selection.servers == []
    assert "--container" in selection.missing


def test_a_stopped_server_stays_in_view():
    assert names(select(container(State=STOPPED)).servers) == ["ollama"]


def test_a_client_from_the_servers_image_is_not_found():
    assert select(container(command="/bin/ollama pull llama3")).servers == []


def test_only_the_server_is_found_once_the_list_shows_images_by_id():
    docker = FakeDocker(container(), app())
    docker.moved_tags = ["ollama", "jellyfin"]
    assert names(select(docker=docker).servers) == ["ollama"]


def test_an_image_of_ones_own_is_found_by_its_engine_label():
    assert names(select(container(image="mine", labels={"staygpu.engine": "ollama"})).servers) == ["ollama"]


def test_the_label_true_leaves_other_servers_out_with_a_warning():
    selection = select(container(), app(labels=WATCH), app("frigate"))
    assert names(selection.servers) == ["jellyfin"]
    (warning,) = selection.warnings
    assert warning.startswith("ollama is not watched")


@pytest.mark.parametrize("value", ["yes", "1", "on"])
def test_another_word_for_yes_adds_a_container_and_leaves_none_out(value):
    assert names(select(container(), app(labels={"staygpu.watch": value})).servers) == ["ollama", "jellyfin"]


@pytest.mark.parametrize("watch_all", [False, True])
@pytest.mark.parametrize("value", ["false", "False", '"false"', "no", "0", "off"])
def test_a_container_that_opts_out_is_not_watched(value, watch_all):
    selection = select(container(labels={"staygpu.watch": value}), watch_all=watch_all)
    assert selection.servers == []
    assert selection.others == []
    assert selection.opted_out == ["ollama"]
    assert selection.left_out == []


def test_only_a_running_container_with_a_gpu_is_listed_as_opted_out():
    assert select(app(labels=OPT_OUT, gpu=False), container(labels=OPT_OUT, State=STOPPED)).opted_out == []


def test_a_one_off_neither_is_found_nor_narrows_the_search():
    selection = select(container(), container("ollama-run-1", labels=WATCH | ONE_OFF))
    assert names(selection.servers) == ["ollama"]
    assert selection.warnings == []


@pytest.mark.parametrize("watch_all", [False, True])
def test_a_trial_container_is_never_watched_or_listed(watch_all):
    selection = select(container(labels={"staygpu.preflight": "true"}), watch_all=watch_all)
    assert selection.servers == []
    assert selection.others == []
    assert selection.left_out == []


def test_the_sidecar_does_not_select_itself():
    selection = select(container(), own=app("staygpu", labels=WATCH), watch_all=True)
    assert names(selection.servers) == ["ollama"]
    assert selection.others == []


def test_other_running_containers_with_a_gpu_are_only_listed():
    selection = select(container(), app(), app("db", gpu=False), app("old", State=STOPPED))
    assert selection.others == []
    assert selection.left_out == ["jellyfin"]


def test_watch_all_adds_the_other_containers_that_are_up_and_have_a_gpu():
    others = [app(), app("paused", State={"Paused": True}), app("db", gpu=False), app("old", State=STOPPED)]
    selection = select(container(), *others, watch_all=True)
    assert names(selection.servers) == ["ollama"]
    assert names(selection.others) == ["jellyfin", "paused"]
    assert selection.left_out == []


def test_watch_all_keeps_a_stopped_container_that_it_may_restart():
    selection = select(app(labels={"staygpu.mode": "restart"}, State=STOPPED), watch_all=True)
    assert names(selection.others) == ["jellyfin"]


def test_watch_all_needs_no_server():
    assert select(app(), watch_all=True).missing is None


def test_watch_all_still_reports_a_wrong_name():
    assert "named olama;" in select(app(), wanted=["olama"], watch_all=True).missing


def test_watch_all_sees_the_current_run():
    docker = FakeDocker(app())
    selector, summaries = Selector(docker, [], watch_all=True), docker.get("/containers/json", list[Summary])
    selector.select(summaries, None, None)
    docker.containers = [app(State={"StartedAt": "2030-01-01T00:00:00Z"})]
    (other,) = selector.select(summaries, None, None).others
    assert other.run.started == "2030-01-01T00:00:00Z"


@pytest.mark.parametrize("error", [ForbiddenError, NotFoundError])
def test_a_container_that_cannot_be_inspected_does_not_hide_the_rest(error):
    docker = FakeDocker(container("hidden"), container(), app())
    docker.failures["/hidden/json"] = error("no")
    selection = select(docker=docker, watch_all=True)
    assert names(selection.servers) == ["ollama"]
    assert names(selection.others) == ["jellyfin"]


@pytest.mark.parametrize("command", ["sleep infinity", "/usr/bin/tail -f /dev/null", "sh -c sleep 1d"])
def test_a_container_that_only_waits_is_no_server_whatever_its_image(command):
    assert select(container(command=command)).servers == []


def test_a_command_that_waits_and_then_serves_is_a_server():
    assert names(select(container(command="sh -c sleep 5; ollama serve")).servers) == ["ollama"]
