import shutil
import tempfile

from tidegate.controller.processes.hosts import temporary


def test_compilers_caches_outlast_a_deployment_and_other_files_do_not(tmp_path, monkeypatch):
    (old := tmp_path / "usual/torchinductor_me").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(old.parent))
    monkeypatch.setenv("LOGNAME", "me")
    private = tmp_path / "own"
    temporary.make(private)
    for name in ("torchinductor_me/kernel", "me/kernel", "tmpname/socket"):
        (private / name).mkdir(parents=True)
    temporary.keep_new_caches(private)
    shutil.rmtree(private)
    assert {str(path.relative_to(old.parent)) for path in old.parent.glob("*/*")} == {
        "torchinductor_me/kernel",
        "me/kernel",
    }
