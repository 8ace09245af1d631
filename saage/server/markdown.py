"""Renders a model's Markdown as HTML. Raw HTML is escaped, and images are disabled."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from markupsafe import Markup

from saage.values import printable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_MOST_CHARS = 200_000  # a longer text would take seconds


def as_html(text: str) -> Markup:
    text = printable(text)
    if len(text) > _MOST_CHARS:
        return Markup("<pre>{}</pre>").format(text)
    parser = _parser()
    tokens = parser.parse(text)
    for token in tokens:
        token.attrs.pop("style", None)  # a table's alignment, which the page's policy refuses
        if token.type in ("heading_open", "heading_close"):  # below those of the page
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"
        for link in (child for child in token.children or () if child.type == "link_open"):
            link.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    return Markup(parser.renderer.render(tokens, parser.options, {}))


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            return url.lower().startswith(("http://", "https://"))

    # A reference's definition would be left out of the text.
    return Parser("js-default", {"breaks": True}).disable(["image", "reference"])
