"""The two shapes of a log rule. Each rule carries a sample line, which a test runs."""

from collections import defaultdict
from collections.abc import Callable

from staygpu_exporter.model.facts import Fact
from staygpu_exporter.model.value import Value

Fields = defaultdict[str, str]  # a missing key reads as ""


class Line(Value):
    """Raw output. The pattern starts with a literal, which keeps the scan fast, and matches no line break. A `|` in
    it must be inside a group.

    `fact` gets the pattern's groups. It may return None, and the matched text is then passed over.
    """

    pattern: str
    fact: Callable[..., Fact | None]
    sample: str


class Record(Value):
    """A `level=... msg=...` record whose msg starts with the pattern. `fact` gets the record's fields."""

    pattern: str
    fact: Callable[[Fields], Fact | None]
    sample: str  # from msg= on


Rule = Line | Record
