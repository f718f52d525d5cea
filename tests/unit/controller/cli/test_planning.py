import json

from tests.support.samples import SAMPLES, board
from tests.support.serve import run_tidegate
from tidegate.controller.admin.server import admin_server
from tidegate.controller.config.credentials import Credentials
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.snapshot import Sized
from tidegate.workers.node.network import free_port
from tidegate.workers.spec import Address


def test_plan_tries_a_kv_size_on_the_report_of_the_running_deployment():
    address, posted = Address("127.0.0.1", free_port()), board()

    def plan(kv):
        return run_tidegate("plan", "--admin", address, "--json", "--kv", kv)

    with admin_server(address, Credentials(), posted, Commands(), None):
        assert "it has saved no boot report" in plan("auto").stderr
        posted.post(sized=Sized(None, None, str(SAMPLES / "boot-report-v1.json")))
        assert json.loads(plan("100k tokens").stdout)["budget"]["kv_tokens"] == 102400
        too_large = plan("1TiB")
        assert too_large.returncode == 2 and "memory.kv needs 1024.00 GiB" in too_large.stdout
        assert "--kv: 'lots' is not a size" in plan("lots").stderr
