"""Small random changes to training texts. An augmenter is a function `(text, rng) -> text`."""

import random
import re
import string
from collections.abc import Callable
from typing import Any

from hydratune.config.composition import instantiate
from hydratune.data.examples import Example
from hydratune.errors import UserError

type Augmenter = Callable[[str, random.Random], str]

TEXT_SHARE = 0.25  # of texts that each built-in augmenter touches
WORD_SHARE = 0.1  # of a touched text's words that change; at least one does


def _some(places: list[int], rng: random.Random) -> list[int]:
    return rng.sample(places, max(1, round(WORD_SHARE * len(places)))) if places else []


def chars(text: str, rng: random.Random) -> str:
    """Typing slips inside words: a letter lost, doubled, replaced, or swapped with the next."""
    words = text.split(" ")
    for place in _some([place for place, word in enumerate(words) if len(word) > 3], rng):
        word = words[place]
        at = rng.randrange(1, len(word) - 1)
        this, following = word[at], word[at + 1]
        other = rng.choice(string.ascii_lowercase if this.isascii() else word)
        slip = rng.choice([following, this * 2 + following, other + following, following + this])
        words[place] = word[:at] + slip + word[at + 2 :]
    return " ".join(words)


def word_drop(text: str, rng: random.Random) -> str:
    words = text.split()
    if len(words) < 3:  # half of a two-word name is another name
        return text
    dropped = set(_some(list(range(len(words))), rng))
    return " ".join(word for place, word in enumerate(words) if place not in dropped)


def word_swap(text: str, rng: random.Random) -> str:
    words = text.split()
    for place in _some(list(range(len(words) - 1)), rng):
        words[place], words[place + 1] = words[place + 1], words[place]
    return " ".join(words)


def case(text: str, rng: random.Random) -> str:
    return rng.choice([str.lower, str.upper, str.title])(text)


def punctuation(text: str, rng: random.Random) -> str:
    """Punctuation removed or turned into spaces; where there is none, a mark added at the end."""
    stripped = re.sub(r"[^\w\s]|_", rng.choice(["", " "]), text)
    return stripped if stripped != text else text + rng.choice(".,!?")


BUILT_IN = {augmenter.__name__: augmenter for augmenter in (chars, word_drop, word_swap, case, punctuation)}


def build_augmenters(entries: list[Any]) -> list[Augmenter]:
    def sometimes(augmenter: Augmenter) -> Augmenter:
        return lambda text, rng: augmenter(text, rng) if rng.random() < TEXT_SHARE else text

    return [
        sometimes(BUILT_IN[entry]) if isinstance(entry, str) else instantiate("data.augment", entry)
        for entry in entries
    ]


def augment(example: Example, augmenters: list[Augmenter], rng: random.Random) -> Example:
    """Change the first text only: an answer is a target, and a pair's label rests on both sides."""
    text = example.text
    for augmenter in augmenters:
        changed = augmenter(text, rng)
        if not isinstance(changed, str):
            raise UserError(f"data.augment: an augmenter must return text, and one returned {changed!r:.60}.")
        text = changed if changed.strip() else text
    return example._replace(text=text)
