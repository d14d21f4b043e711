"""Names and sentences for an export: what is known to be safe stays, and the rest gets an alias."""

import builtins
import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from kvscope.analysis.words import quoted
from kvscope.log.events import BEFORE_RECORDING, CACHE
from kvscope.trace.known_words import KNOWN_WORDS
from kvscope.trace.private import EXCEPTION, TEXT_WITHHELD
from kvscope.trace.source import PUBLIC_PACKAGES

_WORD = re.compile(r"NaN|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_PLAIN = re.compile(r"[-\w .,:@#+=()\[\]<>']{0,64}", re.ASCII)
_ALIAS = re.compile(r"(request|pool|stream|event|file|name)-[0-9a-f]+")
_PLACE = re.compile(r"(.+):([0-9]{1,5})", re.DOTALL)
_NUMBER = re.compile(r"[-+0-9,]+")
_LINE = re.compile(r"line [0-9]+")  # of a log that gives no source lines
_SAYS_WHERE = re.compile(
    r"\b(block|slot|position|event|step|rank|layer|head|token|dim|by|x)s? ([-+0-9, ]|and )*$"
)
"""What stands before a long number that is a place or a size, and so no token."""
_COUNT = re.compile(r"[0-9]{1,3}(,[0-9]{3})+")
_QUOTED = r'(?P<request>request )?(?P<quoted>"(?:[^"\\]|\\.)*")'
_BARE = r'[^\s"(.,;:)][^\s"(]*?(?=(?:\'s)?[.,;:)]*(?:[\s"(]|$))'  # less the punctuation that follows it
_PUBLIC_FILE = re.compile(rf"({'|'.join(PUBLIC_PACKAGES)})/[a-z0-9_/]{{1,120}}\.py")
_STAND_IN = re.compile(rf"{BEFORE_RECORDING}(#[0-9]+)?")


def is_safe(name: str) -> bool:
    """Whether it is a few known words, with too few digits or lone letters to spell anything."""
    words = _WORD.findall(name) if _PLAIN.fullmatch(name) else [name]
    rest = [word for word in words if word.lower() not in KNOWN_WORDS]
    numbers = [word for word in rest if word.isdigit() and len(word) <= 3]
    letters = [word for word in rest if word.isalpha() and len(word) == 1]
    few = len(words) - len(rest) <= 5 and len("".join(numbers)) <= 4 and len(letters) <= 2
    return few and len(numbers) + len(letters) == len(rest)


class Names:
    """Equal names get equal aliases, and different names different ones.

    Aliases are numbered, or made by `tag` if other exports must agree on them. With `keep`, names stay.
    """

    def __init__(self, tag: Callable[[str], str] | None, keep: bool) -> None:
        self._tag, self._keep = tag, keep
        self._requests: dict[str, str] = {CACHE: CACHE}
        self._new: dict[str, str] = {}
        self._places: dict[str, str] = {}
        self._used: Counter[str] = Counter()

    def request(self, name: str) -> str:
        """A client may have chosen it, so it never stays."""
        if name not in self._requests:
            self._requests[name] = alias = name if _STAND_IN.fullmatch(name) else self._alias(name, "request")
            if not self._keep:  # a sentence cuts a long name short
                self._requests.setdefault(json.loads(quoted(name)), alias)
        return self._requests[name]

    def holder(self, name: str) -> str:
        """A name that may be a request's. Give every request to `request` first."""
        return self._requests.get(name) or self.name(name)

    def name(self, name: str, role: str = "name") -> str:
        if name not in self._new:
            safe = is_safe(name) and not _ALIAS.fullmatch(name)
            self._new[name] = name if safe else self._alias(name, role)
        return self._new[name]

    def place(self, at: str) -> str:
        """A source line. It keeps its folders only within kvscope, vLLM or SGLang."""
        if self._keep:
            return at
        if at not in self._places:
            parts = _PLACE.fullmatch(at)
            file, line = (parts[1], f":{parts[2]}") if parts else (at, "")
            if not (_PUBLIC_FILE.fullmatch(file) or _LINE.fullmatch(at)):
                file = self.name(re.split(r"[/\\]", file)[-1], "file")
            self._places[at] = file + line
        return self._places[at]

    def error(self, message: str) -> str:
        """Only the exception's type, if that is Python's own or safe."""
        kind = found[0] if (found := EXCEPTION.match(message)) else "an error"
        return f"{kind if hasattr(builtins, kind) or is_safe(kind) else 'an error'} {TEXT_WITHHELD}"

    def sentence(self, text: str, bare: dict[str, str] | None = None, public: bool = False) -> str:
        """With aliases for names. `bare` has those of names that stand in it without quotes.

        In a `public` sentence, unknown words stay, unless they are quoted or paths.
        """
        renamed = {name: alias for name, alias in (bare or {}).items() if name != alias}

        def change(match: re.Match[str]) -> str:
            piece = match[0]
            if piece in renamed:
                return renamed[piece]
            if match["quoted"]:
                return self._quoted(match)
            if _NUMBER.fullmatch(piece) and (public or _SAYS_WHERE.search(text, 0, match.start())):
                return piece
            if _PLACE.fullmatch(piece) or "/" in piece or "\\" in piece:
                return self.place(piece)
            return piece if public or _COUNT.fullmatch(piece) else self.name(piece)

        split = sorted((name for name in renamed if not re.fullmatch(_BARE, name)), key=len, reverse=True)
        return re.sub("|".join([*map(re.escape, split), _QUOTED, _BARE]), change, text)

    def _quoted(self, match: re.Match[str]) -> str:
        name = match["quoted"]
        with suppress(ValueError):
            name = json.loads(name)
        if match["request"]:
            return f"request {quoted(self.request(name))}"
        raised = match.string.endswith(("raised ", "later: "), 0, match.start())
        return quoted(self.error(name) if raised else self.holder(name))

    def _alias(self, name: str, role: str) -> str:
        if self._keep:
            return name
        self._used[role] += 1
        return f"{role}-{self._tag(name) if self._tag else self._used[role]}"
