"""What the storage tests share."""

import threading

from engine.audit import check_reply

import kvscope
from kvscope.engine.models import secret_prompt

ALICE = secret_prompt("alice", "red fox")  # 15 tokens, so three blocks of 4 can be fetched
BOB = secret_prompt("bob", "blue owl", system=["Be polite and clear."])


def make(storage, model=None, **options):
    return kvscope.Engine(model, **{"device": "cpu", "block_size": 4, "storage": storage, **options})


def ask(storage, prompt=ALICE, identity=None, **options):
    """One request on a new engine, whose reply must be right and whose trace must be clean."""
    with make(storage, **options) as engine:
        (request,) = engine.generate(prompt, identity=identity)
    check_run(engine, [request])
    return engine, request


def check_run(engine, requests):
    for request in requests:
        check_reply(request, engine.model.stop_tokens)
    assert engine.trace.findings == []


def check_joined(trace):
    """In a merged trace, every entry that was read has been followed back to its first write."""
    report = trace.check()
    assert report.findings == []
    assert not list(trace.events("adopt"))
    assert not [line for line in report.not_observed if line.startswith(("No digests", "Not compared"))]


def notes(engine, *whats):
    return [event.value for _, event in engine.trace.events("note") if event.what in whats]


def ends(engine):
    """Why each prefetch ended."""
    return [note["end"] for note in notes(engine, "prefetch")]


def failed_puts(engine):
    return sum(note["failed"] for note in notes(engine, "writes", "flush"))


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "kvscope-storage"}
