from types import SimpleNamespace

from tidegate.adapters.nans.ladder import STEPS_BETWEEN_RESTARTS, Ladder, Remedy, Verdict


def test_the_request_with_the_most_faults_sets_the_remedy_and_none_fails_before_a_restart():
    ladder, first, second = Ladder(follows_restart=False), SimpleNamespace(id=1), SimpleNamespace(id=2)
    verdicts = [ladder.climb(requests) for requests in ([first], [second], [second, SimpleNamespace()], [second])]
    assert [verdict.remedy for verdict in verdicts] == ["recompute", "recompute", "flush", "restart"]
    assert not any(verdict.failing for verdict in verdicts)


def test_after_a_restart_only_the_request_itself_pays_until_the_engine_has_served_for_a_while():
    ladder, lasting, new = Ladder(follows_restart=True), SimpleNamespace(id=1), SimpleNamespace(id=2)
    assert ladder.climb([lasting]) == Verdict(Remedy.RECOMPUTE, [])
    assert ladder.climb([new, lasting]) == Verdict(Remedy.RECOMPUTE, [lasting])
    for _ in range(STEPS_BETWEEN_RESTARTS):
        ladder.count_step()
    assert [ladder.climb([new]).remedy for _ in range(2)] == ["flush", "restart"]
