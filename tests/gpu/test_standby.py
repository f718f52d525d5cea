import pytest

from tests.gpu.test_wrong_answers import FLAGS, serve
from tests.support.serve import eventually

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.mark.parametrize("engine", FLAGS)
def test_with_nothing_set_a_standby_takes_over_from_a_killed_rank(engine, tmp_path):
    with serve(engine, False, tmp_path) as served:
        expected = served.ready().complete("The tide", 8)["choices"][0]["text"]
        eventually(lambda: (served.json("status")["standby"] or {}).get("ready"), 180, every_s=1)
        waiting = {process.pid for process in served.processes()}
        served.kill_rank()
        assert served.complete("The tide", 8)["choices"][0]["text"] == expected
        status = served.json("status")
        assert status["generation"] == 2 and status["ranks"][0]["pid"] in waiting
