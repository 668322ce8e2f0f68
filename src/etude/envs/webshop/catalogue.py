"""The products of a data folder."""

import json
import lzma
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from etude.data.files.records import Row, read_records, read_text
from etude.envs.records import checked
from etude.utils.errors import UsageError

PRODUCTS, DOCUMENTS = "items_shuffle_1000.json", "documents_1000.jsonl.xz"
INSTRUCTIONS = "items_ins_v2_1000.json"
# WebShop shuffles its goals with this seed, and AgentGym's copy also draws their price limits with it.
SEED = 233
UNLISTED_PRICE = 100.0
FETCH = f"""Set env.data to a folder that has {PRODUCTS} and {INSTRUCTIONS}.
They are in data/ after `./setup.sh -d small` in https://github.com/princeton-nlp/WebShop. Or, with no setup:
  git clone https://github.com/ZihanWang314/webshop-minimal
and set env.data=webshop-minimal/webshop_minimal/data/small"""


@dataclass(frozen=True)
class Listing:
    """What a page shows of a product. `prices` is one price, or the ends of a range."""

    asin: str
    title: str
    prices: tuple[float, ...]


@dataclass(frozen=True)
class Product:
    """No page shows `price`, which a purchase costs, or the fields after it."""

    listing: Listing
    description: str
    features: tuple[str, ...]
    options: Mapping[str, tuple[str, ...]]
    price: float
    department: str
    categories: frozenset[str]
    query: str
    attributes: tuple[str, ...]
    instruction: str | None
    asked_attributes: tuple[str, ...]


class _Option(BaseModel):
    value: str


class _Scraped(BaseModel):
    """A record of the makers' file. Their search index keeps these fields, with `pricing` as numbers."""

    asin: str
    name: str
    full_description: str
    small_description: list[str] | str
    pricing: list[float] | str | None = None
    customization_options: dict[str, list[_Option] | None] | str | None
    category: str
    product_category: str
    query: str


class _Annotation(BaseModel):
    attributes: tuple[str, ...] = ()
    instruction: str | None = None
    instruction_attributes: tuple[str, ...] = ()


def find_folder(data: str | None) -> Path:
    if data is None:
        raise UsageError(f"WebShop needs its catalogue. {FETCH}")
    folder = Path(data).expanduser()
    has_products = (folder / PRODUCTS).is_file() or (folder / DOCUMENTS).is_file()
    if not has_products or not (folder / INSTRUCTIONS).is_file():
        raise UsageError(f"There is no {INSTRUCTIONS if has_products else PRODUCTS} in {folder}. {FETCH}")
    return folder.resolve()


def read_products(folder: Path) -> list[Product]:
    """In the file's order, which numbers the goals. As in WebShop, bad and repeated ids are left out."""
    rows = read_records(folder / PRODUCTS) if (folder / PRODUCTS).is_file() else _indexed(folder / DOCUMENTS)
    annotations, rng = _annotations(folder / INSTRUCTIONS), random.Random(SEED)
    products: dict[str, Product] = {}
    for place, row in rows:
        record = checked(_Scraped, row, place)
        if record.asin == "nan" or len(record.asin) > 10 or record.asin in products:
            continue
        if record.asin not in annotations:
            raise UsageError(f"{place}: {INSTRUCTIONS} has no entry for the product {record.asin}.")
        annotation = checked(_Annotation, annotations[record.asin], f"{INSTRUCTIONS}, {record.asin}")
        products[record.asin] = _product(record, _prices(record.pricing, place), annotation, rng)
    return list(products.values())


def _product(record: _Scraped, prices: tuple[float, ...], note: _Annotation, rng: random.Random) -> Product:
    features, offered = record.small_description, record.customization_options
    options = {
        name.lower(): tuple(option.value.strip().replace("/", " | ").lower() for option in values)
        for name, values in (offered.items() if isinstance(offered, dict) else ())
        if values is not None
    }
    return Product(
        listing=Listing(record.asin, record.name, prices),
        description=record.full_description,
        features=(features,) if isinstance(features, str) else tuple(features),
        options=options,
        price=rng.uniform(*prices) if len(prices) == 2 else prices[0],
        department=record.category,
        categories=frozenset(map(str.strip, record.product_category.split("\u203a"))),
        query=record.query.lower().strip(),
        attributes=note.attributes,
        instruction=note.instruction,
        asked_attributes=note.instruction_attributes,
    )


def _prices(pricing: list[float] | str | None, place: str) -> tuple[float, ...]:
    if not pricing:
        return (UNLISTED_PRICE,)
    if isinstance(pricing, list):
        return tuple(pricing[:2])
    if not (amounts := re.findall(r"\$\s*(\d[\d,]*(?:\.\d+)?)", pricing)):
        raise UsageError(
            f"{place}: the pricing is {pricing!r:.40}, but must be like '$9.99' or '$9.99 - $12.00'."
        )
    return tuple(float(amount.replace(",", "")) for amount in amounts[:2])


def _indexed(file: Path) -> list[Row]:
    try:
        with lzma.open(file, "rt", encoding="utf-8-sig") as lines:
            return [(f"{file}, line {n}", json.loads(line)["product"]) for n, line in enumerate(lines, 1)]
    except (lzma.LZMAError, EOFError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} must be JSONL in xz, with a product in each line: {error!r:.200}") from None


def _annotations(file: Path) -> dict[str, Any]:
    try:
        annotations = json.loads(read_text(file))
    except ValueError as error:
        raise UsageError(f"{file} is not JSON: {error}") from None
    if not isinstance(annotations, dict):
        raise UsageError(f"{file} must be a JSON object with an entry for each product.")
    return annotations
