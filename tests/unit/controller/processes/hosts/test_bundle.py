import io
import sys
import tarfile

import pytest

from tidegate.controller.errors import Refusal
from tidegate.controller.processes.hosts import bundle, orders, unpacking
from tidegate.controller.processes.hosts.ssh import Shell
from tidegate.controller.processes.hosts.survey import Platform


def test_it_holds_tidegate_and_what_that_needs_and_nothing_else():
    with bundle._files_for(Platform.local()) as files:
        tops = {name.partition("/")[0] for name in files}
    assert {"tidegate", "ray", "pydantic_core", "msgpack"} <= tops and not {"pytest", "mypy", "pip", ".."} & tops
    assert "tidegate/controller/processes/hosts/agent.py" in files and "ray/core/src/ray/raylet/raylet" in files


def test_another_processor_with_no_package_index_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "")
    other = Platform("3.12", "riscv64", "cpython-312-riscv64-linux-gnu", "2.39")
    with (
        pytest.raises(Refusal, match=r"Python 3\.12 on riscv64.*Install Tidegate on that host"),
        bundle._files_for(other),
    ):
        pass


@pytest.mark.parametrize(
    ("members", "message"),
    [(["a.py"], unpacking.LAST_MEMBER), (["a.py", unpacking.LAST_MEMBER], "do not run there: ModuleNotFoundError")],
    ids=["cut short", "broken"],
)
def test_a_bad_archive_leaves_nothing_in_the_cache(tmp_path, members, message):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name in members:
            archive.addfile(tarfile.TarInfo(name))
    session = Shell("here", direct=True).run_modules(["/no/python", sys.executable], orders, unpacking)
    session.send(str(tmp_path / "hosts/abc"))
    session.input.write(content.getvalue())
    assert message in session.close() and list((tmp_path / "hosts").iterdir()) == []


def test_a_host_with_no_fit_python_says_so():
    session = Shell("here", direct=True).run_modules(["/no/python", "false"], orders, unpacking)
    assert session.answer() is None and "no Python 3.11 or later" in session.close()
