"""Games whose rules OpenSpiel keeps. A subclass adds only the words."""

import abc
import random

import pyspiel

from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, RewardStructure, View

_CHANCE = int(pyspiel.PlayerId.CHANCE)
_STRUCTURES: dict[object, RewardStructure] = {
    pyspiel.GameType.Utility.ZERO_SUM: "zero_sum",
    pyspiel.GameType.Utility.IDENTICAL: "cooperative",
}


class SpielGame(Game):
    """A turn-based OpenSpiel game.

    Attributes:
      spiel: The OpenSpiel game.
      reward_scale: Reward is this multiple of the score, which is OpenSpiel's return.
    """

    def __init__(self, spiel: pyspiel.Game, reward_scale: float) -> None:
        self.spiel = spiel
        self.reward_scale = reward_scale
        self.seats = spiel.num_players()
        self.reward_structure = _STRUCTURES.get(spiel.get_type().utility, "general_sum")
        self.forfeit = Outcome(reward_scale * spiel.min_utility(), spiel.min_utility())

    @abc.abstractmethod
    def spell(self, state: pyspiel.State, action: int) -> str:
        """The text of a legal action of the seat to move."""

    @abc.abstractmethod
    def view(self, state: pyspiel.State, seat: int) -> View:
        """What `seat` observes in `state`, which is never a chance node."""

    def parse(self, state: pyspiel.State, text: str) -> int:
        """The legal action that is spelt `text`, or `IllegalAction`."""
        texts = self.actions(state, state.current_player())
        if text not in texts:
            raise IllegalAction(text)
        return state.legal_actions()[texts.index(text)]

    def actions(self, state: pyspiel.State, seat: int) -> tuple[str, ...]:
        """The texts of the legal actions: none unless `seat` is to move."""
        return tuple([self.spell(state, action) for action in state.legal_actions(seat)])

    def outcome(self, state: pyspiel.State, seat: int) -> Outcome:
        """Success is a gain in a zero-sum game, the best return there is for a team or a single
        seat, and otherwise a better return than every other seat's."""
        returns = state.returns()
        score = returns.pop(seat)
        if self.reward_structure == "zero_sum":
            success = score > 0
        elif self.reward_structure == "cooperative" or not returns:
            success = state.is_terminal() and score >= self.spiel.max_utility()
        else:
            success = state.is_terminal() and score > max(returns)
        return Outcome(self.reward_scale * score, score, success)

    def start(self, seed: int, held_out: bool) -> "SpielEpisode":
        return SpielEpisode(self, self.spiel.new_initial_state(), seed)


class SpielEpisode(Episode):
    """An OpenSpiel state that is never left at a chance node.

    The k-th chance event takes the k-th number of the seed's stream, whatever the seats did
    before it. So the members of a group get the same cards however they bet.
    """

    def __init__(self, game: SpielGame, state: pyspiel.State, seed: int) -> None:
        self.game = game
        self.state = state
        self._seed = seed
        self._chance: random.Random | None = None  # Seeding costs more than a hand of Kuhn poker.
        self._advance()

    def to_move(self) -> int | None:
        return self._seat

    def view(self, seat: int) -> View:
        return self.game.view(self.state, seat)

    def play(self, action: str) -> None:
        self.state.apply_action(self.game.parse(self.state, action))
        self._advance()

    def outcome(self, seat: int) -> Outcome:
        return self.game.outcome(self.state, seat)

    def _advance(self) -> None:
        while (player := self.state.current_player()) == _CHANCE:
            if self._chance is None:
                self._chance = random.Random(self._seed)
            outcomes, probabilities = zip(*self.state.chance_outcomes(), strict=True)
            self.state.apply_action(self._chance.choices(outcomes, probabilities)[0])
        self._seat: int | None = player if player >= 0 else None
