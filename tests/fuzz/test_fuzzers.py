"""The first cases of each fuzzer."""

from tests.fuzz import router


def test_the_router_survives_damaged_requests_and_replies_and_keeps_no_closed_connection():
    router.fuzz(range(300))
