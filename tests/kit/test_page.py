import json
import threading

import pytest

from staygpu.web import site as routes
from staygpu.web.server import listen_on, serve
from staygpu.web.site import Site
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.web_client import url_of
from tests.harness import fetch, until
from tests.harness.browser import chromium, emulate
from tests.harness.fixtures import needs
from tests.harness.scene import scene

CONTAINER = '"><img src=/x onerror=alert(1)>' + "W" * 120
MODEL = "</b><script>document.title='taken'</script>`{{x}}&amp;"


@pytest.fixture
def site():
    return Site(simulated=False)


@pytest.fixture
def browser(site):
    needs("chromium", "chromedriver")
    site.publish(*scene(CONTAINER, MODEL))
    serve(site, listener := listen_on("127.0.0.1", 0))
    with chromium() as browser:
        browser.get(url_of(*listener.getsockname()))
        yield browser


def test_hostile_names_stay_text_and_the_page_fits_a_phone_in_the_dark_and_refreshes(browser, site):
    def page(expression):
        return browser.execute_script(f"return {expression}")

    for words in (
        CONTAINER,
        MODEL,
        "although the server says 100% GPU",
        "The restart waits. Only just now.",
        "1.0 GiB of 24.0",
    ):
        assert words in page("document.body.innerText")
    assert (browser.title, page("document.querySelectorAll('img, main script').length")) == ("fallback · staygpu", 0)
    assert page("performance.getEntriesByType('resource').every(each => each.name.startsWith(location.origin))")

    light = page("getComputedStyle(document.body).backgroundColor")
    emulate(browser, 360, 740, "dark")
    assert page("document.documentElement.scrollWidth") == 360
    assert page("getComputedStyle(document.body).backgroundColor") != light

    site.publish(*scene("renamed"))
    until(lambda: "renamed" in browser.page_source)


def all_is_well():
    snapshot, report = scene()
    seen = replace(snapshot.assessments[0], state=State.OK, faults=(), models=())
    return replace(snapshot, assessments=(seen,)), report


def text_of(browser):
    return browser.execute_script("return document.body.innerText")


def test_with_the_loop_stalled_every_surface_says_that_its_readings_are_old(browser, site, monkeypatch):
    site.publish(*all_is_well())
    assert json.loads(fetch(f"{browser.current_url}status"))["ok"]
    monkeypatch.setattr(routes, "_STALLED_AFTER", 0)
    status = json.loads(fetch(f"{browser.current_url}status"))
    assert not status["ok"]
    assert status["stale"]
    assert 'staygpu_container_state{container_name="ollama",state="ok"} 0' in fetch(f"{browser.current_url}metrics")
    until(lambda: "The readings are old." in text_of(browser))
    assert browser.title == "old readings · staygpu"


def test_an_open_page_says_by_itself_that_a_frozen_sidecar_has_left_it_old(browser, site, monkeypatch):
    thawed, answer = threading.Event(), site._answer
    monkeypatch.setattr(site, "_answer", lambda *request: thawed.wait(100) and answer(*request))
    monkeypatch.setattr(routes, "_STALLED_AFTER", 1000)
    try:
        until(lambda: "These readings are old" in text_of(browser))
    finally:
        thawed.set()
    until(lambda: "These readings are old" not in text_of(browser))


def test_a_selection_and_an_open_section_outlast_a_refresh(browser, site):
    site.publish(*scene())
    until(lambda: browser.execute_script("return document.getElementById('more-ollama')"))
    browser.execute_script("document.getElementById('more-ollama').open = true")
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('.summary'))")
    site.publish(*scene(model="other"))
    fetches = "return performance.getEntriesByType('resource').length"
    before = browser.execute_script(fetches)
    until(lambda: browser.execute_script(fetches) >= before + 2)
    assert "llama3.1:8b" in browser.execute_script("return getSelection().toString()")
    browser.execute_script("getSelection().empty()")
    until(lambda: "and other fell back" in text_of(browser))
    assert browser.execute_script("return document.getElementById('more-ollama').open")


def test_a_link_into_the_runbook_opens_on_its_own_alert(browser):
    emulate(browser, 390, 844)
    browser.get(f"{browser.current_url}runbook#staygpuwatchingnothing")
    assert browser.execute_script("return document.querySelector(':target').getBoundingClientRect().top") < 30
    assert browser.execute_script("return document.querySelector('.toc').innerText").count("Staygpu") > 15
