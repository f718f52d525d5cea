"""What `budget`, `plan` and `status` show, and what they leave out."""

import dataclasses
import re

from tests.support.samples import GIB, MIB, SAMPLES, confirmation, own_gpus
from tests.support.simulation import Simulation
from tidegate.controller.admin import views
from tidegate.controller.admin.client import as_json
from tidegate.controller.budget import plans, reports
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.warm_up import late_bytes, settle
from tidegate.controller.cli import render
from tidegate.controller.config.values import KvPin


def shown(request):
    """`budget` after a warm-up that took 100 MiB more than planned, and `plan` on that boot's report."""
    agreed = agree(offers := own_gpus(20, 12), request)
    confirmations = {rank: confirmation(offer, agreed.kv_tokens, 100 * MIB) for rank, offer in offers.items()}
    late = late_bytes(offers, confirmations)
    stored = reports.load(SAMPLES / "boot-report-v1.json")
    outcome = dataclasses.replace(stored.outcome, late_bytes=tuple(late.values()))
    report = dataclasses.replace(stored, request=request, offers=tuple(offers.values()), outcome=outcome)
    budgets = (settle(offers, request, agreed, confirmations, 2048), plans.plan(report, request))
    return [render.budget(as_json(views.budget(budget, report))) for budget in budgets]


def row(name, text):
    return re.search(rf"^- {name} (.*)", text, re.MULTILINE)[1].split()


def test_budget_and_plan_have_the_same_cushion_one_unit_and_nothing_empty():
    budget, plan = shown(BudgetRequest(GIB))
    assert row("cushion", budget) == row("cushion", plan) == ["320", "MiB", "320", "MiB", "set"]
    assert row("correction", budget)[:2] == ["-100", "MiB"] and "rank 1 (limiting)" in budget
    assert "GiB" not in budget.partition("\n\n")[0] and "nothing" not in budget


def test_no_rank_limits_a_pinned_size():
    assert not any("limiting" in text for text in shown(BudgetRequest(GIB, KvPin(bytes=GIB))))


def test_a_cpu_has_no_graphs():
    for text in shown(BudgetRequest(GIB, on_cpu=True)):
        assert row("warm_up", text)[0] == "100" and not re.search("graphs|non_torch|allocator", text)


def test_a_model_with_no_indexer_shows_no_logits_budget_unless_it_is_pinned():
    sim = Simulation(8192, has_indexer=False)
    sim.gpu.outside = 2 * GIB
    sim.tick()
    assert "logits" not in render.status(as_json(views.status(sim.board.snapshot))) + str(sim.events()) and sim.events()
    sim.pin({"logits_budget_bytes": GIB}, [])
    assert "logits_budget_bytes=1.00 GiB (pinned)" in render.status(as_json(views.status(sim.board.snapshot)))
