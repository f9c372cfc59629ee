"""Whether a config compiles and fits on a set of devices, real or only described."""
