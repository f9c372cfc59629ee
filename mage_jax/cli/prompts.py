"""`mage-jax prompts`: shows what the model reads, without loading its weights."""

from ml_collections import ConfigDict

from mage_jax.population.matchmaking import demonstration_matchups
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from mage_jax.session.session import open_session
from mage_jax.user_code import printing_to_stderr


def print_prompts(workdir: str | None, config: ConfigDict) -> None:
    """Prints each turn of a meta-episode in which random actions and scripted notes are played."""
    session = open_session(config, workdir)
    settings, codec = session.settings, session.codec
    runner = MetaEpisodeRunner(session.game, settings.rollout, settings.prompts, codec)
    with printing_to_stderr():
        meta = runner.play_without_model(demonstration_matchups(session.games, 1)[0])
    for turn in meta.turns:
        what = "The reflection before" if turn.kind == "reflect" else "A turn of"
        prompt = turn.request.prompt
        print(f"===== {what} episode {turn.episode}: a prompt of {len(prompt)} tokens =====")
        print(codec.decode(prompt))
        print("----- A scripted reply -----")
        print(codec.decode(turn.response.tokens), end="\n\n")
