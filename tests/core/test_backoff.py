from headrace_core.backoff import Backoff


def test_the_delay_doubles_up_to_its_cap_however_many_failures_there_are():
    backoff = Backoff(first_s=2, max_s=30)
    assert [backoff.delay_s(n) for n in (1, 2, 3, 4, 5, 10**6)] == [2, 4, 8, 16, 30, 30]
