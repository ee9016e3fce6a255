"""The layouts that a plan tries."""

import pytest

from engines.sim.spec import speculation_of
from tests.rigs.results.planners import QUICK, planner_for

RACK = "gpus=72 model=deepseek_r1 hardware=gb200 engine=sglang"


def test_layouts_fill_the_budget_and_pass_the_engines_rules():
    layouts = planner_for(f"{QUICK} gpus=12 model=llama70b topology.decode.tp=8").layouts
    assert {layout.name for layout in layouts} == {
        *("6agg-tp2", "3agg-tp4", "1agg-tp8"),  # one GPU cannot hold it
        *("2p-tp2_1d-tp8", "1p-tp4_1d-tp8"),
    }
    pinned = planner_for(f"{QUICK} gpus=4 topology.decode.tp=1").layouts
    assert {layout.name for layout in pinned if layout.disaggregated} == {"1p3d", "2p2d", "3p1d", "1p-tp2_2d"}
    assert ["topology=3agg-tp4", "topology.agg.max_num_batched_tokens=512"] in [each.overrides for each in layouts]


def test_the_published_layouts_of_a_rack_are_tried():
    names = {layout.name for layout in planner_for(f"{RACK} model.quantization=nvfp4").layouts}
    assert names >= {"6p-tp4_1d-dp48-ep48", "10p-tp4_1d-dp32-ep32", "6p-dp8-ep8_1d-dp24-ep24", "9agg-tp8-ep8"}


def test_tp_crosses_nodes_only_inside_an_nvlink_rack():
    def widest(line):
        return max(kind.tp for layout in planner_for(line).layouts for kind, _ in layout.teams)

    assert widest(f"{QUICK} gpus=16 model=llama70b") == 8
    assert widest(f"{RACK} model.quantization=nvfp4") == 16


@pytest.mark.parametrize(
    "words",
    [
        "model.speculative.method=mtp",
        "topology.decode.args.speculative-algorithm=EAGLE topology.decode.args.speculative-num-steps=2",
    ],
)
def test_both_kinds_of_layout_speculate(words):
    planner = planner_for(f"gpus=16 model=deepseek_r1 hardware=b200 engine=sglang {words}")
    found = {}
    for layout in planner.layouts:
        serving = layout.serving(planner.question.serving)
        writer = getattr(serving.topology, layout.teams[-1][0].role)
        found.setdefault(layout.disaggregated, []).append(speculation_of(serving, writer))
    assert found[False][0].method
    assert all(each == found[False][0] for each in found[False] + found[True])


@pytest.mark.parametrize(
    ("words", "varied"),
    [("workload=agent", True), ("workload=standard", False), ("workload=agent engine.routing=round_robin", False)],
)
def test_routing_is_varied_where_it_can_matter_and_the_user_left_it_open(words, varied):
    layouts = planner_for(f"gpus=3 engine=vllm hardware=h100 dry_run=true {words}").layouts
    assert {layout.name for layout in layouts if layout.kv_aware} == ({"3agg", "2p1d"} if varied else set())
