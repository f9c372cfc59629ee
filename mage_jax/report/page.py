"""Fills the template, and writes the page without ever replacing someone else's file."""

import dataclasses
import os
from collections.abc import Sequence
from importlib import resources

import jinja2
from etils import epath
from plotly.offline import get_plotlyjs

from mage_jax.errors import UserError
from mage_jax.report import charts
from mage_jax.report.runs import RecordedRun, differing_fields, group_seeds, read_runs, spell
from mage_jax.report.tables import opponent_tables
from mage_jax.report.transcripts import pack_transcripts
from mage_jax.workdir import storage

_SIGNATURE = "<!doctype html>\n<!-- Written by mage-jax report, which may replace it. -->\n"


def write_report(workdirs: Sequence[str | os.PathLike], to: str | None = None) -> epath.Path:
    """Without `to`, report.html goes in a single local run's folder, or else the current one."""
    runs = read_runs(workdirs)
    if to is None:
        root = runs[0].workdir.root
        to = str(
            root / "report.html"
            if len(runs) == 1 and not storage.is_bucket(root)
            else "report.html"
        )
    path = storage.resolve(to)
    if path.exists() and not _is_report(path):
        raise UserError(f"{path} exists and is not an earlier report. Give another --to=FILE.")
    page = _render(runs)
    try:
        storage.write(path, page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. Give another --to=FILE.") from error
    return path


def _is_report(path: epath.Path) -> bool:
    if path.is_dir() or path.stat().length < len(_SIGNATURE):
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()


def _render(runs: Sequence[RecordedRun]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"spell": spell, "colour": charts.colour, "plain": dataclasses.asdict}
    environment.filters["field"] = lambda run, name: run.fields[name]
    variants = group_seeds(runs)
    health, always_zero = charts.health(variants)
    return _SIGNATURE + environment.from_string(_asset("report.html")).render(
        runs=runs,
        variants=variants,
        differing=differing_fields(runs),
        adaptation=charts.adaptation(variants),
        training=charts.training(variants),
        health=health,
        always_zero=always_zero,
        opponents=[table for variant in variants for table in opponent_tables(variant)],
        archive=pack_transcripts(runs),
        plotly=get_plotlyjs(),
        asset=_asset,
    )


def _asset(name: str) -> str:
    return resources.files("mage_jax.report").joinpath(name).read_text(encoding="utf-8")
