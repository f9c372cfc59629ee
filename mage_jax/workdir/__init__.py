"""The files of a run: layout, storage, lock, checkpoints and logs."""
