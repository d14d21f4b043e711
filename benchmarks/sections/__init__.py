"""One module a section. Each has `measure(run)`, and runs in a process of its own."""
