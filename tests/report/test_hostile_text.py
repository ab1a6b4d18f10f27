"""Codes, column names and file names come from the data, so they must never become markup."""

from typing import Any

import pytest
from markdown_it import MarkdownIt

from ehrpipe.report.markdown import verdict_markdown
from tests.report.summaries import Page, check, horizon, markdown, page, stopped, trained

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</style></svg></title><!--",
    "{{ 7 * 7 }} &lt;b&gt;",
    "[link](x) ![picture](x) <x:y>",
    "a | b \\| c \\",
    "**bold** _slanted_ `code` ~~struck~~ a__b__",
    "one\n\n# two\n- three",
]


def summaries(text: str) -> list[Any]:
    """With `text` wherever the data or a config can put words."""
    found = check(f"faulty_rows:{text}", "fail", 1, 2, text)
    full = trained(
        horizon(30, text),
        horizon(365, **{text: "better"}),
        status="failed",
        preset=text,
        task=stopped().task | {"name": text, "outcome": text, "landmarks": text},
        follow_up=text,
        checks=[found],
        ledger={text: {"read": 2, "kept": 1, "set_aside": {"missing_code": 1}}},
        files={text: "ab" * 32},
    )
    full.attrition[1]["rule"] = f"has {text}"
    return [full, stopped(message=text)]


def markdown_page(summary: Any) -> Page:
    parser = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"])
    return Page(parser.render(markdown(summary)))


@pytest.mark.parametrize("read", [page, markdown_page])
@pytest.mark.parametrize("text", HOSTILE)
def test_text_from_data_is_shown_whole_and_adds_no_element(text: str, read: Any) -> None:
    for hostile, harmless in zip(summaries(text), summaries("harmless"), strict=True):
        shown, expected = read(hostile), read(harmless)
        assert shown.elements == expected.elements
        assert shown.text == expected.text.replace("harmless", " ".join(text.split()))


@pytest.mark.parametrize("read", [page, markdown_page])
def test_control_characters_are_spelled_out(read: Any) -> None:
    text = read(summaries("a\u202eb\x1b[2J\udc80")[0]).text
    assert r"a\u202eb\x1b[2J\udc80" in text
    assert text.replace("\N{NO-BREAK SPACE}", " ").isprintable()


def test_a_bare_address_is_not_left_for_markdown_to_link() -> None:
    written = verdict_markdown(stopped(message="https://a.invalid www.a.invalid b@a.invalid"))
    assert r"https\://a.invalid www\.a.invalid b\@a.invalid" in written
