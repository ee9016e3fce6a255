"""The first cases of each fuzzer."""

from tests.fuzz import router, stream


def test_the_router_survives_damaged_requests_and_replies_and_keeps_no_closed_connection():
    router.fuzz(range(300))


def test_a_stream_of_any_shape_gives_its_true_tpot_and_a_damaged_one_a_row_that_could_be_true():
    stream.fuzz(range(150))
