from types import SimpleNamespace

import pytest

from tidegate.controller.config.loading import parse_config
from tidegate.controller.processes.hosts import homes

HOME = "/home/me"


@pytest.mark.parametrize(
    ("hosts", "foreign"),
    [
        ([(HOME, True), (HOME, True)], False),
        ([(HOME, True), ("/home/other", False)], True),
        ([("/home/other", False)] * 2, True),
        ([("/home/other", True), ("/home/other", False)], False),
    ],
)
def test_our_home_is_replaced_only_where_that_cannot_hide_a_shared_folder(hosts, foreign):
    assert homes.is_foreign(HOME, [SimpleNamespace(home=home, has_our_home=has) for home, has in hosts]) == foreign


def test_paths_on_the_hosts_move_to_their_homes():
    config = parse_config({"model": f"{HOME}/m", "python": f"{HOME}2/python", "env": {"P": f"/a:{HOME}/b", "Q": "1"}})
    assert homes.moved_keys(config, HOME) == {"model": "~/m", "python": f"{HOME}2/python"}
    assert homes.moved_env(config.env, HOME, "/u") == {"P": "/a:/u/b"}


def test_paths_in_a_container_stay():
    args = "-v {0}/m:{1}/m --volume={0}:/h --mount type=bind,source={0}/c,target={1}/c -w {1} -e A={1}/m"
    container = {"image": "i", "runtime": "podman", "args": args.format(HOME, HOME)}
    config = parse_config({"model": f"{HOME}/m", "python": f"{HOME}/python", "container": container})
    assert homes.moved_keys(config, HOME) == {"container": container | {"args": args.format("~", HOME).split()}}
