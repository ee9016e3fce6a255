import pytest

from orchestrator import api
from tests.rigs.command import ROOT
from tests.rigs.results.studies import FAST, SLOW, study


def test_folders_load_as_dataframes_and_can_be_rescored():
    first, second = study("a", "3agg", {6: FAST, 9: SLOW}, samples=2), study("b", "1p1d", {6: FAST, 9: FAST}, samples=2)
    results = api.load(first.path, "b")
    assert results.answer.startswith("Disaggregate: 1 prefill worker and 1 decode worker")
    leader = results.ranking.iloc[0]
    assert 1 < leader.to_baseline_low < leader.to_baseline <= leader.to_baseline_high
    assert (results.ranking.to_leader.tolist(), leader.recommended, leader.served_req_s) == (
        ["equal", "worse"],
        True,
        9,
    )
    assert list(results.summary.label) == ["3agg", "3agg", "1p1d", "1p1d"]
    assert results.requests.groupby(["label", "point"]).size().tolist() == [200] * 4
    assert results.ranking[["label", "rate", "best"]].to_numpy().tolist() == [["1p1d", 9, True], ["3agg", 6, False]]
    assert results.levels.set_index(["label", "rate"]).override["3agg", 9] == "topology.agg.workers=4"
    assert set(results.audits.outcome) == {"passed"}
    assert len(results.telemetry) == 5 * 3 * 2 * 2
    assert results.under(ttft_ms=9000).summary.slo_attainment.tolist() == [1] * 4
    assert results.summary.slo_attainment.tolist() == [1, 0, 1, 1]
    with pytest.raises(api.BadInput, match=r"slo\.attainment"):
        api.load(second.path).under(attainment=90)
    with pytest.raises(api.BadInput, match="did you mean ttft_ms"):
        results.under(ttft=90)


def test_an_old_folder_has_empty_tables_for_what_it_lacks():
    results = api.load(ROOT / "tests/data/run_format_1")
    assert results.telemetry.empty
    assert {"label", "metric", "value"} <= set(results.telemetry)
    assert results.summary.rate.isna().all()
