"""A report as text, as a page and as JSON."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from compile_attn import Report

STORED = (Path(__file__).parent / "report_v1.json").read_text()  # Never regenerate it.
REPORT = Report.from_json(STORED)
HOSTILE = '<script>alert("x")</script> & <img src=x onerror=y> \x1b[2J'


def with_hostile_text():
    sites = [
        replace(
            x, module=HOSTILE, also_in=(), reason=x.reason and replace(x.reason, source=HOSTILE)
        )
        for x in REPORT.sites
    ]
    breaks = [replace(x, source=HOSTILE, reason=HOSTILE) for x in REPORT.graph_breaks]
    return Report(tuple(sites), tuple(breaks), (HOSTILE,))


def test_version_1_opens_whole():
    stored = json.loads(STORED)
    later_fields = {"gain": None, "strategy": None, "bytes_sent": 0}
    stored["sites"] = [site | later_fields for site in stored["sites"]]
    assert json.loads(REPORT.to_json()) == stored
    assert Report.from_json(REPORT.to_json()) == REPORT
    assert REPORT.graph_breaks[0].location.line == 21


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_a_windows_shell_saved(encoding):
    assert Report.from_json(STORED.encode(encoding)) == REPORT


def test_json_whose_numbers_another_tool_wrote_with_a_point():
    document = json.loads(STORED, parse_int=float)
    assert "32 MiB" in str(Report.from_json(json.dumps(document)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"version": 2}', "version 2"), ('{"version": 1}', "no 'graph_breaks'"), ("{", "Expecting")],
)
def test_json_that_cannot_be_read(text, cause):
    with pytest.raises(ValueError, match=f"cannot read this report: .*{cause}"):
        Report.from_json(text)


@pytest.mark.parametrize("columns", [80, 50])
def test_text_fits_the_terminal_and_folds_layers(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = str(REPORT)
    assert max(map(len, text.splitlines())) <= columns
    assert "Fused: 3 sites\n  in       layers.{0-1,3}\n" in text
    assert text.index("cuts attention in two") < text.index("Not fused") < text.index("Fused")


def test_text_cannot_steer_the_terminal():
    assert "\\x1b[2J" in (text := str(with_hostile_text())) and "\x1b" not in text


def test_names_and_source_stay_text_in_a_page_that_needs_no_other_file():
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(with_hostile_text().to_html())
    assert not any(tag == "script" or {"src", "href"} & set(given) for tag, given in tags)
    assert sum(tag == "svg" for tag, _ in tags) == 2
    assert texts.count(HOSTILE) == 6


def test_saving(tmp_path):
    REPORT.save(tmp_path / "report.json")
    REPORT.save(tmp_path / "report.html")
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        REPORT.save(tmp_path / "report.txt")
    assert Report.from_json((tmp_path / "report.json").read_bytes()) == REPORT
    assert REPORT._repr_html_() in (tmp_path / "report.html").read_text()
    assert len(list(tmp_path.iterdir())) == 2
