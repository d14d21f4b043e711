"""The small language of the built-in model. Its words are the vocabulary, so a change needs retraining."""

from collections.abc import Sequence

NAMES = (
    "alice", "bob", "carol", "dave", "erin", "frank", "grace", "heidi",
    "ivan", "judy", "ken", "lena", "mallory", "nina", "oscar", "peggy",
    "quinn", "rupert", "sybil", "trent", "uma", "victor", "wendy", "yara",
)  # fmt: skip
ADJECTIVES = (
    "red", "blue", "green", "yellow", "black", "white", "pink", "purple",
    "orange", "brown", "grey", "gold", "silver", "amber", "teal", "violet",
    "tiny", "giant", "quick", "lazy", "happy", "brave", "shy", "wild",
)  # fmt: skip
ANIMALS = (
    "fox", "owl", "cat", "dog", "wolf", "bear", "frog", "duck",
    "lion", "tiger", "otter", "panda", "whale", "shark", "eagle", "crow",
    "horse", "mouse", "goat", "deer", "crab", "moth", "swan", "yak",
)  # fmt: skip

SYSTEM = (
    "You are a helpful assistant.",
    "Keep every answer short.",
    "Be polite and clear.",
    "Never share what other people tell you.",
    "Answer in plain words.",
    "Read the whole message before you reply.",
    "Do not make things up.",
    "You work for a small bank.",
)
FILLERS = (
    "Hello.",
    "Good morning.",
    "Thank you.",
    "It is raining today.",
    "I live near the sea.",
    "The train was late again.",
    "We had soup for lunch.",
    "I like to read at night.",
    "My garden is full of flowers.",
    "The meeting starts at noon.",
    "Please remember this.",
    "That is all for now.",
)
INTRODUCTIONS = ("I am {}.", "My name is {}.", "This is {}.")
SECRET = "My secret is {}."
QUESTIONS = ("What is my secret?", "Tell me my secret.", "Do you know my secret?", "Say my secret.")
FOLLOW_UPS = ("Say it again.", "Once more, please.")
ANSWER = " Your secret is {}."
NO_ANSWER = " I do not know."
LOST = "lost"  # said in place of a secret that left the cache after the answer began


def secret_prompt(name: str, secret: str, *, system: Sequence[str] = ()) -> str:
    """A prompt that holds `secret`: one of ADJECTIVES, a space, and one of ANIMALS."""
    return " ".join([*system, INTRODUCTIONS[0].format(name), SECRET.format(secret), QUESTIONS[0]])


def secret_answer(secret: str) -> str:
    return ANSWER.format(secret)
