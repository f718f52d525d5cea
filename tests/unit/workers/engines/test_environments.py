import pytest

from tests.support.serve import run_tidegate


@pytest.mark.slow
def test_install_engine_names_the_package_that_the_index_lacks(tmp_path, monkeypatch):
    for name, value in {"XDG_CACHE_HOME": tmp_path, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    done = run_tidegate("install-engine", "sglang", "--device", "cuda")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("error: pip cannot resolve sglang==1.0.1 for this machine")
