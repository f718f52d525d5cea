"""Tidegate's watcher of imports, for an engine that may have no Tidegate on its path."""

import runpy
from pathlib import Path

_IMPORTS = runpy.run_path(str(Path(__file__).parents[3] / "adapters" / "patching" / "imports.py"))

after_import = _IMPORTS["ImportWatcher"]().after_import
