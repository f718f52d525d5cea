"""A stand-in engine spawns a child and a grandchild through `multiprocessing`, with spares for both."""

import json
import subprocess
import sys

import pytest

from tidegate.adapters.spawning.spare import changed_variables

LAUNCHER = """
import json, multiprocessing, os, resource, sys, psutil
from tidegate.adapters.spawning.messages import Child
from tidegate.adapters.spawning.parent import start_spares

if __name__ == "__main__":
    start_spares([Child((os.environ.get("EXPECTED", "core"),), {"FORESEEN": "1"}, (Child(("worker",)),))])
    import core
    spares = [child.pid for child in psutil.Process().children()]
    os.environ["FORESEEN"] = "1"
    exec(sys.argv[1])
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=core.run, args=(writer, lock := context.Lock()))
    process.start()
    writer.close()
    told = reader.recv()
    process.join()
    left = [pid for pid in spares if psutil.pid_exists(pid)]
    print(json.dumps({**told, "is_spare": process.pid in spares, "status": process.exitcode, "left": left}))
"""
CORE = """
import ctypes, multiprocessing, os, resource, sys, psutil
import worker
AT_IMPORT = os.environ.get("READ_AT_IMPORT"), os.environ.get("FORESEEN")
if "ADDS_FOLDER" in os.environ:
    os.environ["LD_LIBRARY_PATH"] = os.environ["ADDS_FOLDER"]
KEPT_OPEN = [open(__file__) for _ in range(20)]

def stack_bytes():
    libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t()
    libc.pthread_getattr_default_np(attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    return size.value

def run(writer, lock):
    spares = [child.pid for child in psutil.Process().children()]
    process = multiprocessing.get_context("spawn").Process(target=worker.run)
    process.start()
    process.join()
    with lock:
        writer.send({
            "at_import": AT_IMPORT,
            "later": os.environ.get("READ_LATER"),
            "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            "stack": stack_bytes(),
            "keeps_its_files": all(file.read().startswith("\\nimport") for file in KEPT_OPEN),
            "worker": [process.pid in spares, process.exitcode],
            "parent": os.getppid() == multiprocessing.parent_process().pid,
        })
    sys.exit(7)
"""


def launch(folder, statement="pass", **env):
    for name, text in {"launcher": LAUNCHER, "core": CORE, "worker": "def run(): raise SystemExit(3)"}.items():
        (folder / f"{name}.py").write_text(text)
    command = [sys.executable, "-P", "-m", "launcher", statement]
    done = subprocess.run(command, env={"PYTHONPATH": str(folder), **env}, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
    told = json.loads(done.stdout)
    assert (told["status"], told["left"], told["parent"], told["keeps_its_files"]) == (7, [], True, True)
    return told, done.stderr


def test_spares_become_the_children_with_all_that_those_would_inherit(tmp_path):
    told, errors = launch(tmp_path, "os.environ['READ_LATER'] = 'x'; resource.setrlimit(7, (900, 900))")
    assert (told["is_spare"], told["worker"], errors) == (True, [True, 3], "")
    assert (told["at_import"], told["later"], told["files"]) == ([None, "1"], "x", 900)


def test_threads_get_the_stacks_that_the_parent_has_allowed(tmp_path):
    told, _ = launch(tmp_path, "resource.setrlimit(3, (4 << 20, resource.getrlimit(3)[1]))")
    assert (told["is_spare"], told["stack"]) == (True, 4 << 20)


@pytest.mark.parametrize(("file", "is_spare"), [("libcuda.so.1", False), ("notes.txt", True)])
def test_libraries_that_an_import_puts_on_the_loaders_path_need_a_new_process(tmp_path, file, is_spare):
    (tmp_path / "compat").mkdir()
    (tmp_path / "compat" / file).touch()
    told, errors = launch(tmp_path, ADDS_FOLDER=str(tmp_path / "compat"))
    assert told["is_spare"] == is_spare == ("LD_LIBRARY_PATH" not in errors)


@pytest.mark.parametrize(
    ("statement", "at_import", "reason"),
    [
        ("os.environ['READ_AT_IMPORT'] = 'x'", ["x", "1"], "has changed READ_AT_IMPORT"),
        ("os.environ['FORESEEN'] = '2'", [None, "2"], "has changed FORESEEN"),
        ("del os.environ['FORESEEN']", [None, None], "has changed FORESEEN"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '1'", [None, "1"], "has changed CUDA_VISIBLE_DEVICES"),
        ("multiprocessing.set_executable(sys.executable.replace('/bin/', '/bin/./'))", [None, "1"], "interpreter"),
        ("held = [open(__file__) for _ in range(300)]", [None, "1"], "too many files"),
        ("psutil.Process(spares[0]).kill()", [None, "1"], "the spare has ended"),
    ],
)
def test_a_child_starts_anew_if_its_imports_might_have_gone_otherwise(tmp_path, statement, at_import, reason):
    told, errors = launch(tmp_path, statement)
    assert (told["is_spare"], told["at_import"], told["worker"][1]) == (False, at_import, 3)
    assert reason in errors


@pytest.mark.parametrize(("expected", "starts"), [("json.decoder", True), ("json.missing", False), ("missing", False)])
def test_a_build_with_other_children_gets_them_as_usual_and_no_spare_stays(tmp_path, expected, starts):
    told, errors = launch(tmp_path, EXPECTED=expected)
    assert not told["is_spare"] and ("no spare has imported it" in errors) == starts


def test_what_the_same_import_sets_in_both_processes_is_no_change():
    at_start, after_imports = {"A": "1", "GONE": "1"}, {"A": "1", "GONE": "1", "BOTH": "2", "ONLY_SPARE": "3"}
    assert changed_variables(at_start, after_imports, {"A": "1", "BOTH": "2", "NEW": "4"}) == {"GONE": None, "NEW": "4"}
