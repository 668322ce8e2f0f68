"""The manual builds as a site, and its reference and its map of the packages are whole."""

import ast
import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import typing

import pytest
from bs4 import BeautifulSoup
from helpers import ROOT
from manual import PAGES, REFERENCE

import etude
from etude.agents.settings import AGENTS
from etude.config.raw import RECIPES
from etude.config.recipe import Recipe
from etude.envs.settings import ENVS
from etude.methods.registry import METHODS

pytestmark = pytest.mark.xdist_group("site")
SOURCE = ROOT / "src/etude"


def build(source, site):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", source, site]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = build(ROOT / "docs", folder)
    assert done.returncode == 0, done.stderr
    return folder


def test_a_broken_link_or_anchor_or_an_unlisted_page_fails_the_build(tmp_path):
    docs = tmp_path / "docs"
    docs.mkdir()
    for name in ("conf.py", "index.md"):
        shutil.copy(ROOT / "docs" / name, docs)
    (tmp_path / "README.md").write_text(
        "# Etude\n\n## Manual\n\n[A](docs/a.md#no-heading), [B](no-file.py)\n"
    )
    for name in ("a", "unlisted"):
        (docs / f"{name}.md").write_text("# A page\n")
    done = build(docs, tmp_path / "site")
    assert done.returncode and all(
        word in done.stderr for word in ("no-heading", "no-file.py", "unlisted.md")
    )


def test_the_reference_describes_every_public_name_and_what_the_commands_return(site):
    page = BeautifulSoup((site / "api.html").read_text(encoding="utf-8"), "html.parser")
    commands = [etude.train, etude.evaluate, etude.collect_episodes, etude.check]
    results = [typing.get_type_hints(function)["return"] for function in commands]
    modules = {"credit": etude.credit, "losses": etude.losses, "parts": etude.parts}
    wanted = [f"etude.{name}" for name in etude.__all__ if name not in modules]
    wanted += [f"etude.{name}.{each}" for name, module in modules.items() for each in module.__all__]
    wanted += [f"{each.__module__}.{each.__name__}" for each in results]
    described = {entry["id"] for entry in page.select("dt[id]") if entry.parent.select(":scope > dd > p")}
    assert set(wanted) - described == set()


def test_the_site_loads_only_its_own_files(site):
    for file in site.glob("*.html"):
        page = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")
        loaded = [
            tag.get("src") or tag["href"]
            for tag in page.select("[src], link[rel=stylesheet], link[rel=prefetch]")
        ]
        assert loaded and [url for url in loaded if not (site / url.partition("?")[0]).is_file()] == []
    for file in site.rglob("*.css"):
        assert not re.search(r"""(url\(|@import\s*)["']?(https?:)?//""", file.read_text("utf-8")), file


def test_the_table_of_packages_is_the_order_of_imports_and_each_folder_states_its_job():
    section = PAGES["architecture"].partition("\n## Packages\n")[2]
    table = [re.findall(r"`(\w+)/`", row) for row in re.findall(r"(?m)^\| (`.*?) \|", section)]
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    assert table == [layer.removesuffix(" : parts").split(" | ") for layer in contract["layers"]]
    packages = list(SOURCE.rglob("__init__.py"))
    assert (
        packages and [file for file in packages if not ast.get_docstring(ast.parse(file.read_text()))] == []
    )


@pytest.mark.parametrize("page", ["architecture", "contributing"])
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*(?:\.\w+)?)`", PAGES[page])
    missing = {name for name in named if not (SOURCE / name).exists() and not (ROOT / name).exists()}
    assert named and missing <= {"site/"}


def test_the_generated_reference_is_current():
    written = {file: file.read_text("utf-8") for file in ROOT.glob("docs/reference/*")}
    stale = written.items() ^ runpy.run_path(ROOT / "docs/generate.py")["files"]().items()
    assert {file.name for file, _ in stale} == set(), "Run: python docs/generate.py"


def sections(page):
    """By heading, the prose of each section of a reference page, and the settings that its table explains."""
    found = {}
    for heading, text in re.findall(r"(?ms)^#{2,3} (.+?)\n(.*?)(?=^#{2,3} |\Z)", REFERENCE[page]):
        explained = re.findall(r"(?m)^\| `([\w.]+)` \|.*\| +\S.* \|$", text)
        found[heading] = (text.partition("| Setting |")[0].strip(), set(explained))
    return found


@pytest.mark.parametrize(
    ("page", "parts"),
    [("methods", METHODS), ("environments", ENVS), ("agents", AGENTS), ("recipes", RECIPES)],
)
def test_the_reference_describes_every_part(page, parts):
    described = {name for name, (prose, _) in sections(page).items() if prose}
    assert parts.keys() - described == set()


def test_the_reference_explains_every_setting_in_its_own_section():
    methods, explained = (
        sections("methods"),
        set().union(*(keys for _, keys in sections("settings").values())),
    )
    for name, method in METHODS.items():
        assert {f"method.{key}" for key in method.model_fields} - methods[name][1] <= {"method.name"}, name
    for name, field in Recipe.model_fields.items():
        keys = {f"{name}.{key}" for key in getattr(field.annotation, "model_fields", ())}
        assert (keys or {name}) - explained <= {f"{name}.name"}
    assert f"It has {len(METHODS)} methods" in " ".join(PAGES["README"].split())


def test_every_setting_that_a_guide_names_is_in_the_reference():
    known = {key for page in REFERENCE for _, keys in sections(page).values() for key in keys}
    known |= {f"{section}.name" for section in Recipe.model_fields}
    # A parameter of the reader's own environment, and what an agent is given as `env`.
    known |= {"env.size", "env.restart", "env.task"}
    pattern = rf"`((?:{'|'.join(Recipe.model_fields)})\.(?!py\b|json|gguf|\d)\w+)"
    named = {key for text in PAGES.values() for key in re.findall(pattern, text)}
    assert named and named - known == set()


def test_the_readmes_figures_are_those_of_the_pages_that_give_their_method():
    readme = " ".join(PAGES["README"].split())
    ratios = re.findall(r"(?m)^\| (?:ALFWorld|Tool agent|GSM8K) \| ([\d.]+) \(", PAGES["performance"])
    assert ratios and ratios == re.findall(r"turns? \| ([\d.]+) \|", readme)
    first, second = map(float, re.findall(r"\*\*\d+: ([\d.]+)%\*\*", PAGES["results"]))
    assert f"wins {first:.0f}% and {second:.0f}% of ALFWorld" in readme


def test_the_figures_of_alfworld_full_are_those_of_its_recorded_games():
    claimed = re.search(r"`alfworld_full` wins (\d+)% of them, and (\d+)% of the seen", PAGES["README"])
    for split, headline in zip(("unseen", "seen"), claimed.groups(), strict=True):
        files = sorted(ROOT.glob(f"benchmarks/alfworld/results/alfworld_full-*-valid_{split}-step-64.jsonl"))
        wins = [[json.loads(line)["won"] for line in file.read_text().splitlines()] for file in files]
        shares = [100 * sum(games) / len(games) for games in wins]
        cell = re.search(rf" {len(wins[0])} {split} games \| (.*?) \|", PAGES["results"])[1]
        assert re.findall(r"([\d.]+)%", cell) == [f"{share:.1f}" for share in shares]
        assert {round(share) for share in shares} == {int(headline)}


def test_the_manual_is_short():
    prose = re.sub(r"(?s)<!-- table .*?<!-- end -->", "", "\n".join(PAGES.values()))
    assert len(prose.split()) <= 20_000
