"""The manual's snippets run, the verdicts that it quotes are real, and it leaves nothing out."""

import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest

import sgd_dynamics as sgd
from sgd_dynamics.stability import rules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page.name: page.read_text("utf-8") for page in PAGES}
SNIPPETS = {
    name: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for name, text in TEXTS.items()
}


@pytest.mark.parametrize("page", [name for name, blocks in SNIPPETS.items() if blocks])
def test_snippets_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    with mock.patch.dict(rules.RULES):
        for block in SNIPPETS[page]:
            exec(compile(block, page, "exec"), namespace)

    printed = _without_numbers(capsys.readouterr().out)
    for quoted in re.findall(r"^```text\n(.*?)^```", TEXTS[page], re.M | re.S):
        assert _without_numbers(quoted).removesuffix(" …") in printed


def _without_numbers(text):
    """Their last digits depend on the processor."""
    return " ".join(re.sub(r"\d[\d.,e+]*", "0", text).split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[^)]*)?\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_and_the_site_list_every_page():
    names = TEXTS.keys() - {"README.md", "index.md"}
    assert {name for name in names if f"docs/{name}" not in TEXTS["README.md"]} == set()
    sections = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    listed = {ROOT / "docs" / page for one in sections for pages in one.values() for page in pages}
    assert listed == set((ROOT / "docs").rglob("*.md"))


def test_the_reference_has_every_public_name():
    reference = "".join(page.read_text("utf-8") for page in (ROOT / "docs/api").iterdir())
    documented = re.findall(r"^::: .*\.(\w+)$", reference, re.M)
    assert set(sgd.__all__) - set(documented) == {"track"}  # It is Tracker.


def test_the_architecture_lists_every_package():
    packages = {file.parent.name for file in (ROOT / "sgd_dynamics").glob("*/**/__init__.py")}
    assert {name for name in packages if f"`{name}`" not in TEXTS["architecture.md"]} == set()
