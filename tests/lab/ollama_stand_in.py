"""A stand-in for the server of Ollama 0.30 and later, in front of a real llama-server. See README.md.

In the image this file is /serve and /usr/bin/ollama is Python, so the process is `ollama serve`, as the real one is.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

VERSION, LLAMA_SERVER = "0.40.0", "/usr/lib/ollama/llama-server"
BLOBS = Path(os.environ.get("OLLAMA_MODELS", "/root/.ollama/models"), "blobs")
SLOTS = int(os.environ.get("OLLAMA_NUM_PARALLEL", "1"))
DEFAULT_CONTEXT, LONGEST_CONTEXT, KEEP_ALIVE, FOREVER = 4096, 8192, 300, 2**63 / 1e9
FLAGS = {"num_gpu": "-ngl", "num_thread": "-t", "num_batch": "-b"}
INFERENCE = ("/api/generate", "/v1/systemone", "/v1/audio/speech", "/v1/responses/compact")

models, runners = {}, {}  # by name
scheduler = threading.Condition()


def write(line):
    os.write(2, line.encode() + b"\n")


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def log(message, level="INFO", **fields):
    pairs = (f"{key}={json.dumps(value) if ' ' in str(value) else value}" for key, value in fields.items())
    write(" ".join([f'time={stamp(time.time())} level={level} source=stand_in.go:1 msg="{message}"', *pairs]))


def find_the_card():
    """Its name, size and free MiB, or None."""
    listed = subprocess.run([LLAMA_SERVER, "--list-devices"], capture_output=True, text=True).stdout
    found = re.search(r"CUDA0: (.+) \((\d+) MiB, (\d+) MiB free\)", listed)
    return found and found.groups()


class Model:
    def __init__(self, directory):
        self.name, self.blobs = f"{directory.name}:latest", []
        for file in sorted(directory.iterdir()):
            self.blobs.append(BLOBS / f"sha256-{hashlib.sha256(file.read_bytes()).hexdigest()}")
            shutil.copy(file, self.blobs[-1])
        self.digest = hashlib.sha256(f"{self.name}{self.blobs}".encode()).hexdigest()

    def path(self):
        """llama-server finds shards by their names, so each load gets a directory of links."""
        if len(self.blobs) == 1:
            return self.blobs[0]
        directory = Path(tempfile.mkdtemp(prefix=f".ollama-split-{self.digest[:12]}-", dir=BLOBS))
        for number, blob in enumerate(self.blobs, 1):
            os.link(blob, directory / f"model-{number:05}-of-{len(self.blobs):05}.gguf")
        return min(directory.iterdir())


class Runner:
    def __init__(self, model, options):
        self.model, self.options, self.buffers = model, options, {}
        self.users, self.keep_alive, self.expires_at = 0, KEEP_ALIVE, time.time() + KEEP_ALIVE
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = f"{LLAMA_SERVER} --model {model.path()} --port {self.port} --host 127.0.0.1 --no-webui --offline"
        command += f" -c {options['num_ctx'] * SLOTS} -np {SLOTS} --log-verbosity 4 --no-log-prefix --no-log-timestamps"
        command += "".join(f" {flag} {options[name]}" for name, flag in FLAGS.items() if name in options)

        began, now = time.time(), find_the_card()
        if card and not now:
            log("unable to refresh free memory, using old values", "WARN")
        log("using llama-server for model", model=model.blobs[0])
        log("starting llama-server", cmd=command)
        if card:
            log("gpu memory", id=0, library="CUDA", free=f"{(now or card)[2]} MiB", minimum="457.0 MiB", overhead="0 B")
        self.process = subprocess.Popen(command.split(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._listens = threading.Event()
        threading.Thread(target=self._copy_lines, daemon=True).start()
        self._listens.wait()
        self.call("/health")
        log(f"llama-server started in {time.time() - began:.2f} seconds")
        log("template selection", model=f"REGISTRY/library/{model.name}")

    def _copy_lines(self):
        for data in self.process.stdout:
            write(line := data.decode(errors="replace").rstrip("\n"))
            if found := re.search(r"(\w+) +(model|KV|compute) buffer size = +([\d.]+) MiB", line):
                self.buffers[found[1], found[2]] = int(float(found[3]) * 2**20)
            if "is listening on" in line:
                self._listens.set()
        self.process.wait()
        self._listens.set()

    def call(self, path, body=None):
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", data) as answer:
            return json.load(answer)

    def listed(self):
        """At full offload the two sizes are equal, although the input embeddings stay in RAM."""
        vram = sum(size for (device, _), size in self.buffers.items() if device == "CUDA0")
        is_whole = vram and ("CPU", "KV") not in self.buffers
        return {
            "name": self.model.name,
            "model": self.model.name,
            "digest": self.model.digest,
            "size": vram if is_whole else sum(self.buffers.values()),
            "size_vram": vram,
            "expires_at": stamp(self.expires_at),
            "context_length": self.options["num_ctx"],
            "runner": "llamacpp",
        }

    def stop(self):
        del runners[self.model.name]
        self.process.kill()
        self.process.wait()


def acquire(model, asked):
    """Other options replace a runner once it is idle, and a dead one is found only now."""
    options = {"num_ctx": DEFAULT_CONTEXT, "num_thread": 1} | {k: asked[k] for k in (*FLAGS, "num_ctx") if k in asked}
    options["num_ctx"] = min(options["num_ctx"], LONGEST_CONTEXT)
    with scheduler:
        while runner := runners.get(model.name):
            if runner.options == options and runner.process.returncode is None:
                break
            if runner.users:
                scheduler.wait()
                continue
            if runner.process.returncode is not None:
                log("llama-server process no longer running", "WARN", string="signal: killed")
            runner.stop()
        runner = runners[model.name] = runner or Runner(model, options)
        runner.users += 1
        return runner


def release(runner):
    with scheduler:
        runner.users -= 1
        if not runner.users:
            runner.expires_at = time.time() + runner.keep_alive
        scheduler.notify_all()


def expire():
    while True:
        time.sleep(0.1)
        with scheduler:
            for runner in [each for each in runners.values() if not each.users and each.expires_at <= time.time()]:
                runner.stop()


def generate(model, body):
    options, keep_alive = body.get("options", {}), body.get("keep_alive")
    if keep_alive == 0 and "prompt" not in body:
        if runner := runners.get(model.name):
            runner.keep_alive, runner.expires_at = 0, time.time()
        return {"done": True, "done_reason": "unload"}
    runner = acquire(model, options)
    try:
        if keep_alive is not None:
            runner.keep_alive = FOREVER if keep_alive < 0 else keep_alive
        if "prompt" not in body:
            return {"done": True, "done_reason": "load"}
        request = {"prompt": body["prompt"], "n_predict": options.get("num_predict", 5), "grammar": "root ::= [a-z]+"}
        timings = runner.call("/completion", request | {"ignore_eos": True})["timings"]
        return {"done": True, "prompt_eval_count": timings["prompt_n"], "eval_count": timings["predicted_n"]}
    finally:
        release(runner)


def answer(path, body):
    if path == "/api/version":
        return 200, {"version": VERSION}
    if path == "/api/ps":
        return 200, {"models": [runner.listed() for runner in list(runners.values())]}
    model = models.get(body.get("model", "").removesuffix(":latest") + ":latest")
    if model and path == "/api/show":
        info = {"general.architecture": "llama", "llama.context_length": LONGEST_CONTEXT}
        return 200, {"modelfile": f"FROM {model.blobs[0]}\n", "model_info": info, "capabilities": ["completion"]}
    if model and path in INFERENCE:
        try:
            return 200, generate(model, body)
        except OSError as error:
            log("llama-server completion error", "ERROR", error="unexpected EOF")
            return 500, {"error": str(error)}
    return 404, {"error": "not found"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        began, body = time.time(), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = answer(self.path.partition("?")[0], json.loads(body or "{}"))
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
            self.end_headers()
            self.wfile.write(data)
        took, client = f"{time.time() - began:.6f}s", self.client_address[0]
        line = f'{status} | {took:>13} | {client:>15} | {self.command:<8} "{self.path}"'
        os.write(1, f"[GIN] {time.strftime('%Y/%m/%d - %H:%M:%S')} | {line}\n".encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    BLOBS.mkdir(parents=True, exist_ok=True)
    models = {model.name: model for model in map(Model, Path("/models").iterdir())}
    host, _, port = os.environ["OLLAMA_HOST"].rpartition(":")
    log("server config", env=f"map[OLLAMA_DEBUG:INFO OLLAMA_KEEP_ALIVE:5m0s OLLAMA_NUM_PARALLEL:{SLOTS}]")
    server = ThreadingHTTPServer((host, int(port)), Handler)
    log(f"Listening on {host}:{port} (version {VERSION})")
    log("discovering available GPUs...")
    if card := find_the_card():
        sizes = {"total": f"{card[1]} MiB", "available": f"{card[2]} MiB"}
        log("inference compute", id=0, library="CUDA", name="CUDA0", description=card[0], type="discrete", **sizes)
    else:
        log("inference compute", id="cpu", library="cpu", name="cpu", description="cpu")
    log("vram-based default context", default_num_ctx=DEFAULT_CONTEXT)
    threading.Thread(target=expire, daemon=True).start()
    server.serve_forever()
