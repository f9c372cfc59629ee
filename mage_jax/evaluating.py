"""Scores a checkpoint, an untrained model or a scripted policy, through the real game workers."""

import dataclasses
import os
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from mage_jax.config.sections.model import ModelSettings
from mage_jax.errors import UserError
from mage_jax.evaluation.results import Evaluation
from mage_jax.population.pool import evaluated_opponents
from mage_jax.rollout.contestants import AGENT, Model, Script
from mage_jax.rollout.records import MetaEpisode
from mage_jax.session.checks import check_scripts
from mage_jax.session.opening import Session, open_session
from mage_jax.session.scoring import score_agent
from mage_jax.workdir import logs, storage


def evaluate(
    workdir: str | os.PathLike | None = None,
    *,
    config: ConfigDict | None = None,
    step: int | None = None,
    policy: str | None = None,
    transcripts: str | os.PathLike | None = None,
) -> Evaluation:
    """Scores the run in `workdir`, or with only a `config`, that config's untrained model.

    Args:
      workdir: The run's folder or `gs://` URL.
      config: With a `workdir`, replaces the run's own: for other opponents or more episodes.
      step: The checkpoint or snapshot to score, rather than the newest checkpoint.
      policy: A scripted policy to score in place of the model.
      transcripts: A new file in which to save the meta-episodes, one on each line.
    """
    if step is not None and workdir is None:
        raise UserError("A step names a checkpoint, so it needs a work directory.")
    file = None if transcripts is None else _new_file(transcripts)
    agent = AGENT if policy is None else Script(policy)
    session = open_session(config, workdir)
    contestants = [agent, *evaluated_opponents(session.settings)]
    needs_model = any(isinstance(each, Model) for each in contestants)
    if not needs_model:  # Nothing is sampled, so don't fetch a large model.
        session = Session(dataclasses.replace(session.settings, model=ModelSettings()))
    check_scripts(session.game, [agent])
    trained = session.read_trained(step)[0] if needs_model else None

    def record(played: Sequence[MetaEpisode]) -> None:
        if file:
            storage.write(file, "".join(logs.transcript_line(m, session.codec) for m in played))

    with session.runner() as runner:
        return score_agent(session, runner, trained, agent, record=record)


def _new_file(location: str | os.PathLike) -> epath.Path:
    if (file := storage.resolve(location)).exists():
        raise UserError(f"{file} exists already. Choose a new file for the transcripts.")
    return file
