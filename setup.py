"""Lists the packages; the presets in configs/ ship inside the wheel as mage_jax.presets."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["mage_jax*"]), "mage_jax.presets"],
    package_dir={"mage_jax.presets": "configs"},
    package_data={"": ["py.typed", "*.html", "*.css", "*.js"]},
)
