"""Readable English of an exact number of words."""

import random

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
_LONGEST_SENTENCE = 18


def _pick(rng: random.Random, phrases: str) -> list[str]:
    return rng.choice(phrases.split("|")).split()


def _clause(rng: random.Random) -> list[str]:
    words = _pick(rng, _SUBJECTS)
    if rng.random() < 0.35:
        words += _pick(rng, _INTRANSITIVE)
    else:
        words += _pick(rng, _TRANSITIVE) + _pick(rng, _OBJECTS)
    return words + (_pick(rng, _CIRCUMSTANCES) if rng.random() < 0.55 else [])


def _sentence(rng: random.Random) -> list[str]:
    words = (_pick(rng, _OPENERS) if rng.random() < 0.2 else []) + _clause(rng)
    return words + (_pick(rng, _LINKS) + _clause(rng) if rng.random() < 0.35 else [])


def generate_text(rng: random.Random, length: int) -> str:
    sentences = []
    while length:
        words = _sentence(rng) if length > 1 else _pick(rng, _INTRANSITIVE + "|" + _CIRCUMSTANCES)
        left = length - len(words)
        if len(words) <= _LONGEST_SENTENCE and (left == 0 or left > 2):
            sentence = " ".join(words)
            sentences.append(sentence[0].upper() + sentence[1:] + rng.choice(".......!"))
            length = left
    return " ".join(sentences)
