"""WebShop: a shopper's goals, the score for a purchase, and the game."""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Iterable

from mage_jax.errors import UserError
from mage_jax.games import tasks
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View
from mage_jax.games.webshop import pages
from mage_jax.games.webshop.catalogue import Product, SearchIndex, read_catalogue, words

_PRICE_STEPS = range(10, 1000, 10)
_MAX_COMBINATIONS = 100_000

# WebShop reads an option as the first of these that it contains, if any.
_COLOURS = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown
    burgundy camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee
    cognac copper coral cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold
    granite grape graphite grass gray green grey heather indigo ivory ivy khaki lavender lemon
    leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
    mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal
    rust sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal
    tiger turquoise violet walnut wheat white wine yellow
""".split()  # noqa: SIM905

_SUCCESS_REWARD = 10.0
_MAX_HITS = 50
_MAX_QUERY_CHARACTERS = 1000
_ACTION = re.compile(r"(search|click) ?\[ ?(.*?) ?\]")


@dataclasses.dataclass(frozen=True, slots=True)
class Goal:
    """What a shopper wants.

    Attributes:
      product: The product that the goal was made from. Others can meet it too.
      options: The name and the wanted value of each of that product's options.
    """

    product: Product
    options: tuple[tuple[str, str], ...]
    price_cap: float

    @property
    def description(self) -> str:
        """The instruction without its price."""
        options = ", and ".join(f"{name}: {value}" for name, value in self.options)
        return self.product.instruction + (f" with {options}" if options else "")

    @property
    def instruction(self) -> str:
        if math.isinf(self.price_cap):
            return self.description
        return f"{self.description}, and price lower than {self.price_cap:.2f} dollars"


def goals_of(product: Product) -> list[Goal]:
    if not product.instruction:
        return []
    choices = [[(name, value) for value in values] for name, values in product.options]
    if math.prod(map(len, choices)) > _MAX_COMBINATIONS:
        raise UserError(
            f"The options of the WebShop product '{product.asin}' have over "
            f"{_MAX_COMBINATIONS:,} combinations. Remove some of them, or its instruction."
        )
    price_cap = _price_cap(product)
    return [Goal(product, options, price_cap) for options in itertools.product(*choices)]


def _price_cap(product: Product) -> float:
    """The higher of two of the four steps above the price. The dearest products have no cap."""
    steps = [step for step in _PRICE_STEPS if step > product.price][:4]
    if len(steps) < 2:
        return math.inf
    return max(random.Random(f"cap {product.asin}").sample(steps, 2))


def score_purchase(goal: Goal, bought: Product, chosen: Iterable[str]) -> float:
    """type factor × (attributes met + options met + price met) / (attributes + options + 1).

    Args:
      chosen: The values of the options that the agent picked.
    """
    # Both sides are read as colours. Reading only one makes some goals impossible to meet.
    chosen = [_as_colour(value) for value in chosen]
    met = [
        *(_has_attribute(bought, attribute) for attribute in goal.product.instruction_attributes),
        *(_matches(_as_colour(value), chosen) for _, value in goal.options),
        bought.price <= goal.price_cap,
    ]
    return _type_factor(goal.product, bought) * sum(met) / len(met)


def _can_be_met(goal: Goal) -> bool:
    return score_purchase(goal, goal.product, [value for _, value in goal.options]) == 1


def _has_attribute(product: Product, attribute: str) -> bool:
    texts = product.title, " ".join(product.bullets), product.description
    return _matches(attribute, product.attributes) or any(
        attribute.lower() in text.lower() for text in texts
    )


def _matches(wanted: str, candidates: Iterable[str]) -> bool:
    from rapidfuzz import fuzz, utils  # Optional, so that its absence can be explained first.

    # The ratio ignores punctuation, and so is 0 for equal texts that hold nothing else.
    return any(
        wanted == candidate
        or round(fuzz.token_set_ratio(wanted, candidate, processor=utils.default_process)) > 85
        for candidate in candidates
    )


def _as_colour(value: str) -> str:
    return next((colour for colour in _COLOURS if colour in value), value)


def _type_factor(wanted: Product, bought: Product) -> float:
    """How far `bought` is the right kind of thing.

    The original compares the titles' nouns, as spaCy tags them. This compares all their words but
    stop words, which needs no model.
    """
    wanted_words = words(wanted.title)
    shared = set(wanted_words).intersection(words(bought.title))
    overlap = len(shared) / len(wanted_words) if wanted_words else 0.2
    if overlap == 0:
        return 0.0
    if overlap < 0.1:
        return 0.1
    same_query = wanted.query != "" and wanted.query == bought.query
    related = same_query or len(wanted.categories & bought.categories) >= 2 or overlap > 0.2
    return 1.0 if related else 0.5


class WebShop(Game):
    """Score is WebShop's own, from 0 to 1. Only a score of 1 is rewarded.

    Args:
      data: The folder with `items_shuffle*.json` and `items_ins_v2*.json`, or the first of them.
      max_turns: The searches and clicks in one episode.

    Attributes:
      left_out: How many goals are not played, because even their own product falls short of them.
    """

    def __init__(self, data: str = "", max_turns: int = 12) -> None:
        self.max_turns = tasks.check_integer("max_turns", max_turns, 1, tasks.MAX_TURNS)
        tasks.require_extra("webshop", ("rapidfuzz", "Stemmer"))
        products = read_catalogue(tasks.check_text("data", data))
        goals = [goal for product in products for goal in goals_of(product)]
        winnable = [goal for goal in goals if _can_be_met(goal)]
        if not winnable:
            raise UserError(
                f"No product in '{data}' has the attributes that its instruction names."
            )
        self.left_out = len(goals) - len(winnable)
        random.Random(0).shuffle(winnable)  # So that neighbouring seeds want different products.
        # A product's goals differ only in their options, so they all go to the same side.
        sides = map(set, tasks.split((goal.product.asin for goal in winnable), str))
        self._goals = [[goal for goal in winnable if goal.product.asin in side] for side in sides]
        self.held_out_tasks = len(self.goals(held_out=True))
        self._index = SearchIndex(products)
        self.rules = (
            f"WebShop. Buy what the shopper asks for within {max_turns} turns. "
            "Answer search[some words] to search the shop, or click[label] for a label that the "
            "page shows in square brackets. Open a product, choose its options, "
            "then click[buy now]. You win if the product, its options and its price are all right."
        )

    def goals(self, held_out: bool) -> list[Goal]:
        """The goals of one side. A seed plays number `seed % len(goals)`."""
        return self._goals[held_out]

    def start(self, seed: int, held_out: bool) -> Episode:
        goals = self.goals(held_out)
        return _Visit(goals[seed % len(goals)], self._index)


class _Visit(Episode):
    def __init__(self, goal: Goal, index: SearchIndex) -> None:
        self._goal = goal
        self._index = index
        self._page: pages.Page = pages.Home()
        self._events: tuple[str, ...] = (f"The shopper says: {goal.instruction}",)
        self._outcome = Outcome()

    def to_move(self) -> int | None:
        return None if isinstance(self._page, pages.Receipt) else 0

    def view(self, seat: int) -> View:
        text = self._page.text()
        actions = [f"click[{label}]" for label in self._page.links()]
        if self.to_move() is not None:
            actions.append(f"search[{self._goal.description.lower()}]")
        return View(self._events, text, tuple(actions), f"{self._goal.instruction}\n{text}")

    def play(self, action: str) -> None:
        match = _ACTION.fullmatch(" ".join(action.lower().split()))
        if not match or not match[2] or self.to_move() is None:
            raise IllegalAction(action)
        link = self._search(match[2]) if match[1] == "search" else self._page.links().get(match[2])
        if link is None:
            raise IllegalAction(action)
        self._page, event = link.page, link.event
        if isinstance(link.page, pages.Receipt):
            item = link.page.item
            score = score_purchase(self._goal, item.product, [value for _, value in item.chosen])
            self._outcome = Outcome(_SUCCESS_REWARD * (score == 1), score, score == 1)
            event += f" It scores {score:.2f}. You {'win' if score == 1 else 'lose'}."
        self._events += (event,)

    def outcome(self, seat: int) -> Outcome:
        return self._outcome

    def _search(self, query: str) -> pages.Link:
        query = query[:_MAX_QUERY_CHARACTERS]
        hits = self._index.search(query, _MAX_HITS)
        return pages.Link(pages.Results(hits), f'You search for "{query}". Results: {len(hits)}.')
