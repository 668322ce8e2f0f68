"""A shop's tables and policy as they are on disk, and one episode's view of them."""

import copy
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from etude.data.files.records import read_records, read_text
from etude.envs.records import checked
from etude.envs.retail.rows import Order, Product, User
from etude.utils.errors import UsageError

Row = dict[str, Any]
_TABLES: dict[str, type[BaseModel]] = {"users": User, "orders": Order, "products": Product}


class Store:
    """Reads tau-bench's `retail` folder, or any that holds the same files, with or without a prefix."""

    def __init__(self, folder: str, setting: str = "env.folder") -> None:
        if not Path(folder).is_dir():
            raise UsageError(f"{setting}: there is no folder {folder}.")
        find = partial(_find, setting, Path(folder))
        self.policy = read_text(find(["wiki.md", "policy.md", "*retail*policy.md"]))
        self.tables = {
            name: _table(find([f"{name}.json", f"data/{name}.json", f"*_{name}.json"]), shape)
            for name, shape in _TABLES.items()
        }
        for key, order in self.tables["orders"].items():
            if order["user_id"] in self.tables["users"] and (problem := self._loose_end(order)):
                raise UsageError(f"{setting}: the order {key} has {problem}.")

    def _loose_end(self, order: Row) -> str | None:
        methods = self.tables["users"][order["user_id"]]["payment_methods"]
        history, products = order["payment_history"], self.tables["products"]
        if not any(entry["transaction_type"] == "payment" for entry in history):
            return "no payment"
        if any(entry["payment_method_id"] not in methods for entry in history):
            return "a payment by a method that its user lacks"
        if any(item["product_id"] not in products for item in order["items"]):
            return "an item that is not among the products"
        return None


class Database:
    """A row is copied when it is first read, so that episodes share the rest."""

    def __init__(self, store: Store) -> None:
        self.tables = store.tables
        self._rows: dict[tuple[str, str], Row] = {}

    def row(self, table: str, key: str) -> Row:
        if key not in self.tables[table]:
            raise ValueError(f"{table.removesuffix('s')} not found")
        if (table, key) not in self._rows:
            self._rows[table, key] = copy.deepcopy(self.tables[table][key])
        return self._rows[table, key]

    def rows(self, table: str) -> dict[str, Row]:
        """As they now stand, to be read and not changed."""
        return {key: self._rows.get((table, key), row) for key, row in self.tables[table].items()}

    def changes(self) -> str:
        """The rows that differ from the store's, in a form that can be compared."""
        changed = {f"{t} {key}": row for (t, key), row in self._rows.items() if row != self.tables[t][key]}
        return json.dumps(changed, sort_keys=True)


def _find(setting: str, folder: Path, patterns: Sequence[str]) -> Path:
    for pattern in patterns:
        if found := sorted(folder.glob(pattern)):
            return found[0]
    raise UsageError(f"{setting}: {folder} has no file named {' or '.join(patterns)}.")


def _table(file: Path, shape: type[BaseModel]) -> dict[str, Row]:
    records = read_records(file)
    if len(records) != 1 or not isinstance(table := records[0][1], dict):
        raise UsageError(f"{file} must be one JSON object, keyed by id.")
    for key, row in table.items():
        checked(shape, row, f"{file}: the record {key}")
    return table
