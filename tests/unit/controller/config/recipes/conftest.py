import textwrap

import pytest

from tidegate.controller.config.loading import parse_config
from tidegate.controller.config.recipes.formats import import_recipe
from tidegate.controller.errors import Refusal


class Importer:
    """Imports a recipe from a folder named `lab`, in a shell that has only `HOME` and the variables it is given."""

    def __init__(self, folder):
        self.folder, self.notes = folder, ""

    def __call__(self, text, service=None, arguments=(), name="recipe", **environment):
        environment = {"HOME": "/home/op", **environment}
        document, notes = import_recipe(textwrap.dedent(text), self.folder / name, environment, service, arguments)
        self.notes = "\n".join(notes)
        parse_config(document)
        return document

    def refusal(self, text, **environment):
        with pytest.raises(Refusal) as refusal:
            self(text, **environment)
        return str(refusal.value)

    def beside(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def imported(tmp_path):
    (tmp_path / "lab").mkdir()
    return Importer(tmp_path / "lab")
