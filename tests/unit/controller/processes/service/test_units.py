"""A service's unit, as the real systemd reads it and as the emulated one runs it."""

import os
import re
import subprocess

import pytest

from tests.support import systemd
from tests.support.serve import eventually
from tidegate.controller.processes.service import units

TIMEOUTS = units.Timeouts(boot_s=3600, drain_s=30.5)
ODD_WORDS = ["a b", "100%h", "it's", 'say "a"', "back\\n", "two\nlines\n[Service]", "größe", ";", "#", "ends\\"]


def write(folder, label, command, is_first=True):
    folder.mkdir(parents=True, exist_ok=True)
    (unit := folder / units.name_of(label)).write_text(units.text(label, command, is_first, TIMEOUTS, "a" * 32))
    return unit


@pytest.mark.parametrize("label", ["chat", "Qwen3.5_a-b:2"])
def test_systemd_finds_no_fault_and_reads_every_word_as_it_was(tmp_path, label):
    unit = write(tmp_path, label, [*ODD_WORDS, "${HOME}"], is_first=":" not in label)
    assert systemd.verify(unit) == ""
    read = systemd.verify(unit, "debug").partition(f"Unit {unit.name}:")[2]
    shown = r'''"a b" 100%h "it's" "say \"a\"" "back\\n" "two\nlines\n[Service]" größe ";" # "ends\\" "\$\${HOME}"'''
    assert re.search(r"Command Line: (.*)", read)[1].partition(" sh ")[2] == shown
    assert "TimeoutStopSec: 2min 31s" in read


def test_the_check_notices_a_faulty_unit(tmp_path):
    unit = write(tmp_path, "chat", ["true"])
    unit.write_text(unit.read_text().replace("OOMPolicy", "OomPolicy"))
    assert "OomPolicy" in systemd.verify(unit)


def test_ten_boots_that_time_out_fall_within_the_limit_on_starts():
    text = units.text("chat", ["true"], True, units.Timeouts(boot_s=7 * units.DAY_S, drain_s=30), "")
    limit_s, starts = (int(re.search(rf"StartLimit{key}=(\d+)", text)[1]) for key in ("IntervalSec", "Burst"))
    assert limit_s > starts * 7 * units.DAY_S


@pytest.mark.parametrize(
    ("status", "starts"), [(0, 1), pytest.param(2, 10, marks=pytest.mark.slow)], ids=["a stop", "a failure"]
)
def test_a_stop_stays_and_failures_come_to_an_end(tmp_path, status, starts):
    unit = write(tmp_path / ".config/systemd/user", "chat", ["sh", "-c", f"echo >> starts; exit {status}"])
    env = os.environ | {"HOME": str(tmp_path)}
    systemctl = systemd.stand_ins(tmp_path / "bin") / "systemctl"
    subprocess.run([systemctl, "start", unit.name], env=env, check=True)
    eventually(lambda: subprocess.check_output([systemctl, "show", unit.name], env=env) == b"dead\n", 90, 0.5)
    assert (tmp_path / "starts").read_text() == "\n" * starts
