"""What a student is told about a prediction or an exercise."""

from dataclasses import dataclass
from html import escape

# Translucent, so that they suit a light theme and a dark one.
_TONES = {True: ("✓", "#2ea043"), False: ("✗", "#e08a00"), None: ("?", "#808a99")}
_PRE = "white-space:pre-wrap;word-break:normal;font:12px/1.4 monospace;margin:6px 0;padding:0;background:none"


@dataclass(frozen=True, repr=False)
class Verdict:
    passed: bool | None
    """None if there was nothing to judge."""
    headline: str
    advice: str = ""
    evidence: str = ""
    """Preformatted: a finding, or what the student's code printed."""
    footer: str = ""
    answer: str = ""
    """Folded away, so that running every cell spoils nothing."""

    def __bool__(self) -> bool:
        return bool(self.passed)

    def __repr__(self) -> str:
        headline = f"{_TONES[self.passed][0]} {self.headline}"
        return "\n".join(filter(None, (headline, self.advice, self.evidence, self.footer)))

    def _repr_html_(self) -> str:
        sign, colour = _TONES[self.passed]
        parts = {
            f"<b>{sign} {{}}</b>": self.headline,
            '<div style="margin-top:4px">{}</div>': self.advice,
            f'<pre style="{_PRE}">{{}}</pre>': self.evidence,
            '<div style="margin-top:4px;font-size:12px;opacity:.8">{}</div>': self.footer,
            "<details><summary>Show the answer</summary>{}</details>": self.answer,
        }
        body = "".join(form.format(escape(text)) for form, text in parts.items() if text)
        style = f"border-left:4px solid {colour};background:{colour}1f;padding:8px 12px;line-height:1.45"
        # The other classes keep MathJax from reading dollar signs as mathematics.
        return f'<div class="workshop-verdict tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'
