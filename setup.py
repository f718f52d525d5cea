"""Writes the commit into what is built, for `tidegate --version`. All else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

stamp = runpy.run_path(str(Path(__file__).parent / "controller/version.py"))["stamp"]


class StampedBuild(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:  # that runs from the checkout, and asks Git
            stamp(Path(self.build_lib, "tidegate/controller"))


class StampedSource(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        stamp(Path(base_dir, "controller"))


setup(cmdclass={"build_py": StampedBuild, "sdist": StampedSource})
