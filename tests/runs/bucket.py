"""A local folder that stands in for a bucket."""

import contextlib
import pathlib
from unittest import mock

from etils.epath import testing

from mage_jax.runs import lock, storage


@contextlib.contextmanager
def as_bucket(folder, lease_seconds):
    """Our own files there can be neither appended to, renamed nor opened through `pathlib`.

    Orbax's folders are exempt: it has its own ways with a real bucket.
    """

    def inside(path):
        return pathlib.Path(path).is_relative_to(folder)

    def ours(path):
        return inside(path) and not {"checkpoints", "population"} & set(pathlib.Path(path).parts)

    def open_object(original, path, mode):
        if ours(path):
            assert "a" not in mode, f"A bucket cannot append to {path}."
            if "w" in mode:
                pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
        return original(path, mode)

    def refuse(original, path, *arguments, **options):
        assert not ours(path), f"A bucket cannot {original.__name__} {path} in this way."
        return original(path, *arguments, **options)

    def refusing(original):
        return lambda *arguments, **options: refuse(original, *arguments, **options)

    on_disk = {
        name: refusing(getattr(pathlib.Path, name)) for name in ("open", "rename", "replace")
    }
    with (
        mock.patch.object(storage, "is_bucket", inside),
        mock.patch.object(lock, "LEASE_SECONDS", lease_seconds),
        mock.patch.multiple(pathlib.Path, **on_disk),
        testing.mock_epath(open=open_object, rename=refuse, replace=refuse),
    ):
        yield
