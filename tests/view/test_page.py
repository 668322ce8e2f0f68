"""The page's diagnosis, and how it behaves as runs go on, die or are damaged, in Chromium."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import rooms
import torch
from chromium import MARKUP, viewing
from helpers import TOYS, arguments, command, lines, small_run
from selenium.webdriver import ActionChains, Keys
from toys import Cue

import etude
from etude.data.episodes.files import write_episodes

CUE = {"env.name": f"{TOYS}:Cue", "env.isolate": False, "eval.episodes": 12}


class FailsLater(Cue):
    def reset(self, task):
        if task.split == "test" and Path("run/episodes").exists():
            raise ValueError("the database is gone")
        return super().reset(task)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    torch.set_num_threads(1)
    rooms.train(home / "rooms", MARKUP)
    etude.train(**small_run(home / "cue", **CUE))
    return home


def copy(run, to):
    return shutil.copytree(run, Path(to))


def chosen(page):
    return page.texts(".finder .entry[aria-pressed=true]")


def title(page, *parts):
    return page.wait(".episode h2", lambda found: found == [" · ".join(parts)])


@pytest.mark.parametrize("exported", [False, True], ids=["served", "exported"])
def test_the_diagnosis_shows_the_weak_kind_the_loop_the_map_and_the_differences(home, page, exported):
    with viewing(home / "rooms") as url:
        if exported:
            command("view", home / "rooms", "--export", "report.html")
            url = Path("report.html").absolute().as_uri()
        page.open(url)
        page.click(".run a", "What fails?")
        assert page.wait(".fields summary") == [
            "kind separates failure from success",
            f"colour{MARKUP} within noise",
        ]
        assert page.texts(".fields tr")[0].startswith("locked0%6 tasks, 0% to 39%")
        (loop,) = [text for text in page.texts(".failures li") if "Went in circles" in text]
        assert loop.startswith("24") and "“east” 10 times" in loop and "Try: " in loop
        assert "12 never solved" in page.texts(".status h3") and len(page.texts(".task a")) == 36 * 3
        names = page.wait(".differences .sides h2")
        assert "step 0" in names[0] and "step 6" in names[1]
        first = page.texts(".differences .episode > .turn:first-of-type .reply .text")
        assert len(set(first)) == 2
        page.click(".failures a", "test-5")
        title(page, "rooms", "test-5", "step 6")
        assert len(page.texts(".turn")) == 8 and "Turns 5 to 16" in page.texts(".fold summary")[0]
        page.click(".fold summary")
        page.wait(".turn", lambda turns: len(turns) == 20 and "as in turn 2" in turns[3])


def test_two_runs_and_a_kept_evaluation_can_be_set_against_each_other(home, page):
    etude.evaluate(copy(home / "rooms", "a"), checkpoint=5, samples=1)
    copy(home / "rooms", "b")
    with viewing("a", "b") as url:
        page.open(url)
        page.click(".files a", "a/eval/validation-step-000005")
        assert "of 36 episodes" in page.wait(".headline")[0]
        menu = page.driver.find_element("name", "against")
        (option,) = [each for each in menu.find_elements("tag name", "option") if each.text == "b, step 0"]
        page.enter("against", option.get_attribute("value"))
        assert page.wait(".differences .sides h2")[0].startswith("b · ")


def test_the_lines_that_a_prompt_shares_with_the_one_before_are_folded(page):
    prompts = [f"A\nlong\nopening\n{MARKUP}\nseen {n}" for n in range(2)]
    turns = [
        etude.Turn(messages=({"role": "user", "content": text},), reply=etude.Reply("go")) for text in prompts
    ]
    write_episodes(Path("one.parquet"), [etude.Episode(task=etude.Task("t"), turns=tuple(turns))], 0)
    with viewing("one.parquet") as url:
        page.open(f"{url}#episodes")
        assert page.wait(".text details") == [f"4 lines as beforeA\nlong\nopening\n{MARKUP}"]
        assert page.texts(".message .text")[0] == prompts[0]


def test_a_file_of_chats_opens_and_shows_no_outcome_that_it_lacks(page):
    chat = [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": "Hello"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n{broken\n")
    with viewing("chats.jsonl") as url:
        page.open(url)
        assert "1 records were left out" in page.wait(".findings li")[0]
        page.click(".files a")
        title(page, "chats.jsonl", "line 1")
        assert page.texts(".message .text") == [MARKUP, "Hello"] and "failure" not in page.texts("main")[0]


def test_an_imitation_run_shows_its_losses_and_its_prompts_as_trained(page):
    chats = [
        [{"role": "user", "content": f"{MARKUP} {n}"}, {"role": "assistant", "content": "xy"}]
        for n in range(8)
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    own = {"method": "sft", "data": "chats.jsonl", "data.validation": 0.25}
    etude.train(
        **{key: v for key, v in small_run("run", **own).items() if not key.startswith(("env", "eval"))}
    )
    with viewing("run") as url:
        page.open(url)
        assert page.wait(".figure h2")[:2] == ["Loss on the examples", "Validation loss"]
        assert (
            page.texts(".prompts .trained") == ["xy<|end|>"] * 3 and MARKUP in page.texts(".prompts .text")[0]
        )


def test_a_last_evaluation_that_only_raised_shows_its_error(page, capsys):
    etude.train(**small_run("run", **CUE | {"env.name": FailsLater}))
    assert "the first fault after training: ValueError: the database is gone" in capsys.readouterr().err
    with viewing("run") as url:
        page.open(url)
        assert "the database is gone" in page.wait(".run .problem")[0] and not page.texts(".headline")
        assert "12 of 12 held-out episodes failed" in page.texts(".findings li")[0]


def test_a_running_run_labels_its_first_score_and_a_killed_one_says_how_to_resume(page):
    words = arguments(small_run("run", **CUE, steps=100_000))
    with subprocess.Popen(
        [sys.executable, "-m", "etude", "train", *words], stderr=subprocess.DEVNULL
    ) as trainer:
        try:
            while not Path("run/episodes/step-000002.parquet").exists():
                assert trainer.poll() is None
                time.sleep(0.1)
            with viewing("run") as url:
                page.open(url)
                assert "held out before training" in page.wait(".headline")[0]
                assert page.wait("[role=status]") == ["● Live"] and page.texts(".run .chip") == ["running"]
                trainer.kill()
                page.wait(".run .chip", lambda found: found == ["stopped"])
                assert page.texts(".run code") == ["etude train --resume run"]
                assert page.texts("[role=status]") == [""]
        finally:
            trainer.kill()


def test_new_episodes_and_new_runs_appear_and_the_selection_and_the_focus_stay(home, page):
    copy(home / "cue", "runs/live")
    with viewing("runs") as url:
        page.open(f"{url}#episodes")
        count = len(page.wait(".entry"))
        page.driver.find_elements("css selector", ".entry")[2].send_keys(Keys.ENTER)
        before = page.wait(".episode h2", lambda found: "sample 2" in found[0]), chosen(page)
        etude.train(resume="runs/live", steps=3)
        copy(home / "cue", "runs/added")
        page.wait(".entry", lambda found: len(found) == count * 3 // 2 and "step 3" in found[0])
        page.wait("[name=run] option", lambda found: found == ["added", "live"])
        assert (page.texts(".episode h2"), chosen(page)) == before
        assert page.driver.switch_to.active_element.get_attribute("aria-pressed") == "true"


def test_the_address_holds_the_view_through_a_reload_a_new_server_and_going_back(home, page):
    def state():
        values = [page.driver.find_element("name", name).get_attribute("value") for name in ("split", "step")]
        return values, chosen(page), page.texts(".episode h2")

    with viewing(home / "rooms", home / "cue") as url:
        page.open(f"{url}#episodes")
        page.wait(".episode")
        page.enter("split", "test")
        page.enter("step", "3")
        page.click(".entry", "test-2")
        title(page, "rooms", "test-2", "step 3")
        before, address = state(), page.driver.current_url.partition("#")[2]
        page.click(".entry", "test-3")
        title(page, "rooms", "test-3", "step 3")
        page.driver.back()
        title(page, "rooms", "test-2", "step 3")
        assert state() == before
    with viewing(home / "cue", home / "rooms") as url:
        page.open(f"{url}#{address}")
        page.wait(".entry[aria-pressed=true]")
        title(page, "rooms", "test-2", "step 3")
        assert state() == before and before[0] == ["test", "3"]


def test_before_and_after_shows_the_chosen_sample(home, page):
    with viewing(home / "rooms") as url:
        page.open(f"{url}#episodes?split=test&task=test-1")
        page.click(".entry", "sample 2")
        page.click(".tabs button", "Before and after")
        assert page.wait(".sides h2") == [f"rooms · test-1 · step {step} · sample 2" for step in (0, 6)]


def test_the_pane_follows_the_list_and_names_its_run(home, page):
    with viewing(home / "rooms", home / "cue") as url:
        page.open(f"{url}#episodes?split=test")
        title(page, "rooms", "test-0", "step 6")
        page.enter(
            "run", page.driver.find_elements("css selector", "[name=run] option")[1].get_attribute("value")
        )
        title(page, "cue", "test-0", "step 2")
        page.enter("task", "test-7")
        title(page, "cue", "test-7", "step 2")
        page.enter("task", "nothing")
        page.wait(".finder p", lambda found: "No episode matches" in str(found))
        assert not page.texts(".episode")


def test_a_deleted_run_and_a_file_cut_short_leave_the_rest_to_show_and_export(home, page):
    names = [copy(home / "cue", name) for name in "abc"]
    with viewing(*names) as url:
        page.open(url)
        page.wait(".run")
        shutil.rmtree("a")
        for cut in (Path("b/episodes/step-000002.parquet"), Path("b/evaluations/step-000002.parquet")):
            cut.write_bytes(cut.read_bytes()[:500])
        page.wait(".run .chip", lambda found: found == ["unreadable", "finished", "finished"])
        assert page.texts(".figure svg")
        page.click(".tabs button", "Episodes")
        assert "step 1" in page.wait(".episode h2")[0] and "step 2 cannot be read" in page.texts(".finder")[0]
        page.click(".tabs button", "Diagnosis")
        assert "damaged" in page.wait("main .problem")[0]
    done = command("view", *names, "--export", "report.html")
    assert "a is not a run folder" in done.stderr and "Left out of the report" in done.stderr
    page.open(Path("report.html").absolute().as_uri() + "#episodes")
    assert page.wait(".episode h2")[0].startswith("b · ") and page.texts("[name=run] option") == ["b", "c"]


def test_a_held_out_dot_gives_its_own_figure_and_interval(home, page):
    last = lines(home / "cue/evaluations.jsonl")[-1]
    shares = [f"{round(100 * share, 1):g}%" for share in (last["success"], *last["success_interval"])]
    with viewing(home / "cue") as url:
        page.open(url)
        page.wait("circle")
        ActionChains(page.driver).move_to_element(
            page.driver.find_elements("css selector", "circle")[-1]
        ).perform()
        assert page.wait(".reading span") == ["held out {} ({} to {}) at 2".format(*shares)]


@pytest.mark.parametrize("exported", [False, True], ids=["served", "exported"])
def test_a_search_reads_only_text_and_a_task_is_matched_whole(home, page, exported):
    with viewing(home / "cue") as url:
        if exported:
            command("view", home / "cue", "--export", "report.html")
            url = Path("report.html").absolute().as_uri()
        for word in ("content", "role", "assistant"):
            page.open(f"{url}#episodes?text={word}")
            page.wait(".finder p", lambda found: "No episode matches" in str(found))
        page.open(f"{url}#episodes?split=test&task=test-1&text=%3F")
        assert page.wait(".entry b") == ["test-1"] * 2


def test_runs_of_one_name_are_told_apart_with_a_legend_and_the_random_baseline(home, page):
    random = json.loads((home / "cue/run.json").read_text())["random_success"]
    with viewing(copy(home / "cue", "a/guess"), copy(home / "cue", "b/guess")) as url:
        page.open(url)
        assert page.wait(".run h2") == ["a/guess", "b/guess"] and page.texts(".legend b") == [
            "● a/guess",
            "● b/guess",
        ]
        assert f"a random policy, {round(100 * random, 1):g}%" in page.texts(".legend")[0]
        assert len(page.texts("line.level")) == 2


def test_a_narrow_window_keeps_the_trees_labels_and_a_redraw_the_focus(home, page):
    page.size(380, 800)
    with viewing(home / "rooms") as url:
        page.open(f"{url}#episodes?split=test&step=0&task=test-0&way=Tree")
        page.wait(".node b")
        clipped = (
            "return [...document.querySelectorAll('.node b')].some((b) => b.scrollWidth > b.clientWidth)"
        )
        assert not page.driver.execute_script(clipped)
        for tab, part in (("Episodes", ".node"), ("Diagnosis", ".differences .sides"), ("Curves", ".figure")):
            page.click(".top button", tab)
            page.wait(part)
            assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 380, tab
        (button,) = [
            b for b in page.driver.find_elements("css selector", ".bar button") if b.text == "All metrics"
        ]
        button.send_keys(Keys.ENTER)
        page.wait(".figure h2", lambda found: "tokens_seen" in found)
        assert page.driver.switch_to.active_element.text == "All metrics"
