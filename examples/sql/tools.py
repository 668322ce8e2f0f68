import sqlite3
from contextlib import closing
from pathlib import Path

SHOP = Path(__file__).with_name("shop.sql").read_text()
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


def run_sql(query: str) -> str:
    """Query customers(name, city, plan) and orders(customer, item, total, status)."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SHOP)
        database.set_authorizer(_only_reading)
        rows = database.execute(query).fetchmany(5)
    return "\n".join(", ".join(map(str, row)) for row in rows)


def _only_reading(action: int, *_: object) -> int:
    return sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY
