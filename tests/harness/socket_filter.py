"""A filter in front of Docker's socket. It takes wollomatic/socket-proxy's flags and applies them as that does:
each pattern must match a whole path, an unlisted method gets 405, and an unlisted path 403.
"""

import re
import select
import socket
import socketserver
import sys
from contextlib import suppress


class Filter(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address, docker_socket, flags):
        super().__init__(address, _Handler)
        self.docker_socket, self.allowed = str(docker_socket), {}
        for method, pattern in re.findall(r"^-allow([A-Z]+)=(.*)$", "\n".join(flags), re.MULTILINE):
            self.allowed.setdefault(method, []).append(re.compile(f"^{pattern}$"))

    def admits(self, method, path):
        admitted = any(pattern.search(path) for pattern in self.allowed.get(method, []))
        print("allowed" if admitted else "refused", method, path, flush=True)
        return admitted

    def forwarded(self, method, path):
        """A test's chance to act once Docker has the request."""


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as docker:
            head = b""
            while b"\r\n\r\n" not in head and (data := self.request.recv(65536)):
                head += data
            if b"Connection: close" not in head:  # or a second request could follow unchecked
                return
            method, target = head.decode().split()[:2]
            path = target.partition("?")[0]
            if not self.server.admits(method, path):
                status = 403 if method in self.server.allowed else 405
                self.request.sendall(
                    f"HTTP/1.1 {status} Refused\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
                )
                self.request.recv(65536)
                return
            docker.connect(self.server.docker_socket)
            docker.sendall(head)
            self.server.forwarded(method, path)
            other = {self.request: docker, docker: self.request}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


if __name__ == "__main__":
    Filter(("0.0.0.0", 2375), "/var/run/docker.sock", sys.argv[1:]).serve_forever()
