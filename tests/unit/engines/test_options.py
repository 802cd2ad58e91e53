"""Which of a request's options each generation of Ollama's runners shows."""

import pytest

from staygpu_exporter.engines.ollama.options import options_in_request, read_runner

OWN = "ollama runner --model /m --ctx-size 4096"
LLAMA_SERVER = "/usr/lib/ollama/llama-server --model /m --port 1 --no-webui -c 4096 -np 1"


@pytest.mark.parametrize(
    ("command", "named", "shown"),
    [
        (f"{OWN} --batch-size 512 --n-gpu-layers 33 --threads 8", {}, [("num_thread", 8), ("use_mmap", True)]),
        (
            f"{OWN} --batch-size 64 --threads 2 --no-mmap --main-gpu 1",
            {"num_batch": 64, "main_gpu": 1},
            [("use_mmap", False), ("num_thread", 2)],
        ),
        ("ollama runner --model /m --port 1", {}, []),
        (f"{LLAMA_SERVER} -b 1024 -ub 1024", {}, [("num_batch", 1024), ("use_mmap", True)]),
        (
            f"{LLAMA_SERVER} -ngl 99 -t 4 --main-gpu 0",
            {"num_gpu": 99, "num_thread": 4, "main_gpu": 0},
            [("use_mmap", True)],
        ),
    ],
)
def test_on_the_command_line(command, named, shown):
    options = read_runner(command).options
    assert options.named == named
    assert list(options.shown.items()) == shown


@pytest.mark.parametrize(("batch", "named"), [(512, {}), (256, {}), (64, {"num_batch": 64})])
def test_a_batch_that_was_cut_down_to_the_context_was_not_named(batch, named):
    request = f"{{Operation:commit Parallel:1 BatchSize:{batch} KvSize:256 NumThreads:1 MainGPU:0 UseMmap:true}}"
    assert options_in_request(request, 256).named == named
