"""The shop's pages as text. A page is a value, and each of its links holds the next page."""

import dataclasses

from mage_jax.games.protocol import plain
from mage_jax.games.webshop.catalogue import Product

_PER_PAGE = 10
_MAX_DETAIL_CHARACTERS = 4000

_NEW_SEARCH = "back to search"
_BUTTONS = ("description", "features", "buy now", "back to results", _NEW_SEARCH)


@dataclasses.dataclass(frozen=True, slots=True)
class Link:
    """Where a click leads, and how the episode's events record it."""

    page: "Page"
    event: str


class Page:
    def text(self) -> str:
        """Shows each link's label in square brackets."""
        return ""

    def links(self) -> dict[str, Link]:
        """By label, in lower case."""
        return {}


@dataclasses.dataclass(frozen=True, slots=True)
class Home(Page):
    def text(self) -> str:
        return "The search page."


_TO_HOME = Link(Home(), "You go back to the search page.")


@dataclasses.dataclass(frozen=True, slots=True)
class Results(Page):
    hits: tuple[Product, ...]
    number: int = 1

    def text(self) -> str:
        lines = [f"Results, page {self.number} of {self._last_number()}."]
        lines += [f"[{hit.asin.lower()}] {hit.title}, {hit.price_tag}" for hit in self._shown()]
        return "\n".join([*lines, _bracketed(*self._navigation())])

    def links(self) -> dict[str, Link]:
        return {
            hit.asin.lower(): Link(
                Item(self, hit), f"You open {hit.asin.lower()}: {hit.title}, {hit.price_tag}."
            )
            for hit in self._shown()
        } | self._navigation()

    def _shown(self) -> tuple[Product, ...]:
        return self.hits[(self.number - 1) * _PER_PAGE : self.number * _PER_PAGE]

    def _last_number(self) -> int:
        return max(len(self.hits) - 1, 0) // _PER_PAGE + 1

    def _navigation(self) -> dict[str, Link]:
        return {
            label: Link(Results(self.hits, number), f"You turn to page {number}.")
            for label, number in (
                ("previous page", self.number - 1),
                ("next page", self.number + 1),
            )
            if 1 <= number <= self._last_number()
        } | {_NEW_SEARCH: _TO_HOME}


@dataclasses.dataclass(frozen=True, slots=True)
class Item(Page):
    """A product's page. `chosen` has the name and value of each option picked so far."""

    results: Results
    product: Product
    chosen: tuple[tuple[str, str], ...] = ()

    def text(self) -> str:
        labels = option_labels(self.product)
        lines = [f"{self.product.title}, {self.product.price_tag}"]
        for name, values in self.product.options:
            lines.append(f"{name}: {_bracketed(*dict.fromkeys(labels[name, v] for v in values))}")
        if self.chosen:
            lines.append(f"Chosen: {', '.join(f'{name}: {value}' for name, value in self.chosen)}")
        return "\n".join([*lines, _bracketed(*_BUTTONS)])

    def links(self) -> dict[str, Link]:
        links = {}
        for (name, value), label in option_labels(self.product).items():
            chosen = tuple(sorted({**dict(self.chosen), name: value}.items()))
            page = Item(self.results, self.product, chosen)
            links[label] = Link(page, f"You choose {name}: {value}.")
        features = "\n".join(f"- {bullet}" for bullet in self.product.bullets)
        buttons = (
            Link(Detail(self, self.product.description), "You read its description."),
            Link(Detail(self, features), "You read its features."),
            Link(Receipt(self), "You buy it."),
            Link(self.results, "You go back to the results."),
            _TO_HOME,
        )
        return links | dict(zip(_BUTTONS, buttons, strict=True))


@dataclasses.dataclass(frozen=True, slots=True)
class Detail(Page):
    item: Item
    body: str

    def text(self) -> str:
        body = self.body[:_MAX_DETAIL_CHARACTERS] or "The seller gives none."
        return f"{self.item.product.title}\n{body}\n{_bracketed(*self.links())}"

    def links(self) -> dict[str, Link]:
        return {"back to item": Link(self.item, "You go back to the item."), _NEW_SEARCH: _TO_HOME}


@dataclasses.dataclass(frozen=True, slots=True)
class Receipt(Page):
    item: Item


def option_labels(product: Product) -> dict[tuple[str, str], str]:
    """What to click for each option's name and value.

    That is the value, with a number after it if a button or an earlier option reads the same.
    """
    labels = {}
    taken = set(map(plain, _BUTTONS))
    for name, values in product.options:
        for value in dict.fromkeys(values):
            label, number = value, 1
            while plain(label) in taken:
                number += 1
                label = f"{value} ({number})"
            taken.add(plain(label))
            labels[name, value] = label
    return labels


def _bracketed(*labels: str) -> str:
    return " ".join(f"[{label}]" for label in labels)
