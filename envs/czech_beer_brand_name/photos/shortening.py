"""Have a model shorten a description, and remember each text that was paid for."""

from czech_beer_brand_name.mentions import says_something
from czech_beer_brand_name.photos.outcome import Masker, Outcome
from czech_beer_brand_name.photos.vision import plain_text
from guessgym.clients.api import CallError, Chat
from guessgym.files import Journal

WORD_TARGETS = {"description_short": 20, "description_brief": 10, "description_minimal": 4}
_REQUEST = (
    "Rewrite this description of a beer bottle in at most {words} words. Keep what would best tell "
    "it from other bottles. Name no brand, and reply with the new description only.\n\n{text}"
)


class Shortener:
    """Writes one level from the level above it. Each text goes to `journal` as it comes."""

    def __init__(
        self,
        chat: Chat,
        max_tokens: int,
        attempts: int,
        masker: Masker,
        journal: Journal,
        outcome: Outcome,
    ) -> None:
        self.model = chat.model
        self._chat = chat
        self._max_tokens = max_tokens
        self._attempts = attempts
        self._masker = masker
        self._journal = journal
        self._outcome = outcome
        self._paid_for = {
            (reply["brand"], reply["column"], reply["longer"]): reply["text"]
            for reply in journal.read()
            if reply.get("model", self.model) == self.model
        }

    async def shorten(self, brand: str, column: str, longer: str, fewest_words: int) -> str:
        """Return a text for `column` that is shorter than `longer`, or raise `CallError`."""
        key = (brand, column, longer)
        if key not in self._paid_for:
            text = await self._ask(brand, column, longer, fewest_words)
            reply = {"brand": brand, "column": column, "longer": longer, "text": text}
            self._journal.append({**reply, "model": self.model})
            self._paid_for[key] = text
        return self._paid_for[key]

    async def _ask(self, brand: str, column: str, longer: str, fewest_words: int) -> str:
        longer_words = len(longer.split())
        if longer_words <= fewest_words:
            raise CallError(f"{longer!r} is too short to give a {column}; lengthen or remove it")
        target = min(WORD_TARGETS[column], longer_words * 2 // 3)
        target = max(target, fewest_words)

        def is_usable(text: str) -> bool:
            fits = fewest_words <= len(text.split()) <= 2 * target
            return fits and is_shorter(text, longer) and says_something(text)

        request = [{"role": "user", "content": _REQUEST.format(words=target, text=longer)}]
        for attempt in range(self._attempts):
            temperature = 0.7 if attempt else 0.0
            completion = await self._chat.complete(request, self._max_tokens, temperature)
            text = self._masker.mask(plain_text(completion).strip('"“” '), brand)
            if is_usable(text):
                return text

        # The model did not manage it, so cut its last reply short, or else the longer text.
        for source in (text, longer):
            for word_count in range(target, 0, -1):
                beginning = " ".join(source.split()[:word_count]).rstrip(",;:")
                if is_usable(beginning):
                    self._outcome.cut += 1
                    return beginning
        raise CallError(f"the model gave no {column} shorter than {longer!r}")


def is_shorter(text: str, longer: str) -> bool:
    """Say whether `text` has some words, and has fewer words and characters than `longer`."""
    return 0 < len(text.split()) < len(longer.split()) and len(text) < len(longer)
