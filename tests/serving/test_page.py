"""The page, in headless Chromium."""

import base64

import pandas as pd
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from benchmarks.server import serving
from tests.seeing.helpers import chromium_flags
from tests.support import needs_program
from tests.tasks.folders import scene

DROP = """const data = new DataTransfer(), bytes = Uint8Array.from(atob(arguments[0]), c => c.charCodeAt(0));
data.items.add(new File([bytes], arguments[1], {type: "image/png"}));
document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: data, bubbles: true, cancelable: true}));"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = needs_program("chromium")
    for flag in chromium_flags(tmp_path_factory.mktemp("page")):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(needs_program("chromedriver"))) as driver:
        yield driver


def shown(browser, selector):
    def visible(_):
        return [each for each in browser.find_elements("css selector", selector) if each.is_displayed()]

    return WebDriverWait(browser, 60, 0.05).until(visible)


def drop(browser, server, content, name):
    browser.get(f"http://127.0.0.1:{server.port}/")
    shown(browser, "#drop")
    browser.execute_script(DROP, base64.b64encode(content).decode(), name)


def test_a_class_named_script_stays_text(browser, served, tmp_path):
    server, model = served("images")
    Image.new("RGB", (300, 200), (200, 40, 40)).save(path := tmp_path / "red.png")
    drop(browser, server, path.read_bytes(), name := "<img src=x onerror=alert(1)>.png")
    assert shown(browser, "h2")[0].text == "<script>document.title='run'</script>"
    assert shown(browser, "td")[1].text == f"{model.predict(path).max():.1%}"
    assert name in shown(browser, "section")[0].text
    assert browser.title == "model" and len(browser.find_elements("tag name", "script")) == 1
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert set(fetched) == {f"http://127.0.0.1:{server.port}/predict"}


def test_a_mask_lies_over_its_image(browser, served, rng, tmp_path):
    Image.fromarray(scene(rng, 3, (48, 70))[0]).save(path := tmp_path / "scene.png")
    browser.get(f"http://127.0.0.1:{served('masks')[0].port}/")
    shown(browser, "#drop")[0].find_element("id", "file").send_keys(str(path))
    WebDriverWait(browser, 60).until(
        lambda _: [each.get_property("naturalWidth") for each in shown(browser, "img")] == [70, 70]
    )
    image, mask = shown(browser, "img")
    assert image.rect == mask.rect


def test_a_refusal_is_shown(browser, served):
    drop(browser, served("images")[0], b"no image", "<i>.png")
    assert shown(browser, "#error")[0].text.startswith("<i>.png is damaged")


def test_a_row_is_filled_in_after_the_token(browser, served, trained):
    with serving(trained("table"), "-a", "numpy", VELES_LITE_TOKEN="sesame") as server:
        browser.get(f"http://127.0.0.1:{server.port}/")
        shown(browser, "#token")[0].send_keys("sesame\n")
        assert shown(browser, "#fields label")[1].text.startswith("<b>town</b>")
        Select(shown(browser, "select")[0]).select_by_visible_text("<script>")
        shown(browser, "#fields input")[0].send_keys("3.5\n")
        expected = served("table")[1].predict(pd.DataFrame({"size": [3.5], "<b>town</b>": ["<script>"]}))
        assert shown(browser, "td")[0].text == "price"
        assert float(shown(browser, "td")[1].text) == pytest.approx(expected.item(), 1e-5)
