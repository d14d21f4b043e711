"""The event vocabulary, and the forms in which events are stored."""
