"""Generate readable English of an exact number of words."""

import random

# Each of these lists phrases, separated by "|".
_SUBJECTS = """she|he|they|we|nobody|everyone|somebody|the baker|my neighbour|our teacher|her uncle
|the children|a stranger|two sailors|the night porter|an old gardener|the youngest pupil
|a well-dressed tourist|three tired musicians|the ferry's captain|his older sister|the new mayor
|a friend of mine|the woman next door|one of the guards|most of the passengers"""
_INTRANSITIVE = """waited|laughed|agreed|hesitated|returned|listened|overslept|sang|worked
|fell asleep|gave up|came back|stayed behind|didn't answer|lost the way|stopped to rest"""
_TRANSITIVE = """found|carried|sold|painted|borrowed|hid|repaired|dropped|admired|forgot|measured
|wrapped|looked for|paid for|picked up|couldn't find|asked about|nearly broke|took care of"""
_OBJECTS = """it|them|everything|something|the map|a ladder|the keys|an umbrella|our luggage
|a wooden boat|the kitchen clock|twelve blue plates|a second-hand bicycle|the last lantern
|a basket of pears|the box of letters|an enormous brass telescope|a pair of muddy boots"""
_CIRCUMSTANCES = """yesterday|again|quietly|outside|twice|at dawn|on Tuesday|in 1987|after lunch
|last winter|without complaint|near the harbour|during the storm|behind the station|by mistake
|for no good reason|on the way home|just before the holidays|while the town was asleep"""
_OPENERS = "Later,|Meanwhile,|Luckily,|Of course,|In the end,|Oddly enough,|That evening,|Even so,"
_LINKS = "and|but|because|although|so|while|after|until"
_ONE_WORD_SOURCES = f"{_INTRANSITIVE}|{_CIRCUMSTANCES}"
_FULL_STOPS = ".......!"  # one sentence in eight is an exclamation
_LONGEST_SENTENCE = 18


def generate_text(rng: random.Random, length: int) -> str:
    """Return sentences that have exactly `length` words in all."""
    sentences = []
    remaining = length
    while remaining:
        words = _sentence(rng) if remaining > 1 else _pick(rng, _ONE_WORD_SOURCES)
        left_over = remaining - len(words)
        # Few sentences are as short as one or two words, so such a gap would be hard to fill.
        fits = left_over == 0 or left_over > 2
        if fits and len(words) <= _LONGEST_SENTENCE:
            sentence = " ".join(words)
            sentences.append(sentence[0].upper() + sentence[1:] + rng.choice(_FULL_STOPS))
            remaining = left_over
    return " ".join(sentences)


def _sentence(rng: random.Random) -> list[str]:
    """Return the words of one clause or two, perhaps after an opener."""
    words = []
    if rng.random() < 0.2:
        words += _pick(rng, _OPENERS)
    words += _clause(rng)
    if rng.random() < 0.35:
        words += _pick(rng, _LINKS)
        words += _clause(rng)
    return words


def _clause(rng: random.Random) -> list[str]:
    """Return the words of a subject and a verb, perhaps with an object and a circumstance."""
    words = _pick(rng, _SUBJECTS)
    if rng.random() < 0.35:
        words += _pick(rng, _INTRANSITIVE)
    else:
        words += _pick(rng, _TRANSITIVE)
        words += _pick(rng, _OBJECTS)
    if rng.random() < 0.55:
        words += _pick(rng, _CIRCUMSTANCES)
    return words


def _pick(rng: random.Random, phrases: str) -> list[str]:
    """Return the words of one of the phrases."""
    return rng.choice(phrases.split("|")).split()
