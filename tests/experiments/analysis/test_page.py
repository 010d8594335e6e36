"""The report's page, in a real browser."""

import os
import shutil

import pytest

import sgd_dynamics as sgd
from sgd_dynamics import plotting
from sgd_dynamics.experiments.analysis.report import report
from tests.experiments.analysis.made_up import made_up, saved

webdriver = pytest.importorskip("selenium.webdriver")
CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")

RISE = [5, 10, 15, 20, 20, 20, 20, 20]
MARKUP = '</script><img src=x onerror="document.title=1"><a href="a">%{y} &amp; {{ 1 }}</a>'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1300,1000"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in [*FLAGS.split(), profile, *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        driver.implicitly_wait(20)
        yield driver


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr(plotting, "save", lambda figure, stem: stem)


def texts(browser, selector):
    found = browser.find_elements("css selector", selector)
    return [element.get_attribute("textContent") for element in found]


def test_a_comparisons_page_can_be_hovered_and_zoomed(browser, tmp_path):
    saved(made_up(RISE, twin="full-batch", seed=None, steps=70), tmp_path / "gd")
    for seed in (0, 1):
        run = made_up([5, 10, *[12 + seed] * 6], twin="random-reshuffle", seed=seed, steps=70)
        saved(run, tmp_path / f"sgd-{seed}")
    result = report(tmp_path)
    browser.get(result.files[0].as_uri())

    assert texts(browser, "#verdict p")[0] == result.verdict.splitlines()[0]
    captions = texts(browser, "figcaption")
    assert len(captions) == len(texts(browser, ".chart .cartesianlayer")) == 7
    assert all(captions)

    star = browser.find_elements("css selector", ".chart .point")[1]
    webdriver.ActionChains(browser).move_to_element(star).perform()
    assert "random-reshuffle, 20: 12.5" in texts(browser, ".hovertext")[0]

    steps = "return document.querySelector('.chart').layout.xaxis.range"
    low, high = browser.execute_script(steps)
    area = browser.find_element("css selector", ".nsewdrag")
    webdriver.ActionChains(browser).drag_and_drop_by_offset(area, 80, 60).perform()
    zoomed = browser.execute_script(steps)
    assert low < zoomed[0] < zoomed[1] < high

    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_users_text_stays_text(browser, tmp_path):
    for seed, model in enumerate([MARKUP, "plain"]):
        run = made_up(RISE, model=model, seed=seed, remark=MARKUP, outcome="interrupted")
        saved(run, tmp_path / "<i>" / str(seed))
    browser.get(report(tmp_path / "<i>").files[0].as_uri())

    assert f"model={MARKUP}" in texts(browser, ".legendtext")
    assert MARKUP in texts(browser, "td")
    assert MARKUP in texts(browser, "#verdict")[0]
    assert browser.title == texts(browser, "h1")[0] == "Sweep: <i>"
    assert browser.execute_script("return document.querySelector('img, i, a')") is None


def test_a_run_shows_itself_in_a_notebook(browser, tmp_path):
    run = sgd.load_run(saved(made_up(RISE), tmp_path / "run"))
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{run._repr_html_()}", "utf-8")
    browser.get((tmp_path / "cell.html").as_uri())
    browser.switch_to.frame(0)
    assert texts(browser, "#verdict p")[0] in " ".join(str(run.summary()).split())
    assert "sharpness λ₁" in texts(browser, ".legendtext")
