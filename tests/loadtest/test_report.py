from loadtest.report.page import html_report
from loadtest.results import FleetSample, Objective, Outcome, Run
from loadtest.summary import summarize
from loadtest.workload import ScheduledRequest


def test_text_from_a_server_stays_text_in_the_report():
    markup = "<script>alert(1)</script>"
    before = FleetSample(at_s=0, ready=1, replicas=1, desired=1, running=0, queued=0)
    after = before._replace(at_s=1, replicas=2, desired=2, reason=markup)
    outcome = Outcome.failed(ScheduledRequest(0, 1, 1), markup, total_s=1)
    run = Run(markup, duration_s=1, target=5, outcomes=[outcome], samples=[before, after])
    page = html_report([run], [summarize(run, Objective())], Objective())
    assert "<script" not in page and page.count("&lt;script&gt;") == 4
    assert "Failures a second" in page
