import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.topology import Role, Topology, parse_name
from orchestrator.job.placement import lay_out, place
from orchestrator.job.plan import LOCAL_NODE


def test_tp_groups_keep_to_aligned_gpus():
    topology = Topology(prefill=Role(workers=1), decode=Role(workers=1, tp=4))
    workers = place(topology, lay_out(topology, 8), {LOCAL_NODE: range(8)})
    assert [worker.shares[0].gpus for worker in workers] == [(4,), (0, 1, 2, 3)]


large_roles = st.builds(
    Role, workers=st.integers(1, 5), tp=st.sampled_from([1, 2, 4, 8, 16]), pp=st.integers(1, 3), dp=st.integers(1, 3)
)


@given(st.builds(Topology, prefill=large_roles, decode=large_roles), st.sampled_from([1, 2, 4, 6, 8]))
def test_workers_are_packed_whole_and_span_nodes_only_if_they_must(topology, node_size):
    layout = lay_out(topology, node_size)
    workers = place(topology, layout, {f"n{index}": range(layout.gpus_per_node) for index in range(layout.nodes)})
    used = [(share.node, gpu) for worker in workers for share in worker.shares for gpu in share.gpus]
    assert len(used) == len(set(used)) == topology.gpus
    assert layout.gpus_per_node <= node_size
    assert len({node for node, _ in used}) == layout.nodes
    for worker in workers:
        role, (size,) = worker.settings, {len(share.gpus) for share in worker.shares}
        assert len({share.node for share in worker.shares}) == len(worker.shares)
        assert len(worker.shares) == 1 or role.gpus_per_worker > node_size
        assert size % role.tp == 0 or role.tp > node_size


@pytest.mark.parametrize(
    ("name", "nodes", "gpus"),
    [("4p-tp2_1d-tp8", 2, 8), ("1p-tp4_5d-tp4", 3, 8), ("6p3d", 2, 5), ("3p-tp2_1d-tp4", 2, 6), ("agg-tp16", 2, 8)],
)
def test_the_fewest_nodes_and_then_the_fewest_gpus(name, nodes, gpus):
    layout = lay_out(Topology(**{role: Role(**sizes) for role, sizes in parse_name(name).items()}), 8)
    assert (layout.nodes, layout.gpus_per_node) == (nodes, gpus)
