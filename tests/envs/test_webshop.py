"""WebShop: its files, goals, search, pages and score, the expert, and AgentGym's recorded episodes."""

import json
import lzma
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import catalogues
import pytest
from catalogues import asking, options, product
from helpers import play, recipe, saying, shared_file

import etude
from benchmarks.webshop.replay import replay_all
from etude.collect.request import RolloutRequest, fork
from etude.collect.runner import Runner
from etude.collect.scripted import ScriptedSampler
from etude.data.files.records import read_records
from etude.envs.webshop.catalogue import DOCUMENTS, INSTRUCTIONS, PRODUCTS, read_products
from etude.envs.webshop.env import WebShop
from etude.envs.webshop.goals import Goal, make_goals
from etude.envs.webshop.nouns import load_nouns
from etude.envs.webshop.reward import alike, score
from etude.envs.webshop.search import Index

REQUEST = "Find me wool hats with color: navy | red, and size: 7, and price lower than 40.00 dollars"
HAT = product(
    "HAT",
    " Wool Hat for the Coldest Days of a Long Winter ",
    full_description="Warm.",
    small_description=["Soft ", "Hand wash"],
    pricing="$12.00 - $15.50",
    customization_options=options(size=["7"], color=[" Navy/Red"]),
)
CAP = product("CAP", "Wool Cap", customization_options=options(size=["7", "8", "9 [tall]"]))
DEAR = product("DEAR", "Wool Hat", pricing="$1,200.00")


def products_of(*records, annotations=None):
    return read_products(Path(catalogues.write(records, annotations)))


def hat_shop(*others, **settings):
    folder = catalogues.write([HAT, *others], {"HAT": asking("Find me wool hats", "wool")})
    env = WebShop(folder, tagger="none", **settings)
    return env, env.reset(etude.Task("t", data={"goal": 0}))


def texts(env, *actions):
    return [env.step(action).observation.text for action in actions]


def shopping(env):
    actions, step = [], None
    while not (step and step.done) and len(actions) < 15:
        actions.append(env.expert())
        step = env.step(actions[-1])
    return actions, step


def test_products_are_read_as_webshop_reads_them():
    odd = product("ODD", "Odd", pricing="", small_description="One", customization_options={"Size": None})
    hat, dear, odd = products_of(HAT, DEAR, product("nan", "x"), product("B" * 11, "x"), HAT, odd)
    assert hat.options == {"size": ("7",), "color": ("navy | red",)}
    assert hat.listing.prices == (12.0, 15.5) and 12 < hat.price < 15.5
    assert (dear.price, odd.price, odd.features, odd.options) == (1200.0, 100.0, ("One",), {})


def test_the_documents_of_a_search_index_give_the_same_products():
    from_file = products_of(HAT, DEAR)
    Path("catalogue", PRODUCTS).unlink()
    stored = [HAT | {"pricing": [12.0, 15.5]}, DEAR | {"pricing": [1200.0]}]
    with lzma.open(Path("catalogue", DOCUMENTS), "wt") as file:
        file.writelines(json.dumps({"id": each["asin"], "product": each}) + "\n" for each in stored)
    assert read_products(Path("catalogue")) == from_file


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_read_alike(encoding):
    clean = products_of(HAT, DEAR)
    for file in Path("catalogue").iterdir():
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n")
    assert read_products(Path("catalogue")) == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (PRODUCTS, None, rf"(?s)no {PRODUCTS} in .*setup\.sh"),
        (INSTRUCTIONS, None, rf"(?s)no {INSTRUCTIONS} in .*setup\.sh"),
        (PRODUCTS, json.dumps([HAT | {"name": 3}]), "record 1 has a bad name"),
        (PRODUCTS, json.dumps([HAT | {"pricing": "12 euros"}]), "the pricing is '12 euros'"),
        (INSTRUCTIONS, "{", "is not JSON"),
        (INSTRUCTIONS, "[]", "must be a JSON object"),
        (INSTRUCTIONS, "{}", "no entry for the product HAT"),
        (DOCUMENTS, "plain", "must be JSONL in xz"),
        ("other.txt", "", "gives 0 goals, and none is left for train"),
    ],
)
def test_bad_data_is_named_before_a_model_loads(name, content, message):
    folder = Path(catalogues.write([HAT]))
    if content is None or name == DOCUMENTS:
        (folder / (PRODUCTS if name == DOCUMENTS else name)).unlink()
    if content is not None:
        (folder / name).write_text(content)
    with pytest.raises(etude.UsageError, match=message):
        etude.train(model="no/model", env={"name": "webshop", "data": str(folder), "tagger": "none"})


def test_the_recipe_says_how_to_get_the_catalogue():
    with pytest.raises(etude.UsageError, match=r"(?s)needs its catalogue.*setup\.sh -d small"):
        etude.train("webshop", model="no/model")


def test_a_goal_for_each_combination_of_options_with_a_limit_above_the_price():
    goals = make_goals(read_products(Path(catalogues.usual())))
    assert len({goal.instruction for goal in goals}) == len(goals) == 30 * 42
    assert all(10 < goal.price_limit - goal.product.price <= 40 for goal in goals)
    assert goals == make_goals(read_products(Path("catalogue")))


def test_a_product_near_a_thousand_dollars_has_no_limit():
    (goal,) = make_goals(products_of(DEAR, annotations={"DEAR": asking("Find me hats", "wool")}))
    assert goal.instruction == "Find me hats" and goal.price_limit > goal.product.price


def test_the_splits():
    folder = catalogues.usual()
    by_goal = WebShop(folder, tagger="none").list_tasks()
    numbers = {name: [record["goal"] for record in records] for name, records in by_goal.items()}
    assert [*numbers["test"], *numbers["validation"], *numbers["train"]] == list(range(1260))
    assert len(numbers["test"]) == len(numbers["validation"]) == 500

    by_product = WebShop(folder, "product", tagger="none").list_tasks()
    train, validation, test = (
        Counter(record["instruction"].partition(" with color")[0] for record in by_product[name])
        for name in ("train", "validation", "test")
    )
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (21, 3, 6, 30)
    assert set(train.values()) == {42} and {*validation.values(), *test.values()} == {20}


def test_text_is_analysed_as_lucene_does():
    terms = Index([]).terms("The Men's non-slip shoes, size 9.5 & 1,000 U.S.A. a:b 3:4 x_y possibly \u00ae")
    assert " ".join(terms) == "men non slip shoe size 9.5 1,000 u.s.a a:b 3 4 x_y possibl \u00ae"


def test_search_ranks_by_bm25_and_then_by_id():
    index = Index(
        products_of(
            product("D", "lamp shade"),
            product("C", "lamp stand"),
            product("B", "lamp with a long brass arm"),
            product("A", "rug", small_description=["round", "lamp"]),
            product("E", "mat", customization_options=options(color=["Teal"])),
        )
    )
    found = {
        q: "".join(p.listing.asin for p in index.find(q)) for q in ("Lamps", "lamp teal", "round", "the")
    }
    assert found == {"Lamps": "CDB", "lamp teal": "ECDB", "round": "A", "the": ""}


def test_lengths_that_lucene_stores_alike_tie():
    lengths = {"A": 42, "B": 41, "C": 40, "D": 39}
    index = Index(products_of(*(product(asin, "lamp" + " x" * (n - 1)) for asin, n in lengths.items())))
    assert [each.listing.asin for each in index.find("lamp")] == ["D", "B", "C", "A"]


def test_the_pages_as_the_papers_agents_see_them():
    env, start = hat_shop()
    assert start.text == f"WebShop [SEP] Instruction: [SEP] {REQUEST} [SEP] Search"
    clicks = [
        "hat",
        "7",
        "Description",
        "< prev",
        "features",
        "< Prev",
        "reviews",
        "< Prev",
        "< Prev",
        "next >",
    ]
    pages = texts(env, "search[wool]", *(f"click[{button}]" for button in clicks))
    heading, title = f"Instruction: [SEP] {REQUEST} [SEP] Back to Search [SEP] ", HAT["name"].strip()
    results = f"Page 1 (Total results: 1) ; Next > ; HAT ; {title} ; $12.0 to $15.5"
    item = (
        f"< Prev ; size ; 7 ; color ; navy | red ; {title} ; Price: $12.0 to $15.5 ; Rating: N.A. ; "
        "Description ; Features ; Reviews ; Buy Now"
    )
    assert [page.removeprefix(heading).replace("[SEP]", ";") for page in pages] == [
        *(results, item, item, "< Prev ; Warm.", item, "< Prev ; Soft ; Hand wash", item, "< Prev", item),
        *(results, "Page 2 (Total results: 1) ; < Prev ; Next >"),
    ]
    assert texts(env, "click[Back to Search]") == [start.text]


def test_an_empty_feature_keeps_its_place_and_an_empty_description_does_not():
    env, _ = hat_shop(CAP)
    pages = texts(env, "search[cap]", "click[CAP]", "click[Description]", "click[< Prev]", "click[Features]")
    assert pages[2].endswith("< Prev") and pages[4].endswith("< Prev [SEP] ")


def test_short_pages_cut_titles_and_repeat_nothing():
    env, start = hat_shop(view="short")
    assert start.text == REQUEST
    assert texts(env, "search[wool]", "click[HAT]", "click[7]", "click[< Prev]") == [
        "Page 1 (Total results: 1)\nHAT Wool Hat for the Coldest Days of a $12.0 to $15.5",
        f"{HAT['name'].strip()}\nsize: 7\ncolor: navy | red",
        "Chosen: 7",
        "Page 1 (Total results: 1)",
    ]


def test_a_search_is_free_and_a_click_is_one_of_the_buttons_that_work():
    env, start = hat_shop(CAP)
    assert start.choices is None and re.fullmatch(start.regex, "search[any words]")
    assert env.step("search[cap]").observation.choices == (
        "click[Back to Search]",
        "click[Next >]",
        "click[CAP]",
    )
    item = env.step("click[CAP]").observation
    assert item.choices[-3:] == ("click[Buy Now]", "click[7]", "click[8]")
    for mistake in ("click[9 [tall]]", "click[HAT]", "click[Next >]", "search[]", "buy"):
        step = env.step(mistake)
        assert step.stats == {"invalid": 1} and step.observation == item
    chosen = env.step("click[8]").observation
    assert chosen.text == item.text and chosen.state != item.state


def test_unconstrained_replies_may_search_from_any_page():
    settings = {"name": "webshop", "data": catalogues.usual(), "tagger": "none", "constrained": False}
    task = recipe(env=settings).tasks().training(0, 0)
    replies = saying("search[rug]", "search[tin vase]", "click[B000000029]", "click[buy now]")
    (episode,) = play([RolloutRequest(task, 0)], replies, env=settings)
    assert episode.ending == "done" and not any(turn.choices or turn.constraint for turn in episode.turns)


@pytest.mark.parametrize(
    ("clicks", "earned"),
    [
        (["7", "navy | red"], 1.0),
        (["7", "Features", "< Prev", "navy | red"], 1.0),
        (["7", "< Prev", "HAT", "navy | red"], 0.75),
        ([], 0.5),
    ],
)
def test_a_purchase_is_paid_for_the_options_that_are_still_chosen(clicks, earned):
    env, _ = hat_shop()
    texts(env, "search[wool]", "click[HAT]", *(f"click[{button}]" for button in clicks))
    step = env.step("click[Buy Now]")
    assert (step.reward, step.done, step.success) == (earned, True, earned == 1)


def test_the_score_counts_attributes_options_and_price_and_weighs_the_type():
    title = " ".join(f"noun{letter}" for letter in "abcdefghijk")
    (wanted,) = products_of(product("A", title), annotations={"A": asking("Find me", "hand wash")})
    goal, nouns = Goal("", wanted, {"color": "dark green"}, 20.0), load_nouns("none")

    def paid(chosen="dark green", title=title, **changes):
        return score(
            goal, replace(wanted, listing=replace(wanted.listing, title=title), **changes), [chosen], nouns
        )

    assert paid() == paid("green stripes") == paid(attributes=("wash by hand",)) == 1
    assert paid(attributes=(), features=("Hand", "Wash only")) == 1
    assert paid("red") == paid(price=20.01) == paid(attributes=("hand made",)) == 2 / 3
    assert [paid(title=each) for each in ("other", "nouna", "nouna nounb")] == [0, 0.1, 1]
    assert [paid(title=each, query="other") for each in ("nouna nounb", "nouna nounb nounc")] == [0.5, 1]
    assert score(replace(goal, options={"size": "standard"}), wanted, ["standard"], nouns) == 2 / 3


def test_texts_are_alike_above_a_token_set_ratio_of_85():
    assert alike("X-Large", "large") and alike("machine washable", "machine wash")
    assert not alike("long sleeve", "short sleeve") and not alike("--", "--")


def test_nouns_come_from_the_spacy_pipeline_that_is_named():
    import spacy

    pipeline = spacy.blank("en")
    ruler = pipeline.add_pipe("attribute_ruler")
    for word, kind in {"acme": "PROPN", "warm": "ADJ", "hat": "NOUN"}.items():
        ruler.add([[{"LOWER": word}]], {"POS": kind})
    pipeline.to_disk("tagger")
    assert load_nouns("tagger")("Acme Warm Hat") == ["acme", "hat"]
    with pytest.raises(etude.UsageError, match="python -m spacy download en_core_web_sm"):
        load_nouns("absent")


def test_the_expert_passes_over_a_dear_product_and_cannot_tell_a_wrong_one_until_it_opens_it():
    decoy = CAP | {"name": "Wool Hats", "full_description": "navy red color " * 3}
    env, _ = hat_shop(decoy, DEAR | {"full_description": "wool hats navy red color size 7 " * 3})
    actions, last = shopping(env)
    assert actions[0] == "search[wool hats with color: navy | red, and size: 7]" and last.success
    assert [a[6:-1] for a in actions[1:]] == ["CAP", "< Prev", "HAT", "navy | red", "7", "Buy Now"]


def test_the_expert_takes_over_on_any_page():
    env, _ = hat_shop(CAP)
    texts(env, "search[cap]", "click[CAP]", "click[8]", "click[Reviews]")
    assert shopping(env)[1].success


def test_a_fork_goes_on_from_the_same_page_with_the_same_options():
    resolved = recipe(env={"name": "webshop", "data": catalogues.usual(), "tagger": "none", "view": "short"})
    with Runner(resolved.env, resolved.agent) as runner:
        (whole,) = runner.play([RolloutRequest(resolved.tasks().training(0, 0), 0)], None)
        (branch,) = runner.play([fork(whole, 3, 0)], ScriptedSampler(lambda request: "click[Buy Now]"))
    assert whole.success and branch.steps[:3] == whole.steps[:3] and branch.reward == 0.75


def test_real_goals_and_a_sample_of_the_demonstrations():
    folder = shared_file("benchmarks/webshop")
    env = WebShop(str(folder), tagger="none")
    assert [len(records) for records in env.list_tasks().values()] == [5910, 500, 500]
    counts = replay_all(env, [row for _, row in read_records(folder / "agenttraj_393.parquet")][::5])
    assert counts["demonstrations"] == counts["successes"] == 79
    assert counts["pages equal"] > 300 and not counts["pages that differ"]
