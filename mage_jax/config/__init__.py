"""Config fields, presets and overrides."""
