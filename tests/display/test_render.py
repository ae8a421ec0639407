"""Documents as text and as HTML."""

from html.parser import HTMLParser

from hypothesis import given
from hypothesis import strategies as st

from tests.display.images import drawings_in
from toolkit._display import Curve, Document, Link, Plot, Row, Table, Text, prose, to_html

HOSTILE = """<script>alert("x")</script> 'a\\b':é名"""


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.commands, self.text = set(), [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.commands += [value for key, value in attrs if key == "data-command"]

    def handle_data(self, data):
        self.text += data


def test_text_aligns_columns_and_indents_rows():
    table = Table(("a", "b"), [["long", Link("x", ("ni", "x"))], [Row("s", Text("t", "dim")), "y"]])
    document = Document("Title", [Row("deep", depth=2), table])
    assert str(document) == "Title\n    deep\na     b\nlong  x\nst    y"


def test_users_text_stays_text():
    link = Link(HOSTILE, ("ni", HOSTILE))
    document = Document(HOSTILE, [Row(HOSTILE, Text(HOSTILE, "code")), Table([HOSTILE], [[link]])])
    page = Page(to_html(document))
    assert page.tags == {"div", "b", "wbr", "span", "table", "tr", "th", "td", "a"}
    assert page.text == HOSTILE * 5
    assert page.commands == [link.command]


def test_control_characters_are_shown_and_not_obeyed():
    assert str(Document("a\x1b[2J\nb\ud800")) == r"a\x1b[2J\nb\ud800"


@given(st.lists(st.integers(0, 4), max_size=6), st.integers(1, 5))
def test_pages_hold_every_row_once(sizes, rows):
    numbers = iter(range(100))

    def link():
        return Link(str(next(numbers)), ())

    blocks = [Table((), [[link()] for _ in range(size)]) if size else Row(link()) for size in sizes]
    document = Document("", blocks)
    pages = [document.page(start, rows) for start in range(0, document.length, rows)]
    assert [link for page in pages for link in page.links()] == list(document.links())
    assert all(page.length <= rows for page in pages)


def test_a_cell_shows_only_the_start_of_a_long_document():
    document = Document("", [Row(f"row {i}") for i in range(5000)])
    assert "row 4999" in str(document)
    for shown in repr(document), document._repr_html_():
        assert "row 4999" not in shown
        assert "4,000 more rows" in shown


def test_a_paragraph_is_wrapped_as_text_and_left_to_the_page_as_html():
    words = "some words " * 30 + "end"
    document = Document("", prose(words))
    _, *lines = str(document).splitlines()
    assert " ".join(lines) == words and max(map(len, lines)) <= 100
    assert words in to_html(document) and prose("") == []


def test_a_cell_has_each_plot_as_an_image_since_an_untrusted_notebook_drops_svg():
    document = Document("", [Plot(HOSTILE, [Curve("loss", [0, 1], [2.0, 1.0])])])
    assert Page(document._repr_html_()).tags == {"style", "div", "b", "img"}
    assert 'class="tk-curve"' in drawings_in(document._repr_html_())
