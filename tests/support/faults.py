"""The files through which a test tells the adapters for faults what to do."""

import contextlib


@contextlib.contextmanager
def injected(served, **files):
    """Each file appears whole, since a busy engine may read it at any moment."""
    for name, content in files.items():
        (draft := served.folder / f"{name}.draft").write_text(str(content))
        draft.rename(served.folder / name)
    try:
        yield
    finally:
        for name in files:
            (served.folder / name).unlink(missing_ok=True)
