"""A small, real inference engine. Start reading at `engine.Engine.step`; docs/engine.md is the map."""
