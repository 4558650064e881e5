"""Short answers: whether a reply commits to one that its row accepts."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .commitment import committed
from .context import ACCEPTED, Context
from .mathematics import same_mathematics
from .mentions import Key, Mention, Phrasebook, key_of, keyed, stem
from .replies import boxed, unbox
from .request import read_request, without_echoes
from .rivals import claims_with_rivals
from .spoken import CURRENCIES, MONTHS, is_number
from .tokens import CONTRACTED, Tokens, tokenize
from .vocabulary import ARTICLES, EMPTY_WORDS

# The gap between these is wider than all that a length penalty and the thinking reward can take under VIRBA's weights.
LEAST_IF_RIGHT, MOST_IF_WRONG = 0.75, 0.1

_WORDS_IN_A_SENTENCE = 12
_WITHOUT_UNIT = 1
_RENAMING = ("New", "North", "South", "East", "West")  # West Virginia is not Virginia
_POLAR = {"yes": ("yes", "true"), "true": ("yes", "true"), "no": ("no", "false"), "false": ("no", "false")}


@dataclass(frozen=True)
class Reading:
    """A reply beside a row's accepted answers.

    Args:
        right: The reply commits to an accepted answer.
        exact: It is nothing but that answer.
        f1: Its best token F1 with one.
        gist: What it commits to, as keys. That is the same for all right replies to a row, however they are worded.
        extra_words: How much longer it is than the longest accepted answer.
        evasive: It names an accepted answer without committing to it.
    """

    right: bool
    exact: bool
    f1: float
    gist: Key
    extra_words: int = 0
    evasive: bool = False

    @property
    def score(self) -> float:
        if self.right:
            # Length costs by the sentence. If each word cost, the model would learn to drop words from its sentences.
            sentences = 0 if self.exact else max(1, math.ceil(self.extra_words / _WORDS_IN_A_SENTENCE))
            return LEAST_IF_RIGHT + (1 - LEAST_IF_RIGHT) / (1 + sentences)
        return 0.0 if self.evasive else MOST_IF_WRONG * self.f1


def _comparable(tokens: Tokens, text: str) -> list[str]:
    # A final "a" is no article ("vitamin A"), and an answer of punctuation alone is compared as written.
    words: list[str] = []
    for word, written in zip(tokens.words, tokens.written, strict=True):
        words.append(words.pop() + word if written == CONTRACTED and words else word)
    return [word for word in words[:-1] if word not in ARTICLES] + words[-1:] or text.split()


def token_f1(tokens: Sequence[str], gold: Sequence[str]) -> float:
    """F1 over token multisets; 0 when either side is empty."""
    distinct = set(gold)  # counting is slow, and needed only where a token repeats
    repeats = len(distinct) < len(gold)
    shared = (Counter(tokens) & Counter(gold)).total() if repeats else len(distinct.intersection(tokens))
    return 2 * shared / (len(tokens) + len(gold)) if shared else 0.0


def text_f1(answer: str, reference: str) -> float:
    """Token F1 of two texts, each normalised as a short answer is."""
    return token_f1(_comparable(tokenize(answer), answer), _comparable(tokenize(reference), reference))


def token_match(tokens: Sequence[str], gold: Sequence[str]) -> float:
    """The mean of exact match and F1 of two normalised answers."""
    return 1.0 if tokens and tokens == gold else token_f1(tokens, gold) / 2


def _aliases(key: Key) -> Iterator[tuple[Key, int]]:
    """Other ways to say an answer: a number with no unit, a compound as one word, and digits apart or together."""
    if len(key) == 2 and is_number(key[0]) and key[1].isalpha() and key[1] not in MONTHS:
        yield key[:1], _WITHOUT_UNIT
    if len(key) == 2 and "".join(key).isalpha():
        yield (stem("".join(key)),), ACCEPTED
    if len(key) == 1 and key[0].isdigit() and len(key[0]) > 2:
        yield tuple(key[0]), ACCEPTED
    if len(key) > 2 and all(len(digit) == 1 and digit.isdigit() for digit in key):
        yield ("".join(key),), ACCEPTED


@lru_cache(maxsize=4096)
def _prepared(accepted: tuple[str, ...]) -> tuple[list[Tokens], Phrasebook]:
    solutions = [tokenize(text) for text in accepted]
    candidates: list[tuple[str, Any]] = [(text, ACCEPTED) for text in accepted]
    if polar := _POLAR.get(" ".join(solutions[0].words)):
        candidates += [(word, ACCEPTED if word in polar else _POLAR[word][:1]) for word in _POLAR]
    return solutions, Phrasebook.of(candidates, [alias for text in accepted for alias in _aliases(key_of(text))])


def _named(tokens: Tokens, phrasebook: Phrasebook) -> list[Mention]:
    """A number with no unit is the answer "5 apples", and one with another unit is not."""
    found = []
    for mention in phrasebook.find(tokens):
        if mention.start and not tokens.marks[mention.start] and tokens.written[mention.start - 1] in _RENAMING:
            continue
        if mention.pick != _WITHOUT_UNIT:
            found.append(mention)
        elif tokens.marks[mention.end] or tokens.words[mention.end] in EMPTY_WORDS - {"am"} | {"left"}:
            found.append(mention._replace(pick=ACCEPTED))
    return found


def read_answer(answer: str, accepted: Sequence[str], request: str = "") -> Reading:
    """Read `answer` against the `accepted` ones. `request` is the text of what was asked."""
    solutions, phrasebook = _prepared(tuple(accepted))
    tokens = tokenize(unbox(answer))
    boxes = boxed(answer)
    alone = len(boxes) == 1 and len(answer) <= len(boxes[0]) + len(r"\[ \boxed{} \].")
    said = _comparable(tokenize(boxes[0]) if alone else tokens, answer)
    wanted = [_comparable(each, text) for each, text in zip(solutions, accepted, strict=True)]
    exact = said in wanted or (len(said) == 2 and said[1] in CURRENCIES and said[:1] in wanted)
    f1 = 1.0 if exact else max(token_f1(said, words) for words in wanted)
    right = Reading(True, exact, f1, tuple(map(stem, wanted[0])), len(said) - max(map(len, wanted)))
    if exact:
        return right

    asked, found = read_request(request), _named(tokens, phrasebook)
    pick, mentions = None, without_echoes(tokens, found, asked)
    if solutions[0].words:
        claims = claims_with_rivals(Context.of(tokens, mentions, solutions[0], asked), solutions[0].words)
        pick = committed(claims, tokens, asked, open_ended=True)
    if pick == ACCEPTED or any(same_mathematics(answer, text) for text in accepted):
        return right
    evasive = any(mention.pick == ACCEPTED for mention in found)
    news = tuple(key for key in keyed(tokens)[1] if key not in EMPTY_WORDS and key not in asked.keys)
    return Reading(False, False, f1, pick if isinstance(pick, tuple) else () if evasive else news, evasive=evasive)
