from engines.process import Process
from orchestrator.job import listing


def worker(name, port, gpu, wrapped=False, **fields):
    env = {"SHARED": "a b", "GPU": str(gpu)}
    wrapper = ("srun", "env", *(f"{key}={value}" for key, value in env.items())) * wrapped
    argv = (*wrapper, "serve", "model", "--long-flag-of-the-role", name.partition("-")[0], "--port", str(port))
    return Process(name, name.partition("-")[0], "node0", argv, "", (port,), (gpu,), env, **fields)


def test_what_workers_share_is_written_once_and_what_differs_for_each():
    for wrapped in (False, True):
        names = ("prefill-0", "prefill-1", "decode-0")
        text = "\n".join(listing.commands([worker(name, 80 + i, i, wrapped) for i, name in enumerate(names)]))
        assert (text.count("SHARED"), text.count("GPU=0"), text.count("serve model")) == (1, 1, 2)
        assert "# prefill-1: as prefill-0, but GPU=1 --port 81" in text


def test_additions_are_grouped_by_their_reason():
    both, one = {"--metrics": "The audits read it."}, {"A": "It is faster.", "--b": "It is faster."}
    processes = [worker("prefill-0", 1, 0, added=both), worker("decode-0", 2, 1, added=both | one)]
    assert listing.additions(processes) == [
        "  --metrics (prefill, decode): The audits read it.",
        "  A --b (decode): It is faster.",
    ]


def test_a_huge_plan_is_cut_short():
    processes = [worker(f"agg-{index}", index, index) for index in range(1000)]
    assert listing.table(processes, {})[-1] == "and 936 more, in plan.json"
    assert len(list(listing.commands(processes))) == 65
