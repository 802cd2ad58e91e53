"""The connection to the container that reads NVML, through the real docker-py."""

import gc
import threading
from contextlib import closing
from socketserver import StreamRequestHandler, UnixStreamServer

from staygpu_exporter.runtimes.docker.api import DockerApi
from staygpu_exporter.runtimes.docker.nvml_container import _ChildContainer


class Daemon(StreamRequestHandler):
    def handle(self):
        request = b"".join(iter(self.rfile.readline, b"\r\n"))
        upgraded = b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"
        self.wfile.write(upgraded if b"/attach" in request else b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")


def test_it_stays_open_whenever_the_garbage_is_collected(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/d")
    api, thresholds, closed = DockerApi(), gc.get_threshold(), []
    with UnixStreamServer(f"{tmp_path}/d", Daemon) as daemon:
        threading.Thread(target=daemon.serve_forever, args=[0.01], daemon=True).start()
        gc.freeze()  # so that each collection is quick
        try:
            for threshold in range(1, 100):
                gc.set_threshold(threshold)
                (child := _ChildContainer(api, "child")).start()
                gc.collect()
                with closing(child._socket) as connection:
                    closed += [threshold] * (connection.fileno() < 0)
        finally:
            gc.set_threshold(*thresholds)
            gc.unfreeze()
            daemon.shutdown()
    assert closed == []
