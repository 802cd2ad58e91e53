import re

import pytest

from staygpu_exporter.diagnose import pastes
from staygpu_exporter.engines.catalog import ENGINES, scanner
from staygpu_exporter.engines.ggml import rules as ggml
from staygpu_exporter.engines.gin import read_requests
from staygpu_exporter.logs.scanner import Scanner
from staygpu_exporter.model import facts
from staygpu_exporter.model.rules import Record
from tests.unit.engines.meanings import MEANINGS

RECORD = "time=2026-01-05T10:00:00.000Z level=INFO source=server.go:1 "
RULES = [(None, rule) for rule in ggml.RULES] + [(engine, rule) for engine in ENGINES for rule in engine.rules]


def facts_in(text):
    return [record.fact for record in scanner().scan(text)]


@pytest.mark.parametrize(("engine", "rule"), RULES, ids=[rule.sample[:50] for _, rule in RULES])
def test_each_sample_is_read_by_its_own_rule_and_means_what_it_says(engine, rule):
    line = f"{RECORD}{rule.sample}\n" if isinstance(rule, Record) else f"{rule.sample}\n"
    meanings = [meaning for words, meaning in MEANINGS.items() if words in rule.sample]
    assert len(meanings) == 1, "give this sample one row in tests/unit/engines/meanings.py"
    kind, fields = meanings[0]
    for (entry,) in (scanner().scan(line), Scanner({engine: [rule]}).scan(line)):
        assert (entry.engine, type(entry.fact)) == (engine, kind)
        assert {name: getattr(entry.fact, name) for name in fields} == fields


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.name)
def test_an_engine_reads_on_past_the_lines_of_every_other(engine):
    others = "".join(f"{RECORD * isinstance(rule, Record)}{rule.sample}\n" for _, rule in RULES)
    own = engine.rules[0].sample
    *_, last = scanner(engine).scan(
        f"{others}level=info msg=hello\n{RECORD * isinstance(engine.rules[0], Record)}{own}"
    )
    assert (last.engine, last.line) == (engine, others.count("\n") + 2)


def test_each_line_rule_starts_with_a_literal():
    """The regex engine can skip ahead only if every choice does. Otherwise the scan takes twice as long."""
    patterns = [rule.pattern for _, rule in RULES if not isinstance(rule, Record)]
    assert [pattern for pattern in patterns if re._parser.parse(pattern)[0][0] is not re._parser.LITERAL] == []


def test_each_possessive_group_is_atomic():
    """Debian 12's Python 3.11.2 misreads a plain one."""

    def plain_groups(node):
        if isinstance(node, tuple) and node[0] is re._parser.POSSESSIVE_REPEAT:
            body = node[1][2]
            if body.getwidth() != (1, 1) or len(body) > 1:
                yield from [body] * ([op for op, _ in body] != [re._parser.ATOMIC_GROUP])
        if isinstance(node, tuple | list | re._parser.SubPattern):
            for child in node:
                yield from plain_groups(child)

    assert list(plain_groups(re._parser.parse("a(b|(?:(?!c).)*+)")))
    for pattern in (scanner()._any_record, scanner()._any_message, pastes._CUT_ENTRY):
        assert list(plain_groups(re._parser.parse(pattern.pattern))) == []


def test_a_context_error_and_the_record_glued_to_it_are_both_read():
    glued = f'cuda driver library failed to get device context 800{RECORD}msg="error looking up nvidia GPU memory"\n'
    assert [type(fact) for fact in facts_in(glued)] == [facts.ContextError, facts.RefreshFailed]
    assert facts_in(glued)[0].code == 800


@pytest.mark.parametrize(
    "quoting",
    [
        RECORD + 'msg="chat request" prompt="why {}"',
        RECORD + r'msg="chat request" prompt="a \"quote\" and\n{}"',
        RECORD + 'msg="{}"',
        '[GIN] 2026/02/10 - 08:30:00 | 404 |  1.2ms |  172.18.0.3 | GET      "/{}"',
        "llama_model_loader: - kv   5:  general.description str              = {}",
        "print_info: EOS token        = 2 '{}'",
    ],
)
@pytest.mark.parametrize(
    "error",
    [
        "cuda driver library failed to get device context 800",
        "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected",
    ],
)
def test_a_quoted_error_is_not_that_error(quoting, error):
    assert facts_in(error)
    assert not [fact for fact in facts_in(quoting.format(error) + "\n") if hasattr(fact, "code")]


@pytest.mark.parametrize(
    ("status", "took", "route", "seconds"),
    [
        (200, "1.5s", "/api/chat", [1.5]),
        (200, "250ms", "/v1/chat/completions", [0.25]),
        (500, "1m2s", "/api/generate", [62]),
        (499, "1h0m1.5s", "/api/embed", [3601.5]),
        (200, "500µs", "/api/embeddings", [0.0005]),
        (404, "1s", "/api/chat", []),
        (200, "1s", "/api/show", []),
    ],
)
def test_only_inference_requests_are_timed(status, took, route, seconds):
    (fact,) = facts_in(f'[GIN] 2026/02/10 - 08:30:00 | {status} | {took:>13} |  10.0.0.3 | POST     "{route}"\n')
    assert read_requests(fact.text).seconds == pytest.approx(seconds)
