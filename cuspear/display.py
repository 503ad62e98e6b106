"""How objects show themselves in Jupyter."""

import html
from collections.abc import Iterable, Sequence


def html_table(
    labels: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> str:
    """A table under these headers, with all its text escaped. A long one scrolls."""
    sides = ["left"] * len(labels) + ["right"] * len(numbers)

    def line(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(sides, (html.escape(str(cell)) for cell in cells), strict=True)
        return "".join(f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in pairs)

    head = line("th", [*labels, *numbers])
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    # The classes keep MathJax 2 and 3 from reading dollar signs in a name as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="max-height:32em;overflow:auto">'
        + (f"<p>{html.escape(caption)}</p>" if caption else "")
        + (f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else "")
        + "</div>"
    )
