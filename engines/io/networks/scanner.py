"""A scanner that consumes a text format one statement at a time.

A grammar that tokenizes every number is many times slower on the tables, which are most of a file.
"""

import re

from schemas.errors import InvalidRequestError, quote_text

STRING_CONTENT = r'(?:[^"\\]++|\\.)*+'
"""The pattern of the text between double quotes, with backslash escapes."""

_SPACE = re.compile(r"\s*")


class Scanner:
    """A position in a text, with white space and comments skipped."""

    def __init__(self, text: str, strings_and_comments: re.Pattern[str]) -> None:
        """Scan `text`. The pattern `strings_and_comments` matches each comment, and as its first group each string."""
        self._text = strings_and_comments.sub(
            lambda match: match[1] or " " + "\n" * match[0].count("\n"), text
        )
        self._position = 0
        self.line = 1
        self._advance_to(0)

    @property
    def is_at_end(self) -> bool:
        return self._position == len(self._text)

    def consume_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume and return a match of `pattern` at the current position, if there is one."""
        match = pattern.match(self._text, self._position)
        if match:
            self._advance_to(match.end())
        return match

    def expect_match(self, pattern: re.Pattern[str], expected: str) -> re.Match[str]:
        """Consume and return a match of `pattern`, or raise `InvalidRequestError` that names `expected`."""
        if match := self.consume_match(pattern):
            return match
        rest_of_line = self._text[self._position : self._position + 200].partition("\n")[0]
        actual = "the file ends" if self.is_at_end else f"found {quote_text(rest_of_line.strip())}"
        raise InvalidRequestError(f"Line {self.line}: expected {expected}, but {actual}.")

    def _advance_to(self, end: int) -> None:
        space = _SPACE.match(self._text, end)
        end = space.end() if space else end
        self.line += self._text.count("\n", self._position, end)
        self._position = end
