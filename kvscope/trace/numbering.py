"""Which rank each log of a merge is, and whether the logs can be compared at all."""

import os
import re
from collections.abc import Sequence

from kvscope.analysis.words import numbered, quoted
from kvscope.log.chunks import TraceError
from kvscope.log.files import StrPath
from kvscope.trace.survey import Survey
from kvscope.trace.trace import Trace


def number_ranks(sources: Sequence[Trace | StrPath], surveys: Sequence[Survey]) -> list[int]:
    """A wrong number would set a rank against another's group, and show a divergence that is not there."""
    names = [f"log {n}" if isinstance(log, Trace) else os.fspath(log) for n, log in enumerate(sources)]
    for name, survey in zip(names, surveys, strict=True):
        if len(survey.ranks) > 1:
            raise TraceError(f"{name} holds {len(survey.ranks)} ranks; merge takes one log for each")
    own = [min(survey.ranks, default=0) for survey in surveys]
    if len(set(own)) == len(own):
        return own
    ranks = list(range(len(own)))
    if numbers := _numbers_in(names):
        places = {number: place for place, number in enumerate(sorted(numbers))}
        ranks = [places[number] for number in numbers]
        if _stranger(ranks, surveys) and not _stranger(numbers, surveys):
            ranks = numbers
    if stranger := _stranger(ranks, surveys):
        place, group = stranger
        members = numbered("rank", sorted(surveys[place].groups[group]))
        raise TraceError(
            f"{names[place]} would be rank {ranks[place]}, but it decides in group {quoted(group)}, which "
            f"has {members}. Give one log for each rank: in order, or with `rank` on their lines"
        )
    return ranks


def check_keys(surveys: Sequence[Survey], share_storage: bool) -> None:
    """Under two keys, equal tokens and decisions would look different."""
    deciding = sum(bool(survey.groups or survey.decides) for survey in surveys)
    if len({survey.key for survey in surveys}) > 1 and (share_storage or deciding > 1):
        raise TraceError(
            "these logs were not made private with one key, so their ranks cannot be compared. "
            "Export them in one command, or give each export or recording the same --key"
        )


def _numbers_in(names: list[str]) -> list[int] | None:
    """The one number in which all names differ, as in rank2.jsonl and rank10.jsonl."""
    pieces = [re.split(r"(\d{1,9})", name) for name in names]
    if len({tuple(piece[::2]) for piece in pieces}) > 1:
        return None
    columns = [list(map(int, column)) for column in zip(*(piece[1::2] for piece in pieces), strict=True)]
    varying = [column for column in columns if len(set(column)) > 1]
    return varying[0] if len(varying) == 1 and len(set(varying[0])) == len(names) else None


def _stranger(ranks: list[int], surveys: Sequence[Survey]) -> tuple[int, str] | None:
    """A log that decides in a group that does not list it, and that group."""
    for place, (rank, survey) in enumerate(zip(ranks, surveys, strict=True)):
        for group in sorted(survey.decides & survey.groups.keys()):
            if rank not in survey.groups[group]:
                return place, group
    return None
