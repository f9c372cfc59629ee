import pytest
from etils import epath

from mage_jax import UserError
from mage_jax.models import hub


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
