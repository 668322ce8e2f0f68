import pytest
from chromium import browsing
from helpers import require_programs


@pytest.fixture(scope="module")
def chromium():
    require_programs("chromium", "chromedriver")
    with browsing() as page:
        yield page


@pytest.fixture
def page(chromium):
    """No markup in any text may have become part of the page, and no script may have failed."""
    chromium.size(1360, 900)
    yield chromium
    assert chromium.driver.title == "Etude" and not chromium.texts("#bold, img[src=x]")
    assert [error for error in chromium.errors() if "Failed to load resource" not in error] == []
