"""Names and sentences for an export: what is known to be safe stays, and the rest gets an alias."""

import builtins
import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import kvscope
from kvscope.analysis.words import quoted
from kvscope.log.events import CACHE
from kvscope.trace.known_words import KNOWN_WORDS
from kvscope.trace.private import EXCEPTION, TEXT_WITHHELD

_WORD = re.compile(r"NaN|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_PLAIN = re.compile(r"[-\w .,:@#+=()\[\]<>']{0,64}", re.ASCII)
_ALIAS = re.compile(r"(request|pool|stream|event|file|name)-[0-9a-f]+")
_PLACE = re.compile(r"(.+):([0-9]{1,5})", re.DOTALL)
_NUMBERS = re.compile(r"[-+0-9,]*|line [0-9]+")
_SAYS_WHERE = re.compile(r"\b(block|slot|position|event|step|layer|token|by|x)s? ([-+0-9, ]|and )*$")
"""What stands before a long number that is a place or a size, and so no token."""
_COUNT = re.compile(r"[0-9]{1,3}(,[0-9]{3})+")
_QUOTED = r'(?P<request>request )?(?P<quoted>"(?:[^"\\]|\\.)*")'
_BARE = r'[^\s"(.,;:)][^\s"(]*?(?=(?:\'s)?[.,;:)]*(?:[\s"(]|$))'  # less the punctuation that follows it
_PACKAGE = Path(kvscope.__file__).parent


def is_safe(name: str) -> bool:
    """Whether it has only known words, and too few numbers or lone letters to spell anything."""
    if not _PLAIN.fullmatch(name):
        return False
    rest = [word for word in _WORD.findall(name) if word.lower() not in KNOWN_WORDS]
    numbers = [word for word in rest if word.isdigit() and len(word) <= 4]
    letters = [word for word in rest if word.isalpha() and len(word) == 1]
    return len(numbers) + len(letters) == len(rest) and len(numbers) <= 3 and len(letters) <= 2


class Names:
    """Equal names get equal aliases, and different names different ones.

    Aliases are numbered, or made by `tag` if other exports must agree on them. With `keep`, names stay.
    """

    def __init__(self, tag: Callable[[str], str] | None, keep: bool) -> None:
        self._tag, self._keep = tag, keep
        self._new: dict[str, str] = {CACHE: CACHE}
        self._places: dict[str, str] = {}
        self._used: Counter[str] = Counter()
        self._spaced: list[str] = []  # findings name pools and streams without quotes

    def request(self, name: str) -> str:
        """A client may have chosen it, so it never stays. Call this before `name` meets it as a holder."""
        if name not in self._new:
            self._new[name] = self._alias(name, "request")
        return self._new[name]

    def name(self, name: str, role: str = "name") -> str:
        if name not in self._new:
            safe = is_safe(name) and not _ALIAS.fullmatch(name)
            self._new[name] = name if safe else self._alias(name, role)
            if not safe and role in ("pool", "stream") and not re.fullmatch(_BARE, name):
                self._spaced.append(name)
        return self._new[name]

    def place(self, at: str) -> str:
        """A source line. It keeps its folders only if they are kvscope's own."""
        if at not in self._places:
            parts = _PLACE.fullmatch(at)
            file, line = (parts[1], f":{parts[2]}") if parts else (at, "")
            own = re.fullmatch(r"kvscope/([a-z_/]{1,80}\.py)", file)
            if not (own and (_PACKAGE / own[1].lstrip("/")).is_file()) and not _NUMBERS.fullmatch(at):
                file = self._word(re.split(r"[/\\]", file)[-1], "file")
            self._places[at] = file + line
        return self._places[at]

    def error(self, message: str) -> str:
        """Only the exception's type, if that is Python's own or safe."""
        kind = found[0] if (found := EXCEPTION.match(message)) else "an error"
        return f"{kind if hasattr(builtins, kind) or is_safe(kind) else 'an error'} {TEXT_WITHHELD}"

    def sentence(self, text: str, public: bool = False) -> str:
        """With aliases for names. In a `public` one, unknown words stay, unless they are quoted or paths."""

        def change(match: re.Match[str]) -> str:
            if match["quoted"]:
                return self._quoted(match)
            piece = match[0]
            if _NUMBERS.fullmatch(piece) and (public or _SAYS_WHERE.search(text, 0, match.start())):
                return piece
            if _COUNT.fullmatch(piece):
                return piece
            if piece not in self._spaced and (_PLACE.fullmatch(piece) or "/" in piece or "\\" in piece):
                return self.place(piece)
            return piece if public else self._word(piece, "name")

        spaced = map(re.escape, sorted(self._spaced, key=len, reverse=True))
        return re.sub("|".join([*spaced, _QUOTED, _BARE]), change, text)

    def _quoted(self, match: re.Match[str]) -> str:
        name = match["quoted"]
        with suppress(ValueError):
            name = json.loads(name)
        if match["request"]:
            return f"request {quoted(self.request(name))}"
        raised = match.string.endswith(("raised ", "later: "), 0, match.start())
        return quoted(self.error(name) if raised else self.name(name))

    def _word(self, word: str, role: str) -> str:
        """A request may be named "a", and that must not change every "a" of a sentence."""
        return word if is_safe(word) else self.name(word, role)

    def _alias(self, name: str, role: str) -> str:
        if self._keep:
            return name
        self._used[role] += 1
        return f"{role}-{self._tag(name) if self._tag else self._used[role]}"
