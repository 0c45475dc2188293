"""Load a database once, and give each test a fork of it to ruin.

pytest test_database.py
"""

from ast import literal_eval
from collections.abc import Iterator
from typing import Any

import pytest

from forkd import Sandbox

LOAD = """
import sqlite3

db = sqlite3.connect("/srv/shop.db")
db.executescript('''
    CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, cents INTEGER);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
    INSERT INTO orders SELECT i, i % 100, 250 FROM n;
''')
"""


@pytest.fixture(scope="session")
def loaded() -> Iterator[Sandbox]:
    with Sandbox() as sandbox:
        sandbox.eval(LOAD)
        yield sandbox


@pytest.fixture
def shop(loaded: Sandbox) -> Iterator[Sandbox]:
    """The fork has the open connection, its cache and the file, all from one instant."""
    with loaded.fork() as (child,):
        yield child


def sql(shop: Sandbox, statement: str) -> Any:
    rows = shop.eval(f"rows = db.execute({statement!r}).fetchall(); db.commit(); rows")
    return literal_eval(rows or "None")


def test_a_customer_can_be_forgotten(shop: Sandbox) -> None:
    sql(shop, "DELETE FROM orders WHERE customer = 7")
    assert sql(shop, "SELECT count(*) FROM orders") == [(19800,)]


def test_a_migration_can_drop_the_table(shop: Sandbox) -> None:
    sql(shop, "DROP TABLE orders")
    assert sql(shop, "SELECT name FROM sqlite_master") == []


def test_the_next_test_finds_every_order(shop: Sandbox) -> None:
    assert sql(shop, "SELECT count(*), sum(cents) FROM orders") == [(20000, 5_000_000)]
