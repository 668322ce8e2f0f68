"""Writes the tutorial's made-up shop, its questions, and the logs of an agent that often errs.

    python -m benchmarks.text_to_sql.make_data examples/sql

Cancelled orders do not count, which the logged agent mostly forgets. It was never asked about an item.
"""

import argparse
import csv
import json
import random
import sqlite3
from pathlib import Path

NAMES = """
Adam Alice Amy Andrew Anna Arthur Ben Beth Bill Bob Brian Bruce Carl Carol Charles Chris Claire Colin Daniel
David Diana Donald Edward Elena Ellen Emily Emma Eric Eva Frank Fred Gary George Grace Greg Hannah Harry Helen
Henry Howard Hugo Ian Isaac Jack Jacob James Jane Jason Jean Joan John Jordan Joseph Julia Karen Kate Keith
Kevin Laura Leo Lewis Linda Lisa Louis Lucy Luke Maria Mark Martin Mary Max Megan Mike Nancy Neil Nick Noah
Oliver Oscar Patrick Paul Peter Philip Rachel Ralph Robert Rose Roy Ruth Ryan Sam Sarah Scott Simon Sophie
Steve Susan Thomas Victor Walter
""".split()  # noqa: SIM905
CITIES = ["Leeds", "York", "Bath", "Derby", "Dover", "Oxford"]
PLANS = ["basic", "plus", "family", "business"]
ITEMS = ["lamp", "chair", "desk", "rug", "clock", "mirror", "shelf", "vase"]
# No two splits share a customer.
SPLITS = ["train"] * 60 + ["validation"] * 10 + ["test"] * 30
PAID = " AND status = 'paid'"
QUERIES = {
    "city": "SELECT city FROM customers WHERE name = '{}'",
    "plan": "SELECT plan FROM customers WHERE name = '{}'",
    "orders": "SELECT COUNT(*) FROM orders WHERE customer = '{}'" + PAID,
    "spent": "SELECT SUM(total) FROM orders WHERE customer = '{}'" + PAID,
    "item": "SELECT item FROM orders WHERE customer = '{}'" + PAID + " ORDER BY total DESC LIMIT 1",
}
QUESTIONS = {
    "Where does {} live?": "city",
    "Which plan is {} on?": "plan",
    "How many orders has {} placed?": "orders",
    "What is the number of orders from {}?": "orders",
    "How much has {} spent?": "spent",
    "What do the orders of {} add up to?": "spent",
    "What is the dearest item that {} bought?": "item",
}
SYSTEM = "You answer questions about the shop."
LOGS, FORGETS = 48, 0.6


def shop_script(rng: random.Random) -> str:
    lines = [
        "CREATE TABLE customers(name, city, plan);",
        "CREATE TABLE orders(customer, item, total, status);",
    ]
    for name in NAMES:
        statuses = ["paid"] * rng.randint(1, 4) + ["cancelled"] * rng.choice([0, 1, 1, 1, 2])
        totals = rng.sample(range(5, 100), len(statuses))
        orders = [(name, rng.choice(ITEMS), *order) for order in zip(totals, statuses, strict=True)]
        lines.append(f"INSERT INTO customers VALUES {(name, rng.choice(CITIES), rng.choice(PLANS))};")
        lines.append(f"INSERT INTO orders VALUES {', '.join(map(str, orders))};")
    return "\n".join(lines) + "\n"


def logged(question: str, query: str, result: str) -> dict[str, object]:
    """As OpenAI's API would have logged it."""
    function = {"name": "run_sql", "arguments": json.dumps({"query": query})}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
        {"role": "assistant", "content": result},
    ]
    return {"messages": messages}


def write(folder: Path) -> None:
    rng, shop = random.Random(0), sqlite3.connect(":memory:")
    shop.executescript(script := shop_script(rng))
    (folder / "shop.sql").write_text(script)

    def result_of(query: str) -> str:
        return str(shop.execute(query).fetchone()[0])

    rows, could_be_logged = [["question", "answer", "kind", "split"]], []
    for name, split in zip(rng.sample(NAMES, len(NAMES)), SPLITS, strict=True):
        for wording, kind in QUESTIONS.items():
            question, query = wording.format(name), QUERIES[kind].format(name)
            rows.append([question, result_of(query), kind, split])
            if split == "train" and kind != "item":
                could_be_logged.append((question, query))
    with (folder / "questions.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    with (folder / "logs.jsonl").open("w") as file:
        for question, right in rng.sample(could_be_logged, LOGS):
            query = right.replace(PAID, "") if rng.random() < FORGETS else right
            print(json.dumps(logged(question, query, result_of(query))), file=file)
    shop.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
