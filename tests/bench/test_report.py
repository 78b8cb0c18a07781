from html.parser import HTMLParser

import pytest

from baton.bench.files import ReportFiles
from baton.bench.page import render_page
from baton.bench.plots import BOTTOM, LEFT, RIGHT, TOP, Axis, Series, plot
from baton.bench.records import Record, Recording, Serving, percentiles
from baton.bench.report import Report, Run, read_report
from baton.bench.summary import Targets, summarise
from baton.bench.synthetic import Conversations, converse
from baton.errors import BatonError

TARGETS = Targets(first_token_s=1, p99_gap_s=0.25)
MARKUP = '"></svg><script src="//a">&amp;'


def recording(text="text"):
    """Two good requests, a late one, a stalled one, and two that did not complete. They take 10 s in all."""
    local = {"serving": Serving(route="local", reason=text, acceptance_length=2), "cached_tokens": 60}
    remote = {"serving": Serving(route="remote", transferred_bytes=500, acceptance_length=4), "cached_tokens": 0}
    recording = Recording()
    for arrival, deliveries, fields in [
        (0, [1, 1.25, 1.375], local),
        (1, [1.5], local),
        (2, [4, 4.125], remote),
        (3, [3.25, 3.375, 4.375], remote),
        (4, [4.125, 4.25], {"outcome": "failed", "error": text}),
        (5, [], {"outcome": "cancelled"}),
    ]:
        record = Record(arrival_s=arrival, prompt_tokens=100, output_tokens=len(deliveries), **fields)
        recording.add(record, deliveries, deliveries[-1] if deliveries else 10)
    return recording


def run(label="a", rate=1, simulated=False, text="text"):
    workload = converse(Conversations(count=2)).at_rate(rate)
    return Run.of(label, workload, recording(text), TARGETS, simulated=simulated, settings={text: text}, cut_short=text)


class Page(HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(render_page(Report(list(runs))))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_figures():
    summary = summarise(recording(), TARGETS)
    assert (summary.sent, summary.completed, summary.failed, summary.cancelled) == (6, 4, 1, 1)
    assert (summary.duration_s, summary.goodput, summary.attainment) == (10, 0.2, 2 / 6)
    assert (summary.requests_per_s, summary.prompt_tokens_per_s, summary.output_tokens_per_s) == (0.4, 40, 0.9)
    assert (summary.first_token_s.p50, summary.first_token_s.p99, summary.end_to_end_s.max) == (0.5, 2, 2.125)
    assert (summary.gap_s.mean, summary.gap_s.p50, summary.p99_gap_s.p50) == (1.625 / 5, 0.125, 0.25)
    assert (summary.routes, summary.errors) == ({"local": 2, "remote": 2}, {"text": 1})
    assert (summary.hit_rate, summary.transferred_bytes, summary.acceptance_length) == (0.3, 1000, 3)


def test_percentiles_are_by_nearest_rank():
    assert percentiles(range(1000, 0, -1), [0, 7, 50, 99, 99.9, 100]) == [1, 70, 500, 990, 999, 1000]
    assert percentiles(range(1, 100), [99]) == [99]


def test_points_are_placed_on_their_axes():
    drawn = plot("", Axis("", logarithmic=True), Axis("", target=10), [Series("", 0, [(1, 0), (10, 5), (100, 10)])])
    assert drawn.series[0].points == [(LEFT, BOTTOM), ((LEFT + RIGHT) / 2, (TOP + BOTTOM) / 2), (RIGHT, TOP)]
    assert [label for _, label in drawn.x.ticks] == ["1", "10", "100"]
    assert drawn.y.target == TOP


def test_text_stays_text_and_the_page_needs_no_other_file():
    page = Page(*(run(MARKUP, rate, text=MARKUP) for rate in (1, 2)))
    assert page.tags == Page(run(rate=1), run(rate=2)).tags
    assert f"{MARKUP} at 2/s" in page.text
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "url(" not in page.text


def test_a_sweep_is_plotted_over_its_rates_and_a_simulation_says_so():
    measured = Page(run("a"), run("b")).text
    assert "simulat" not in measured
    assert "offered requests per second" not in measured
    mixed = Page(*(run(label, rate, simulated=label == "b") for label in "ab" for rate in (1, 2))).text
    assert "offered requests per second" in mixed
    assert "b (simulated) at 2/s" in mixed
    assert "a (simulated)" not in mixed


def test_a_run_with_no_records_has_a_page():
    empty = Run.of("a", converse(Conversations(count=1)), Recording(), TARGETS, simulated=False, settings={})
    assert "4 not sent" in Page(empty).text


def test_files_keep_earlier_runs_and_spare_other_content(tmp_path):
    ReportFiles(tmp_path / "new" / "v1.5").add(run("a"))
    ReportFiles(tmp_path / "new" / "v1.5.html").add(run("b"))
    assert read_report(tmp_path / "new" / "v1.5.json").runs == [run("a"), run("b")]
    for name, message in [("notes.json", "not a benchmark report"), ("index.html", "would be overwritten")]:
        (tmp_path / name).write_text("{}")
        with pytest.raises(BatonError, match=message):
            ReportFiles(tmp_path / name)
