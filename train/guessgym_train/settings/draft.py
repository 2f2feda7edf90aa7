"""The settings while they are being chosen."""

from collections.abc import Mapping
from typing import Any

from guessgym_train.settings.config import DEFAULTS
from guessgym_train.settings.request import Choice, Request


class Draft:
    """Each source writes its values here. A later one wins, and the user wins over all."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.choices: dict[str, Choice] = dict(request.chosen)

    def __getitem__(self, name: str) -> Any:
        """Return the setting's value so far."""
        if name in self.choices:
            return self.choices[name].value
        return DEFAULTS[name]

    def choose(self, values: Mapping[str, Any], because: str) -> None:
        """Set those of the values that the user has not chosen."""
        for name, value in values.items():
            if name not in self._request.chosen:
                self.choices[name] = Choice(value, because)

    def fill(self, values: Mapping[str, Any], because: str) -> None:
        """Set those of the values that neither the user nor a preset has chosen."""
        left_open = {name: value for name, value in values.items() if name not in self._request}
        self.choose(left_open, because)

    def overrule(self, values: Mapping[str, Any], because: str) -> None:
        """Set the values even against the user, where no others can work."""
        for name, value in values.items():
            if self[name] != value:
                self.choices[name] = Choice(value, because)

    def respell(self, name: str, value: Any) -> None:
        """Write a value in another form, such as an absolute path, and keep its source."""
        if name in self.choices:
            self.choices[name] = self.choices[name]._replace(value=value)
