"""From a suspicion to its cause: hunting for a bug, comparing two runs, and exporting one."""
