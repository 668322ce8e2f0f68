"""How long the viewer takes to open a run of 100,000 episodes in Chromium, and to search all of it.

    python benchmarks/viewer.py RUN

The large run is made by repeating the steps of RUN. Times start at the launch of `etude view`, with the
browser already open.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from etude.store.run_folder import RunFolder, step_name

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from chromium import Page, browsing
from serving import etude_server

EPISODES, REPEATS = 100_000, 5


def enlarge(run: Path, large: Path) -> None:
    shutil.copytree(run, large, ignore=shutil.ignore_patterns("checkpoints", "episodes", "adapter"))
    (large / "episodes").mkdir()
    count = 0
    with (large / "metrics.jsonl").open("w") as log:
        for number, step in enumerate(cycle(RunFolder(run).metrics()), 1):
            source, target = (f"episodes/{step_name(n)}.parquet" for n in (step["step"], number))
            shutil.copyfile(run / source, large / target)
            log.write(json.dumps({**step, "step": number}) + "\n")
            if (count := count + step["episodes"]) >= EPISODES:
                return


def visit(page: Page, run: Path) -> dict[str, float]:
    started = time.perf_counter()
    with etude_server("view", run) as url:
        page.open(url)
        page.wait(".figure svg")
        times = {"Curves": time.perf_counter() - started}
        page.click(".tabs button", "Episodes")
        page.wait(".episode")
        times["And then an episode"] = time.perf_counter() - started
        times["A search at once, while the texts are indexed"] = search(page, "a text that is nowhere")
        return {**times, "A later search": search(page, "another that is nowhere")}


def search(page: Page, text: str) -> float:
    """Through every episode's text."""
    started = time.perf_counter()
    page.enter("text", text)
    page.wait(".finder p", lambda found: "No episode" in str(found), seconds=120)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    with tempfile.TemporaryDirectory() as folder, browsing() as page:
        enlarge(parser.parse_args().run, large := Path(folder, "large"))
        visits = [visit(page, large) for _ in range(REPEATS)]
    print("| Until | Median, s | Range |\n|---|---|---|")
    for name in visits[0]:
        times = [each[name] for each in visits]
        print(f"| {name} | {statistics.median(times):.2f} | {min(times):.2f} to {max(times):.2f} |")


if __name__ == "__main__":
    main()
