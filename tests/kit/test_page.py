import pytest

from staygpu.web.routes import Routes
from staygpu.web.server import Server
from tests.harness import until
from tests.harness.browser import chromium, emulate
from tests.harness.fixtures import needs
from tests.harness.scene import scene

CONTAINER = '"><img src=/x onerror=alert(1)>' + "W" * 120
MODEL = "</b><script>document.title='taken'</script>`{{x}}&amp;"


@pytest.fixture
def routes():
    return Routes(simulated=False)


@pytest.fixture
def browser(routes):
    needs("chromium", "chromedriver")
    routes.publish(*scene(CONTAINER, MODEL))
    with Server(("127.0.0.1", 0), routes.answer) as server, chromium() as browser:
        server.start()
        browser.get(server.url)
        yield browser


def test_hostile_names_stay_text_and_the_page_fits_a_phone_in_the_dark_and_refreshes(browser, routes):
    def page(expression):
        return browser.execute_script(f"return {expression}")

    for words in (
        CONTAINER,
        MODEL,
        "although the server says 100% GPU",
        "The restart waits (backoff)",
        "1.0 GiB of 24.0",
    ):
        assert words in page("document.body.innerText")
    assert (browser.title, page("document.querySelectorAll('img, script').length")) == ("fallback · staygpu", 0)
    assert page("performance.getEntriesByType('resource').length") == 0

    light = page("getComputedStyle(document.body).backgroundColor")
    emulate(browser, 360, 740, "dark")
    assert page("document.documentElement.scrollWidth") == 360
    assert page("getComputedStyle(document.body).backgroundColor") != light

    routes.publish(*scene("renamed"))
    until(lambda: "renamed" in browser.page_source)
