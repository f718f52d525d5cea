"""`--version` names the commit, however Tidegate was put where it runs."""

import shutil
import subprocess
import sys

import pytest

from tests.support.scripts import ROOT
from tests.support.serve import run_tidegate
from tidegate.controller import version
from tidegate.controller.processes.hosts import bundle
from tidegate.controller.processes.hosts.survey import Platform


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.check_output(command, text=True).strip()


def commit_in(package):
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['commit']())"
    return subprocess.check_output([sys.executable, "-c", code, package / "version.py"], text=True).strip()


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "controller").mkdir()
    shutil.copy(ROOT / "controller/version.py", tmp_path / "controller")
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--quiet", "--message=first")
    git(tmp_path, "tag", "--annotate", "--message=tag", "v1")
    return tmp_path


def test_a_checkout_names_its_commit_and_whether_it_has_changed(checkout):
    head = git(checkout, "rev-parse", "HEAD")[:12]
    assert commit_in(checkout / "controller") == head
    with (checkout / "controller/version.py").open("a") as source:
        source.write("# changed\n")
    assert commit_in(checkout / "controller") == f"{head}-dirty"


def test_a_copy_inside_another_repository_does_not_take_that_ones_commit(checkout):
    copy = shutil.copytree(checkout / "controller", checkout / ".venv/tidegate/controller")
    assert commit_in(copy) == ""
    version.stamp(copy)
    assert commit_in(copy) == version.commit()


def test_the_command_and_the_hosts_name_the_same_commit():
    assert run_tidegate("--version").stdout.strip().endswith(f"(commit {version.commit() or 'unknown'})")
    with bundle._files_for(Platform.local()) as files:
        assert files[f"tidegate/controller/{version.STAMP}"].read_text().strip() == version.commit()
