"""The parts of `kvscope.compare`. docs/compare.md gives the rules."""
