import jdimred
from scripts import write_api_page


def test_the_api_page_is_current():
    page = write_api_page.PAGE.read_text("utf-8")
    assert page == write_api_page.render(), "Run: python3 run.py script write_api_page"
    assert not [
        name for name in jdimred.__all__ if f"# {name}\n" not in page and f"`{name}`" not in page
    ]
