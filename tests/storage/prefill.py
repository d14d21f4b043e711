"""A prefill process. For each line of options it answers with tickets, and lives until the next line."""

import json
import sys

import kvscope

while line := sys.stdin.readline():
    job = json.loads(line)
    with kvscope.Engine(**job["engine"]) as engine:
        tickets = engine.hand_off(job["prompts"], max_tokens=job["max_tokens"])
        print(json.dumps([ticket.to_json() for ticket in tickets]), flush=True)
        sys.stdin.readline()  # with Mooncake, the values are in this process's memory
    engine.trace.save(job["trace"])
    print("saved", flush=True)
