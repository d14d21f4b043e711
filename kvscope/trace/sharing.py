"""A copy of a trace that is fit to share: no prompts, and nothing else that a user or a client chose.

Every field of the vocabulary is classified here. One that is not cannot be exported.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kvscope.layouts import Layout
from kvscope.log import events as ev
from kvscope.log.findings import Finding, Site, rewritten
from kvscope.log.store import EventLog
from kvscope.trace.names import Names, is_safe
from kvscope.trace.private import WITHHELD, Key, Labeller
from kvscope.trace.trace import Trace

_CLASSES = {
    # Sizes, places, counts and flags. Checks cannot do without them.
    "kept": "rank ranks step block blocks block_size layers heads src_heads dst_heads sink ndim width dims "
    "slots src_slots dst_slots start length offset count copies partial_tokens dropped unchecked_hit_tokens "
    "log_version public filled numbered inferred anonymous staged poll lossy",
    # The Labeller has replaced or emptied these.
    "labelled": "tokens texts logits spans digests node nodes parent partial key",
    "request": "request by",
    "holder": "holder",
    "pool": "pool src dst",
    "stream": "stream",
    "streams": "ordered",
    "event": "event",
    "name": "group what reason tier source clock digest",
    "keys": "identity options hits decided",
    "identifier": "id of launch row",
    "time": "t end timing.start",
    "place": "at",
    "layout": "layout src_layout dst_layout",
    "keyed": "machine",
    "settings": "settings",
    "value": "value",
    "error": "message",
    "kinds": "cut.findings covered",
    "findings": "checked.findings",
    "emptied": "history",  # a hash of values that are now keyed
}
FIELDS = {field: kind for kind, fields in _CLASSES.items() for field in fields.split()}
"""How each field is exported, by "op.field" or else by its name alone."""

_SMALL = 10_000
_NODE = re.compile(r'(?<=node )("(?:[^"\\]|\\.)*"|\S+)(?= (leaves|in|from) )')


def classes(kind: type[ev.Event]) -> dict[str, str]:
    op = kind.__struct_config__.tag
    return {field: FIELDS.get(f"{op}.{field}") or FIELDS[field] for field in kind.__struct_fields__}


class Sharer:
    """Makes the copy, in which each event keeps its index. With `names`, only prompts are hidden."""

    def __init__(self, key: Key = None, names: bool = False) -> None:
        self.labeller = Labeller(key)
        self.names = Names(None if key is None else self.labeller.tag, keep=names)
        self._identifiers: dict[ev.Name, int] = {}
        self._origin: float | None = None
        self._changes = {kind: self._plan(kind) for kind in ev.OPS.values()}

    def copy(self, trace: Trace) -> Trace:
        log, shared = trace.log, EventLog()
        ranks, keyed, dropped = set(), False, 0
        for event in log:
            ranks.add(event.rank)
            if isinstance(event, ev.Request):
                self.names.request(event.request)
            elif isinstance(event, ev.Checked):
                ranks.update(event.ranks)
                dropped = max(dropped, event.dropped)
            keyed = keyed or isinstance(event, ev.Config | ev.Pool)
        for event in log:
            shared.append(self._hide(event))

        last: dict[str, Any] = {"rank": log[-1].rank, "step": log[-1].step}
        if not keyed:  # `merge` and `compare` must be able to tell which logs share a key
            shared.append(self._hide(ev.Config("log", **last)))
        # Keyed digests and values say less than the real ones, so the findings are those of the original.
        report = trace.check()
        if findings := [*report.findings, *rewritten(report.ignored, lambda one: replace(one, ignored=True))]:
            unchecked = report.summary["unchecked_hit_tokens"]
            shared.append(
                self._hide(ev.Checked(findings, sorted(ranks), report.covered, unchecked, dropped, **last))
            )
        shared.notes += [self.names.sentence(note, public=True) for note in log.notes]
        shared.remarks += [self.names.sentence(remark, public=True) for remark in log.remarks]
        return Trace(shared)

    def _plan(self, kind: type[ev.Event]) -> list[tuple[str, Callable[[Any], Any]]]:
        name = self.names.name
        changes: dict[str, Callable[[Any], Any]] = {
            "request": self.names.request,
            "holder": self.names.holder,
            "pool": lambda pool: name(pool, "pool"),
            "stream": lambda stream: name(stream, "stream"),
            "streams": lambda streams: [name(stream, "stream") for stream in streams],
            "event": lambda event: name(event, "event"),
            "name": name,
            "keys": lambda values: {name(key): value for key, value in values.items()},
            "identifier": self._identifier,
            "time": self._time,
            "place": self.names.place,
            "layout": self._layout,
            "keyed": self.labeller.keyed,
            "settings": self._settings,
            "error": self.names.error,
            "kinds": lambda kinds: [kind for kind in kinds if is_safe(kind)],
            "findings": lambda findings: rewritten(findings, self._finding),
            "emptied": lambda _: {},
        }
        return [
            (field, changes[how])
            for field, how in classes(kind).items()
            if how not in ("kept", "labelled", "value")
        ]

    def _hide(self, original: ev.Event) -> ev.Event:
        event = replace(original)
        self.labeller.hide([event])
        if isinstance(event, ev.Note | ev.Decide):
            event.value = self._value(event)
        for field, change in self._changes[type(event)]:
            if (value := getattr(event, field)) is not None:
                setattr(event, field, change(value))
        return event

    def _identifier(self, name: ev.Name) -> int:
        if isinstance(name, int) and 0 <= name < _SMALL:
            return name
        return self._identifiers.setdefault(name, _SMALL + len(self._identifiers))

    def _time(self, seconds: float) -> float:
        """From the first one on, so that no date shows."""
        self._origin = seconds if self._origin is None else self._origin
        return min(max(seconds - self._origin, -1e20), 1e20)

    def _layout(self, layout: Layout | str) -> Layout | str:
        name = self.names.name
        if isinstance(layout, str):
            return name(layout)
        axes = [
            replace(axis, name=name(axis.name), part=axis.part and name(axis.part)) for axis in layout.axes
        ]
        return replace(layout, name=name(layout.name), dtype=name(layout.dtype), axes=tuple(axes))

    def _settings(self, settings: dict[str, Any]) -> Any:
        """Even public ones hold paths and models' names. Keyed, they still tell `compare` if they differ."""
        return self._plain(settings, lambda text: text if is_safe(text) else self.labeller.keyed(text))

    def _value(self, event: ev.Note | ev.Decide) -> Any:
        value = event.value
        if not event.public:  # the Labeller has dealt with it
            return value
        if event.what in (ev.UNOBSERVED, ev.INCOMPLETE):
            return self.names.sentence(str(value), public=True)
        return self._plain(value, self.names.holder)

    def _plain(self, value: Any, text: Callable[[str], str]) -> Any:
        if isinstance(value, dict):
            return {self.names.name(key): self._plain(item, text) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item, text) for item in value]
        return text(value) if isinstance(value, str) else value

    def _finding(self, finding: Finding) -> Finding:
        names = self.names
        request = finding.request and names.request(finding.request)
        bare = {site.stream: names.name(site.stream, "stream") for site in finding.sites if site.stream}
        bare |= {finding.pool: names.name(finding.pool, "pool")} if finding.pool else {}
        private = [site.text for site in finding.sites if not site.public]

        def hide(text: str) -> str:
            """Besides names, a finding may quote a decision's value or a node, and those may be tokens."""
            for whole in private:
                text = text.replace(whole, f"{whole.partition(' = ')[0]} = {WITHHELD}")
            return names.sentence(_NODE.sub(WITHHELD, text), bare)

        def hide_site(site: Site) -> Site:
            stream, at = site.stream and bare[site.stream], site.at and names.place(site.at)
            return replace(site, role=hide(site.role), stream=stream, text=hide(site.text), at=at)

        return replace(
            finding,
            request=request,
            pool=finding.pool and bare[finding.pool],
            sites=list(map(hide_site, finding.sites)),
            message=hide(finding.message),
            details=list(map(hide, finding.details)),
            cause_id=finding.cause_id and self.labeller.tag(finding.cause_id),
        )
