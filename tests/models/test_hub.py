import pytest
from etils import epath

from mage_jax import UserError
from mage_jax.models import hub
from tests.models.local_hub import NAME, local_hub  # noqa: F401

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def served(local_hub):  # noqa: F811
    local_hub.commits = {OLD: {"config.json": b"old"}, NEW: {"config.json": b"new"}}
    local_hub.refs = {"main": NEW, "v1": OLD}
    return local_hub


@pytest.mark.parametrize(
    ("revision", "commit", "text"), [(None, NEW, "new"), ("v1", OLD, "old"), (OLD, OLD, "old")]
)
def test_a_revision_is_settled_to_a_commit(served, revision, commit, text):
    files = hub.ModelFiles(NAME, revision)
    assert ((files.text_folder / "config.json").read_text(), files.revision) == (text, commit)


def test_an_unknown_revision_is_named(served):
    with pytest.raises(UserError, match="has no revision 'v2'"):
        hub.fetch(NAME, ["config.json"], "v2")


def test_a_busy_hub_is_asked_again(served):
    served.failures = [429, 503]
    assert (hub.fetch(NAME, ["config.json"]) / "config.json").read_text() == "new"


@pytest.mark.parametrize(
    ("status", "tries", "message"),
    [(503, 3, "busy or down, and still answered 503 at try 3"), (403, 1, "the hub answered 403")],
)
def test_a_hub_that_keeps_failing_is_named_as_the_cause(served, status, tries, message):
    served.failures = [status] * 10
    with pytest.raises(UserError, match=message):
        hub.fetch(NAME, ["config.json"])
    assert len(served.failures) == 10 - tries


def test_a_remote_folder_is_copied_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    remote = epath.Path(tmp_path / "remote")
    remote.mkdir()
    with pytest.raises(UserError, match="no model"):
        hub.copy_to_cache(remote, hub.WEIGHT_FILES)
    for name in ("model.safetensors", "optimizer.pt"):
        (remote / name).write_bytes(b"one")

    (copy,) = hub.copy_to_cache(remote, hub.WEIGHT_FILES).iterdir()
    first = copy.stat().st_ino
    hub.copy_to_cache(remote, hub.WEIGHT_FILES)
    assert (copy.name, copy.read_bytes(), copy.stat().st_ino) == (
        "model.safetensors",
        b"one",
        first,
    )
    (remote / "model.safetensors").write_bytes(b"another")
    hub.copy_to_cache(remote, hub.WEIGHT_FILES)
    assert copy.read_bytes() == b"another"
