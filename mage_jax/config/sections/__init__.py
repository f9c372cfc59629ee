"""The sections of `Settings`: every field with its default, its meaning and its range."""
