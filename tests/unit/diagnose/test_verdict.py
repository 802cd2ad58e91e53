import bz2
import gzip
import html
import io
import json
import lzma
import tracemalloc
from itertools import chain, pairwise, repeat, zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from staygpu_exporter.diagnose.decoding import read_text
from staygpu_exporter.diagnose.pastes import unpaste
from staygpu_exporter.diagnose.verdict import diagnose
from tests.harness import LOGS

CASES = json.loads((LOGS / "expected.json").read_text())
TEXTS = {name: (LOGS / name).read_text() for name in CASES}
LINES = sorted({line for text in TEXTS.values() for line in text.splitlines()})
LOST = TEXTS["lab-0.9.0-llamacpp-lost.log"]
STAMP = "2026-03-01T10:00:00.123456789Z"


def each_line(rewrite, ending="\n"):
    return lambda text: "".join(rewrite(line) + ending for line in text.splitlines()).encode()


FORMS = {
    "as it is": str.encode,
    "a terminal": each_line(lambda line: f"\x1b[32m{line}\x1b[0m", "\r\n"),
    "old Mac breaks": each_line(str, "\r"),
    "Compose with times": each_line(lambda line: f"\x1b[36mollama-1  | \x1b[0m{STAMP} {line}"),
    "journalctl in Japanese": each_line(lambda line: f" 3月 01 10:00:00 箱 ollama[812]: {line}"),
    "syslog over kubectl": each_line(lambda line: f"<30>1 {STAMP} node k - - [pod/ollama-5d/ollama] {line}"),
    "json-file": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr", "time": STAMP})),
    "journalctl -o json": each_line(lambda line: json.dumps({"_PID": "1", "MESSAGE": line})),
    "CRI": each_line(lambda line: f"{STAMP} stderr F {line}"),
    "CRI in parts": each_line(lambda line: f"{STAMP} stderr P {line[:30]}\n{STAMP} stderr F {line[30:]}"),
    "CRI in parts after a long question": lambda text: b"Why is it slow?\n" * 5000 + FORMS["CRI in parts"](text),
    "a Markdown quote": lambda text: b"My log:\n```\n" + each_line(lambda line: f"> {line}")(text) + b"```\nThanks",
    "a web page": lambda text: html.escape(text).encode(),
    "breaks turned to spaces": each_line(str, " "),
    "breaks lost": each_line(str, ""),
    "a CSV export": each_line(lambda line: '{},stderr,"{}"'.format(STAMP, line.replace('"', '""'))),
    "indented JSON": lambda text: json.dumps(
        [{"line": line, "at": STAMP} for line in text.splitlines()], indent=2
    ).encode(),
    "numbered lines": lambda text: "".join(f"{n:>4} | {line}\n" for n, line in enumerate(text.splitlines())).encode(),
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "a start of zeros": lambda text: bytes(3000) + text.encode(),
    "Latin-1": lambda text: text.encode("latin-1", "replace"),
    "bad bytes": lambda text: text.encode().replace(b"\n", b"\n\xff\xfe\x00\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


def read(data):
    diagnosis = diagnose(read_text(io.BytesIO(data)))
    return diagnosis, diagnosis.loads


def first_finding(text):
    return read(text.encode())[0].faults[0].examples[0]


@pytest.mark.parametrize("form", FORMS)
def test_every_case_gets_its_answer_however_it_was_saved(form):
    for name, expected in CASES.items():
        diagnosis, loads = read(FORMS[form](TEXTS[name]))
        if "record-broken" in name and form in ("breaks lost", "a CSV export", "indented JSON", "bad bytes"):
            causes = {found.examples[0].cause for found in diagnosis.faults}
            assert causes <= set(expected["causes"]), "damaged twice over, it may get no cause, but never a wrong one"
            continue
        told = " ".join(
            f"{each.summary} {each.evidence} {each.advise()}" for found in diagnosis.faults for each in found.examples
        ).lower()
        assert all(word.lower() in told for word in expected.get("mentions", [])), name
        assert not any(word.lower() in told for word in expected.get("omits", [])), name
        assert {key: value for key, value in expected.items() if key not in ("mentions", "omits")} == {
            "loads": [load.placement for load in loads],
            "causes": sorted({found.examples[0].cause for found in diagnosis.faults}),
            "restart_helps": diagnosis.restart_helps,
            "context_800": diagnosis.context_errors.get("800", 0),
        }, name


@pytest.mark.parametrize("name", CASES)
def test_evidence_stands_on_the_line_that_is_named(name):
    diagnosis, _ = read(TEXTS[name].encode())
    assert diagnosis.verdict == ("fault" if CASES[name]["causes"] else "healthy")
    for example in (example for found in diagnosis.faults for example in found.examples):
        lines = "".join(unpaste(iter([TEXTS[name]]))).splitlines()
        assert example.evidence[:100] in " ".join(lines[example.line - 1].split())


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name]["restart_helps"]])
def test_cutting_off_the_start_never_invents_a_loss(name):
    lines = TEXTS[name].splitlines(keepends=True)
    assert not any(read("".join(lines[cut:]).encode())[0].restart_helps for cut in range(len(lines)))


@pytest.mark.parametrize("size", [1, 700])
def test_line_numbers_hold_across_the_pieces_of_a_long_log(size):
    idle_lines = 20_000
    pieces = (LOST[start : start + size] for start in range(0, len(LOST), size))
    diagnosis = diagnose(chain(repeat("nothing of note\n", idle_lines), pieces))
    before_the_loss = LOST[: LOST.index("device context 800")].count("\n")
    assert diagnosis.faults[0].examples[0].line == idle_lines + before_the_loss + 1
    assert [load.line - idle_lines for load in diagnosis.loads] == [load.line for load in read(LOST.encode())[1]]


def test_a_loss_is_found_when_the_start_is_cut_off_in_mid_line():
    diagnosis, loads = read(LOST[LOST.index("device context 800") :].encode())
    assert (diagnosis.restart_helps, diagnosis.version, loads[0].placement) == (True, None, "cpu")


def test_a_release_newer_than_any_known_gets_the_newest_rules():
    diagnosis, _ = read(TEXTS["composed-0.32-lost.log"].replace("0.32.4", "7.1.0").encode())
    assert (diagnosis.version, diagnosis.state) == ("7.1.0", "fallback")


@pytest.mark.parametrize("prefix", ["", f"{STAMP} ", "ollama-1  | "])
def test_each_retry_counts_with_its_own_code_and_line(prefix):
    error = "cuda driver library failed to get device context "
    record = f'time={STAMP} level=WARN source=gpu.go:434 msg="error looking up nvidia GPU memory"\n'
    codes = [800, 800, 800, 801, 800, 800, 8000]
    diagnosis = diagnose(iter(["".join(f"{prefix}{error}{code}{record}" for code in codes)]))
    lost = diagnosis.faults[0]
    assert diagnosis.context_errors == {"800": 5, "801": 1, "other": 1}
    assert (lost.count, lost.last_line, [each.evidence for each in lost.examples]) == (5, 6, [f"{error}800"])


def test_repeats_are_folded_into_one_finding():
    (found,) = read(LOST.encode() * 3)[0].faults
    assert found.count >= 3 * LOST.count("device context 800")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (bytes(range(256)) * 40, "No line of"),
        (b"PK\x03\x04...", "unpack it first"),
        (b"\x1f\x8bnot gzip", "damaged"),
        pytest.param("\n".join(reversed(LOST.splitlines())).encode(), "`tac`", id="newest first"),
        (b"Dear diary\n", "No line of a known server"),
        (b'[GIN] 2026/02/10 - 08:30:00 | 200 | 1s | ::1 | POST "/api/chat"\n', "standard error was probably not saved"),
    ],
)
def test_what_cannot_be_judged_says_why_and_what_to_collect(data, reason):
    diagnosis, _ = read(data)
    assert diagnosis.verdict == "inconclusive"
    assert reason in diagnosis.collect
    assert "docker logs NAME" in diagnosis.collect


def shortage(free, asked, *, placed=0, ram="60 GiB"):
    record = "time=2026-01-05T10:00:00.000Z level=INFO source=s.go:1 msg="
    return f"""{record}"inference compute" library=cuda name="L4" total="24.0 GiB"
{record}"system memory" free="{ram}" free_swap="0 B"
{record}offload library=cuda layers.offload=33 memory.available="[{free} GiB]" memory.required.full="9 GiB"
{record}"starting llama server" cmd="ollama runner --model /m.gguf"
{f"load_tensors: CUDA0 model buffer size = {placed * 1024} MiB" if placed else ""}
alloc_buffer: allocating {asked * 1024} MiB on device 0: cudaMalloc failed: out of memory
{record}"error loading llama server" error="llama runner process has terminated"
"""


@pytest.mark.parametrize(
    ("log", "cause", "words"),
    [
        (
            shortage(23, 30),
            "vram_exhausted",
            "30.0 GiB on CUDA0 (L4); 23.0 GiB of 24.0 GiB was free before the load. The model is too big",
        ),
        (
            shortage(23, 6, placed=20),
            "vram_exhausted",
            "The weights fitted, but the context or the compute graph did not",
        ),
        (shortage(4, 8), "vram_exhausted", "Other programs or models held 20.0 GiB"),
        (shortage(23, 8), "vram_exhausted", "That should have fitted"),
        (shortage(23, 8, ram="3 GiB"), "host_memory_exhausted", "needs 9.0 GiB, and free RAM plus swap was 3.0 GiB"),
        (shortage(23, 8, placed=20, ram="3 GiB"), "vram_exhausted", "beside 20.0 GiB already placed"),
    ],
    ids=["model", "graph", "held", "estimate", "RAM", "graph and little RAM"],
)
def test_kinds_of_too_little_memory_are_told_apart_with_their_numbers(log, cause, words):
    assert first_finding(log).cause == cause
    assert words in first_finding(log).summary


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("CUDA error: an illegal memory access was encountered", "runner_crash"),
        ("CUDA error: out of memory", "vram_exhausted"),
        ("CUDA error: no kernel image is available for execution on the device", "unsupported_gpu"),
        ("cuda driver library failed to get device context 999", "driver_fault"),
        ("cuda driver library failed to get device context 803", "driver_mismatch"),
        ("cuda driver library failed to get primary device context 800", "gpu_access_lost"),
    ],
)
def test_an_error_after_a_good_load_gets_its_cause(error, cause):
    assert first_finding(f"{TEXTS['composed-0.32-healthy.log']}{error}\n").cause == cause


def test_each_crash_counts_once_and_a_stack_dump_is_no_further_one():
    died = 'time=2026-01-05T10:00:00Z level=ERROR source=s.go:1 msg="llama-server terminated" error="exit status 2"\n'
    crash = f"{TEXTS['composed-0.32-healthy.log']}CUDA error: unspecified launch failure\n{died}{died}"
    assert [found.count for found in read(crash.encode() * 2)[0].faults] == [2]


HEALTHY = TEXTS["composed-0.32-healthy.log"]
RECORD = "time=2026-02-10T09:00:00Z level=INFO source=s.go:1 msg="
BEGIN, END = (
    f'{RECORD}"starting llama-server" cmd="llama-server --model /b.gguf"',
    f'{RECORD}"llama-server started in 1 s"',
)
FAIL, NO_GPU = f'{RECORD}"Load failed" error="exit status 1"', f'{RECORD}"inference compute" id=cpu library=cpu'
ON_GPU, ON_CPU = (f"load_tensors: {device} model buffer size = 9 MiB" for device in ("CUDA0", "CPU"))
NO_DEVICE = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
BACKEND = 'level=INFO msg="Loading backend runner" model=ai/a'


@pytest.mark.parametrize(
    ("lines", "cause", "words"),
    [
        ([HEALTHY, BEGIN, ON_CPU, END], "no_gpu", "had found one earlier"),
        ([HEALTHY, BEGIN, "CUDA error: unspecified launch failure", ON_GPU, END], "runner_crash", "error 719"),
        ([HEALTHY, "cuda driver library failed to get device context 801"], "driver_fault", "may cure it"),
        ([BEGIN, "error loading model: unknown model architecture: 'x'", FAIL], "runner_crash", "architecture: 'x'"),
        ([BEGIN, FAIL.replace("exit", "timed out waiting")], "runner_crash", "OLLAMA_LOAD_TIMEOUT"),
        ([BEGIN, "error loading model: unable to allocate Vulkan0 buffer", FAIL], "vram_exhausted", "on Vulkan0"),
        (
            [f'{RECORD}"user overrode visible devices" CUDA_VISIBLE_DEVICES=7', NO_GPU, BEGIN, END],
            "no_gpu",
            "that variable",
        ),
        ([f'{RECORD}"llama-server GPU discovery watchdog timed out"', NO_GPU], "no_gpu", "may cure it"),
        (
            [BACKEND, "main: model loaded", BACKEND, NO_DEVICE, "main: model loaded"],
            "gpu_access_lost",
            "restart the container",
        ),
        (
            [
                "using device CUDA0 (L4) - 150 MiB free",
                "load_tensors: offloaded 0/9 layers to GPU",
                "main: model loaded",
            ],
            "vram_exhausted",
            "150 MiB was free",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_finding_says_what_the_log_allows(lines, cause, words):
    (found,) = read("\n".join(lines).encode())[0].faults
    first = found.examples[0]
    assert (first.cause, found.count) == (cause, 1)
    assert words in f"{first.summary} {first.evidence} {first.advise()}"


def test_a_failed_refresh_at_the_end_is_a_hint_and_no_fault():
    diagnosis, _ = read(f'{HEALTHY}{RECORD}"unable to refresh free memory"'.encode())
    assert (diagnosis.verdict, diagnosis.may_be_lost, read(HEALTHY.encode())[0].may_be_lost) == ("healthy", True, False)


def interleaved(**logs):
    spoken = ([f"{prefix} {line}\n" for line in lines] for prefix, lines in logs.items())
    return "".join(chain.from_iterable(zip_longest(*spoken, fillvalue=""))).encode()


@pytest.mark.parametrize("prefix", ["{}-1  |", "[pod/{}/ollama]"])
def test_two_servers_in_one_log_are_kept_apart(prefix):
    other = [HEALTHY.splitlines()[0], NO_GPU, BEGIN, NO_DEVICE, ON_CPU, END]
    diagnosis, loads = read(interleaved(**{prefix.format("gpu"): HEALTHY.splitlines(), prefix.format("cpu"): other}))
    assert (sorted(load.placement for load in loads), diagnosis.restart_helps) == (["cpu", "gpu"], False)


def test_a_routers_children_that_load_together_are_kept_apart():
    def child(name, weights):
        return [f"srv load_model: loading model '{name}'", weights, "main: model loaded"]

    log = b"starting router server\n" + interleaved(**{"[4001]": child("a", ON_GPU), "[4002]": child("b", ON_CPU)})
    assert [(load.model, load.placement) for load in read(log)[1]] == [("a", "gpu"), ("b", "cpu")]


MIXED = st.lists(st.sampled_from(LINES).map(str.encode) | st.binary(max_size=20), max_size=40)


@given(MIXED, st.sampled_from([b"\n", b"", b" ", b"\r"]), st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b'{"log":']))
@settings(max_examples=400)
def test_no_bytes_make_it_raise(pieces, separator, start):
    diagnosis, _ = read(start + separator.join(pieces))
    assert (diagnosis.verdict == "fault") == bool(diagnosis.faults)


@given(st.sampled_from(LINES), st.data())
@settings(max_examples=400)
def test_no_damage_to_a_line_makes_it_raise(line, data):
    start, end = sorted(data.draw(st.integers(0, len(line))) for _ in range(2))
    damage = data.draw(st.sampled_from(["", "9" * 5000, "-1", '"', "\\", "٣", "²", "1e999", "\0"]))
    diagnosis, _ = read(f"{shortage(4, 8)}{line[:start]}{damage}{line[end:]}\n".encode())
    assert diagnosis.verdict == "fault"


@given(st.sampled_from(sorted(CASES)), st.sampled_from(sorted(FORMS)), st.data())
@settings(max_examples=200)
def test_where_the_stream_is_cut_changes_nothing(name, form, data):
    whole = "".join(read_text(io.BytesIO(FORMS[form](TEXTS[name]))))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=30)))
    assert diagnose(whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])) == diagnose(iter([whole]))


@pytest.mark.parametrize("piece", [LOST, LOST.replace("\n", " "), "x" * 2**15], ids=["lines", "flat", "one"])
def test_memory_does_not_grow_with_the_log_or_with_a_line(piece):
    def peak(times):
        tracemalloc.start()
        assert diagnose(chain(repeat(piece, times), [LOST])).restart_helps
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < peak(100) + 2**21
