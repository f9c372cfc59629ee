"""ALFWorld in text form, played by the `alfworld` and `textworld` packages."""
