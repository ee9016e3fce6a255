"""A trace is read by what its columns mean, whoever published it."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engines.problems import BadInput
from sweeps.settings import Load
from tests.rigs.load.inputs import material_of, read_trace, write_lines


def rows(times, name="timestamp", **more):
    return write_lines("t.jsonl", ({name: time, "input_length": 60, "output_length": 5} | more for time in times))


def written(text):
    Path("t.csv").write_text(text)
    return "t.csv"


@pytest.mark.parametrize(
    "text",
    [
        "timestamp,input_length,output_length\n0,300,40\n2500,700,60\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0,300,40\n2.5,700,60\n",
        "Week 46\nArrival (ms);ISL;OSL\n10;300;40\n2510;700;60\n",
        "arrival_timestamp,prompt_size,token_size\n0,300,40\n2.5,700,60\n",
        "inter_arrival_time_s,input_toks,output_toks\n0,300,40\n2.5,700,60\n",
        '{"requests": [{"time": 0, "isl": 300, "osl": 40}, {"time": 2500, "isl": 700, "osl": 60}]}',
        "time_us,prompt_tokens,completion_tokens\n0,300,40\n2500000,700,60\n",
        "timestamp_start_unix_ms,prompt,input_tokens,output_tokens\n5,a,300,40\n2505,b,700,60\n",
        '{"created": 1700000000, "usage": {"prompt_tokens": 300, "completion_tokens": 40}}\n'
        '{"created": 1700000002.5, "usage": {"prompt_tokens": 700, "completion_tokens": 60}}\n',
        '{"time": "2025-03-02T08:00:00Z", "in": 300, "out": 40}\n'
        '{"time": "2025-03-02T08:00:02.5Z", "in": 700, "out": 60}',
        '{"input_length": 300, "output_length": 40}\n{"delay": 2500, "input_length": 700, "output_length": 60}',
    ],
)
def test_columns_are_found_by_their_meaning(text):
    trace = read_trace(written(text))
    assert [list(each) for each in (trace.arrival_s, trace.input_tokens, trace.output_tokens)] == [
        [0, 2.5],
        [300, 700],
        [40, 60],
    ]


def test_parquet_reads_with_its_dates_and_lists_and_names_a_bad_row():
    start = datetime(2025, 3, 2)
    table = {
        "timestamp": [start, start + timedelta(seconds=2.5)],
        "input_length": [40, 20],
        "hash_ids": [[1, 2, 3], [1, 4]],
    }
    pq.write_table(pa.table(table), "t.parquet")
    material = material_of(trace="t.parquet", osl=7)
    trace = material.trace
    assert (list(trace.arrival_s), list(trace.output_tokens), trace.block_tokens) == ([0, 2.5], [7, 7], 16)
    assert "take workload.osl=7" in material.warnings[0]
    pq.write_table(pa.table(table | {"input_length": [40, -1]}), "t.parquet")
    with pytest.raises(BadInput, match=r"t\.parquet, row 2: input_length is '-1'"):
        read_trace("t.parquet")
    Path("t.parquet").write_bytes(Path("t.parquet").read_bytes()[:-20])
    with pytest.raises(BadInput, match="cut short"):
        read_trace("t.parquet")


def test_settings_name_the_columns_that_cannot_be_told():
    path = written("when,a,b\n0,300,40\n3,700,60\n")
    with pytest.raises(BadInput, match=r"workload\.trace_columns"):
        read_trace(path)
    trace = read_trace(path, trace_columns={"time": "When", "input": "a", "output": "b"}, trace_time_unit="s")
    assert (list(trace.arrival_s), list(trace.output_tokens)) == ([0, 3], [40, 60])
    with pytest.raises(BadInput, match="no column c"):
        read_trace(path, trace_columns={"input": "a", "output": "c"})


@pytest.mark.parametrize(
    ("times", "span_s", "warned"),
    [
        ([0, 2.5, 6.25, 15.0], 15, True),
        ([0, 2500, 6250, 15000], 15, False),
        ([0.5, 2500.25, 15000.5], 15, False),
        (range(0, 40000, 8), 39.992, True),
        (range(0, 3600, 60), 3.54, True),
        ([0, 61.5, 123.25], 0.12325, True),
        ([0, 50_000, 100_000], 100, True),
        ([0, 2_500_000, 5_000_000], 5_000, True),
    ],
)
def test_a_unit_of_time_is_checked_against_the_rate_that_it_gives(times, span_s, warned):
    material = material_of(trace=rows(times))
    assert material.trace.arrival_s[-1] == pytest.approx(span_s)
    assert any("workload.trace_time_unit" in warning for warning in material.warnings) == warned


@pytest.mark.parametrize("times", [[0, 3, 6, 15], range(0, 3600, 3), [0, 20.5, 41.5], [0, 250_000_000]])
def test_times_that_fit_both_units_are_refused_with_both_readings(times):
    with pytest.raises(BadInput, match=r"(?s)in milliseconds, and .* in \w*seconds.*workload\.trace_time_unit"):
        read_trace(rows(times))
    assert read_trace(rows(times), trace_time_unit="s").arrival_s[-1] == times[-1]


def test_aiperfs_keys_do_not_hide_that_a_trace_counts_seconds():
    assert "267 requests/s in milliseconds" in material_of(trace=rows([0, 3, 6, 9, 15], hash_ids=[1])).warnings[0]
    assert read_trace(rows([0, 2.25], delay=0)).arrival_s[-1] == 2.25
    assert "the longest is read as 1.5 ms" in material_of(trace=rows([0.5, 1.5], "delay")).warnings[0]


def test_a_parquet_duration_has_its_own_unit():
    pq.write_table(pa.table({"time": [timedelta(0), timedelta(minutes=30)], "isl": [1, 1]}), "t.parquet")
    assert read_trace("t.parquet").arrival_s[-1] == 1800


def test_the_description_has_the_span_the_rate_and_the_lengths():
    described = material_of(trace=rows([0, 2.5, 6.25, 9.75, 15.0])).description
    assert described == "5 requests of t.jsonl over 15 s (0.27 requests/s), 60 tokens in and 5 out on average"


@pytest.mark.parametrize(("counts", "size"), [((4, 3, 7), 16), ((3, 2, 6), 16), ((1, 1, 2), 64), ((3, 2, 5), 20)])
def test_the_block_size_follows_from_the_lengths_and_the_ids(counts, size):
    records = [
        {"chat_id": n, "parent_chat_id": -1, "timestamp": n, "input_length": length, "hash_ids": [*range(count)]}
        for n, (length, count) in enumerate(zip((60, 40, 100), counts, strict=True))
    ]
    trace = read_trace(write_lines("t.jsonl", records))
    assert (trace.block_tokens, list(trace.arrival_s)) == (size, [0, 1, 2])
    assert [len(ids) for ids in trace.block_ids] == [-(-length // size) for length in (60, 40, 100)]


def test_what_is_not_replayed_is_named():
    path = written(
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n2025-03-02 08:00:00,0,640,9\n2025-03-02 08:00:01,6,2100,4\n"
    )
    images, clipped = material_of(trace=path, isl_max=1000).warnings
    assert "(NumImages) in 1 of its requests" in images
    assert clipped == "1 of the trace's prompts (50.0%) are clipped to workload.isl_max=1000."
    [columns] = material_of(trace=rows([0, 900], image_tokens=576, n=4, reasoningTokens=9, total_tokens=65)).warnings
    assert columns.endswith("not replayed: image_tokens, n, reasoningTokens.")
    assert "workload.trace_sessions=true" in material_of(trace=rows([0, 900], session_id="a")).warnings[0]


def test_coarse_times_get_a_warning_and_can_be_spread():
    path = rows([3000 * (n // 10) for n in range(100)])
    assert "steps of 3 s, so its requests arrive about 10 at once" in material_of(trace=path).warnings[0]
    material = material_of(trace=path, trace_spread=True)
    assert (len(set(material.trace.arrival_s)), material.warnings) == (100, [])
    assert material.trace_rate == pytest.approx(100 / 30, rel=0.05)


def test_a_trace_with_no_times_is_run_by_concurrency():
    material = material_of(trace=written("isl,osl\n5,5\n6,6\n"))
    assert material.load_for(Load([4], speed=[1.0])).levels[0].concurrency == 4
    with pytest.raises(BadInput, match="no pace"):
        material.load_for(Load([4], speed=[2.0]))


def test_a_folder_is_its_files_in_order_and_an_error_names_the_file():
    Path("traces").mkdir()
    for name, length in (("a", 9), ("b", "many")):
        Path(f"traces/{name}.json").write_text(json.dumps({"requests": [{"t": 0, "in": length, "out": 1}]}, indent=1))
    with pytest.raises(BadInput, match=r"traces/b\.json, line 1: in is 'many'"):
        read_trace("traces")
    before = material_of(trace="traces", trace_limit=1).hashes
    Path("traces/b.json").unlink()
    assert material_of(trace="traces").hashes != before
