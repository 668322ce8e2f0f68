"""The tutorial's files. test_docs.py runs its commands."""

from pathlib import Path

import manual
from helpers import ROOT

from benchmarks.text_to_sql.make_data import write

EXAMPLE = ROOT / "examples/sql"


def test_the_page_shows_the_examples_own_recipe():
    assert ("toml", (EXAMPLE / "recipe.toml").read_text()) in manual.blocks(manual.PAGES["tutorial"])


def test_the_examples_data_is_what_its_script_writes():
    write(Path())
    for name in ("shop.sql", "questions.csv", "logs.jsonl"):
        assert Path(name).read_text() == (EXAMPLE / name).read_text()
