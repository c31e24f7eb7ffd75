"""Reads the documentation, and finds the names that it does not describe in their own place.

A page is a list of entries: headings, table rows, list items and paragraphs. An entry describes a
name under an owner, such as an option under its layer or a flag under its command, if it has the
name in code font, and the owner in code font earlier in the entry, in the header of its table or in
a heading above it. Code blocks are examples, and describe nothing.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"])
USER_PAGES = [
    page for page in PAGES if page.stem not in ("CHANGELOG", "CONTRIBUTING", "architecture")
]
MANUAL = "\n".join(page.read_text() for page in PAGES)
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def code_spans(text):
    return re.findall(r"`([^`]+)`", FENCED.sub("", text))


def code_words(text):
    """Returns the words in code font, in order. A dot separates words, and a hyphen does not."""
    return re.findall(r"[\w-]+", " ".join(code_spans(text)))


def links(page, text):
    """Yields the file and the anchor, which may be empty, of each relative link."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", text)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@dataclass
class Entry:
    page: Path
    text: str
    # The words in code font of the headings above the entry, and of its table's header.
    above: list[str]
    # The position of the entry's table among the page's blocks, or None outside a table.
    table: int | None = None

    @property
    def first_cell(self):
        return [] if self.table is None else code_words(self.text.split("|")[1])

    def describes(self, name, owner):
        words = code_words(self.text)
        return any(word == name and owner in self.above + words[:i] for i, word in enumerate(words))


@cache
def entries(page):
    found, headings = [], {}
    text = re.sub(r"^(#+ .*)", r"\n\1\n", FENCED.sub("", page.read_text()), flags=re.MULTILINE)
    for position, block in enumerate(re.split(r"\n\n+", text.strip())):
        level = len(block) - len(block.lstrip("#"))
        if level:
            headings = {outer: words for outer, words in headings.items() if outer < level}
        above = [word for words in headings.values() for word in words]
        if block.startswith("|"):
            header, _, *rows = block.splitlines()
            found += [Entry(page, row, above + code_words(header), position) for row in rows]
        else:
            found += [Entry(page, item, above) for item in re.split(r"\n(?=- |\d+\. )", block)]
        if level:
            headings[level] = code_words(block)
    return found


def value_of(field):
    """Returns the field itself, or for a map the field that holds its values."""
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    return field.message_type.fields_by_name["value"] if is_map else field


def undescribed_keys(job):
    """Returns, as OWNER.KEY, the fields under the message `job` that no entry describes.

    The top-level keys are in the first column of the first table of docs/jobs.md. Any other key is
    described under the key that holds it, on the page that describes that key or on a page to which
    that description links. A message that several keys hold needs a description under one of them.
    """
    rows = [entry for entry in entries(ROOT / "docs/jobs.md") if entry.table is not None]
    top_level = [row for row in rows if row.table == rows[0].table]
    names, described, visited = {}, set(), set()

    def visit(message, owner, page):
        if (message, owner, page) in visited or page not in PAGES:
            return
        visited.add((message, owner, page))
        for field in message.fields:
            if owner:
                found = [entry for entry in entries(page) if entry.describes(field.name, owner)]
            else:
                found = [row for row in top_level if field.name in row.first_cell]
            names.setdefault(field, f"{owner}.{field.name}".lstrip("."))
            if found:
                described.add(field)
            if content := value_of(field).message_type:
                linked = [target for entry in found for target, _ in links(page, entry.text)]
                for target in (page, *linked):
                    visit(content, field.name, target)

    visit(job, "", ROOT / "docs/jobs.md")
    return sorted(name for field, name in names.items() if field not in described)


def undescribed_flags(flags_by_command):
    """Returns, as COMMAND FLAG, the flags that no entry for users describes under their command.

    A flag that most commands share may instead be in the first column of any table.
    """
    every = [entry for page in USER_PAGES for entry in entries(page)]

    def is_described(command, flag):
        takers = sum(flag in flags for flags in flags_by_command.values())
        is_common = takers > len(flags_by_command) / 2
        return any(
            e.describes(flag, command) or (is_common and flag in e.first_cell) for e in every
        )

    return [
        f"{command} {flag}"
        for command, flags in flags_by_command.items()
        for flag in flags
        if flag not in ("--help", "--version") and not is_described(command, flag)
    ]
