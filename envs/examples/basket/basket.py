"""A shopping basket as tools with state. The reward is what the basket holds in the end.

Its requests and demos are model-labelled.
"""


class Basket:
    """Each episode has a basket to itself, which starts as the row's `start`."""

    def reset(self, start: list[str], wanted: list[str], **_: object) -> str:
        """Fill the basket, and return the text that is added to the prompt."""
        self._items = list(start)
        self._wanted = wanted
        return f"\nBasket: {self._contents()}"

    def add(self, item: str) -> str:
        """Put an item into the basket.

        Args:
            item: Its name, such as tea.
        """
        self._items.append(item)
        return self._contents()

    def remove(self, item: str) -> str:
        """Take an item out of the basket.

        Args:
            item: Its name, such as tea.
        """
        if item not in self._items:
            raise ValueError(f"the basket has no {item}")
        self._items.remove(item)
        return self._contents()

    def get_reward(self) -> float:
        """Return 1 if the basket holds what the customer wanted, and else 0."""
        return float(sorted(self._items) == sorted(self._wanted))

    def _contents(self) -> str:
        return ", ".join(self._items) or "empty"
