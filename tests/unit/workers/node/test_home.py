import dataclasses
from dataclasses import dataclass

from tidegate.workers.node import home


@dataclass(frozen=True)
class Paths:
    model: str
    python: str
    folder: str
    log_path: str
    container: object = None


def test_a_path_in_the_first_hosts_home_moves_to_this_ones_unless_it_is_shared(tmp_path, monkeypatch):
    (tmp_path / "first/shared").mkdir(parents=True)
    first, second = f"{tmp_path}/first", f"{tmp_path}/own"
    spec = Paths(f"{first}/model", f"{first}/python", f"{first}/shared", f"{first}/log")
    assert home.localized(spec) == spec
    monkeypatch.setenv(home.FIRST_HOME_VARIABLE, first)
    monkeypatch.setenv(home.OWN_HOME_VARIABLE, second)
    assert home.localized(spec) == Paths(f"{second}/model", f"{second}/python", f"{first}/shared", f"{second}/log")
    contained = dataclasses.replace(spec, container="image")
    assert home.localized(contained) == dataclasses.replace(contained, log_path=f"{second}/log")
