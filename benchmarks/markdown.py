"""Measured tables, and their place in the docs."""

import re


def write_into(page, made):
    """Replace what stands between `<!-- name -->` and `<!-- end -->` in a Markdown file."""
    text = page.read_text()
    for name, table in made.items():
        text = re.sub(f"(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{table}\n\2", text, flags=re.DOTALL)
    page.write_text(text)


def markdown(header, lines):
    """A table of strings, with all but the first column set to the right."""
    rows = [header, ["---", *["---:"] * (len(header) - 1)], *lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
