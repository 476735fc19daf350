"""PyTorch's notation for programs: a CSV row per rank, with cells such as `2F0`."""

import csv
import io
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator

from fpipe.programs.actions import COLLECTIVES, MAX_SIZE, Action, Cell, Kind, Overlap, ScheduleError
from fpipe.programs.forests import Parents, has_parents

MAX_TEXT = 2**27
"""The most characters in a CSV, which is twice what the largest schedule's computes take."""

_ACTION = re.compile(r"([0-9]+)\s*([A-Z][A-Z_]*)\s*([0-9]*)")
_PAIR = re.compile(r"\(([^;()]*);([^;()]*)\)\s*OVERLAP_F_B")
_LABEL = re.compile(r"(?:rank[ _]*)?([0-9]{1,9}):?", re.IGNORECASE)
_PARENTS = re.compile(r'(?m)^[\ufeff \t"]*# *parents:([^\r\n]*)')
_LIKE_AN_ACTION = re.compile(r"\(?[0-9]+[A-Za-z_]+[0-9]*(?:$|\W)")


def parse(text: str, own: Collection[str] = ()) -> Cell:
    """The action or pair that `text` names. `own` has the names of the user's kinds."""
    if pair := _PAIR.fullmatch(text.strip().upper()):
        return Overlap(_parse_action(pair[1], own), _parse_action(pair[2], own))
    return _parse_action(text, own)


def _parse_action(text: str, own: Collection[str]) -> Action:
    match = _ACTION.fullmatch(text.strip().upper())
    kind = match and (match[2] if match[2] in own else Kind.__members__.get(match[2]))
    if not match or not kind or bool(match[3]) == (kind in COLLECTIVES):
        raise ScheduleError(
            f"{reprlib.repr(text)} is not an action. Write stage, kind and microbatch, as in 2F0, 2B0, 2I0, 2W0, "
            "2SEND_F0 or (0F1;3B0)OVERLAP_F_B; a collective, such as 2UNSHARD, has no microbatch. Declare a kind of "
            "your own in `kinds=`."
        )
    stage, _, microbatch = match.groups()
    if max(len(stage), len(microbatch)) > len(str(MAX_SIZE)):
        raise ScheduleError(f"{reprlib.repr(text)} is past the limit of {MAX_SIZE:,} stages times microbatches.")
    return Action(int(stage), kind, int(microbatch) if microbatch else None)


def write_csv(rows: Iterable[Iterable[Cell]], parents: Parents) -> str:
    comment = f"# parents: {' '.join(map(str, parents))}\n" if has_parents(parents) else ""
    return comment + "".join(",".join(map(str, row)) + "\n" for row in rows)


def read_parents(text: str) -> list[int | None] | None:
    """Those in a comment such as `# parents: None 0 0`, if there is one."""
    if not (comment := _PARENTS.search(text)):
        return None
    words = re.findall(r'[^\s,;"\[\]]+', comment[1])
    if wrong := [word for word in words if not re.fullmatch("None|[0-9]{1,9}", word)]:
        raise ScheduleError(f"The comment `# parents:` takes numbers and None, not {reprlib.repr(wrong[0])}.")
    return [None if word == "None" else int(word) for word in words]


def read_csv(text: str, own: Collection[str] = ()) -> list[list[Cell]]:
    """The cells of each rank. Empty cells and rows, `#` comments, headings and rank labels are passed over."""
    if not isinstance(text, str):
        raise ScheduleError(f"Expected the text of a CSV, not a {type(text).__name__}. Use path.read_text().")
    if len(text) > MAX_TEXT:
        raise ScheduleError(f"The CSV is past the limit of {MAX_TEXT:,} characters.")
    rows: list[list[Cell]] = []
    for line, fields in _records(text.removeprefix("\ufeff")):
        if not rows and not any(_LIKE_AN_ACTION.match(field) for _, field in fields):
            continue  # A title or a heading above the first rank.
        if label := _LABEL.fullmatch(fields[0][1]):
            if int(label[1]) != len(rows):
                raise ScheduleError(f"Row {line} is labelled {label[0]!r}, but stands where rank {len(rows)} belongs.")
            del fields[0]
        rows.append([])
        for column, field in fields:
            try:
                rows[-1].append(parse(field, own))
            except ScheduleError as error:
                raise ScheduleError(f"Row {line}, column {column}: {error}") from None
    if not rows:
        raise ScheduleError(f"No actions in {reprlib.repr(text)}. Expected a row per rank, such as 0F0,0F1,0B0,0B1.")
    return rows


def _records(text: str) -> Iterator[tuple[int, list[tuple[int, str]]]]:
    """Each row that holds something, with rows and columns numbered from 1 as a spreadsheet does."""
    text = re.sub(r'(?m)^[ \t"]*#[^\r\n]*', "", text)
    bare = _PAIR.sub("", text)
    delimiter = max((mark for mark in ",;\t" if mark in bare), key=bare.count, default=" ")
    if delimiter == ";":  # Spreadsheets quote a pair, for the semicolon in it. People do not.
        text = re.sub(rf'"?({_PAIR.pattern})"?', r'"\1"', text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            if fields := [(column, field.strip()) for column, field in enumerate(record, 1) if field.strip()]:
                yield reader.line_num, fields
    except csv.Error as error:
        raise ScheduleError(f"Row {reader.line_num} is not CSV: {error}.") from None
