"""A stand-in for DockerApi that holds containers in Docker's own JSON shape, and records calls."""

import hashlib
import json
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from staygpu_exporter.model.errors import NotFoundError
from staygpu_exporter.runtimes.docker.answers import Details, Event

STARTED = 1_700_000_000
PID = 2**22 + 1  # above the kernel's limit, so no real process has it
IMAGE_ID = "sha256:" + "ab" * 32
GPUS = [{"Driver": "", "Count": -1, "DeviceIDs": [], "Capabilities": [["gpu"]], "Options": {}}]


class Call(NamedTuple):
    method: str
    path: str
    query: dict | None = None
    body: dict | None = None
    timeout: float | None = None


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def container(name="ollama", *, image="ollama/ollama", command="/bin/ollama serve", labels=None, gpu=True, **fields):
    """As `docker inspect` prints it. A field that is a dictionary is merged into its default."""
    path, *args = command.split()
    document = {
        "Id": hashlib.sha256(name.encode()).hexdigest(),
        "Name": f"/{name}",
        "Image": IMAGE_ID,
        "Path": path,
        "Args": args,
        "State": {"Running": True, "Pid": PID, "StartedAt": stamp(STARTED), "FinishedAt": "0001-01-01T00:00:00Z"},
        "Config": {"Image": image, "Labels": labels or {}},
        "HostConfig": {"DeviceRequests": GPUS if gpu else [], "NetworkMode": "bridge"},
    }
    for key, value in fields.items():
        document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    return document


def details(document):
    return msgspec.convert(document, Details)


class FakeDocker:
    address = "unix:///nowhere"

    def __init__(self, *containers):
        self.containers = list(containers)
        self.networks = []  # their ids
        self.moved_tags = []  # the names of the containers whose image the list shows by id
        self.processes, self.logs = {}, {}  # by the container's name
        self.output = ""  # of any exec
        self.failures = {}  # the error to raise, by the end of a path or by a method
        self.during_restart = lambda: None
        self.calls = []
        self._events = []

    @property
    def writes(self):
        return [f"{call.method} {call.path}" for call in self.calls if call.method != "GET"]

    @property
    def names(self):
        return [each["Name"].removeprefix("/") for each in self.containers]

    def call_to(self, end):
        (found,) = [call for call in self.calls if call.path.endswith(end)]
        return found

    def emit(self, document, *events):
        """Each is an action, such as "die", or an action and its signal, such as "kill 15"."""
        for action, _, signal in (event.partition(" ") for event in events):
            self._events.append({"Action": action, "Actor": {"ID": document["Id"], "Attributes": {"signal": signal}}})

    def call(self, method, path, query=None, body=None, timeout=10):
        self._record(method, path, query, body, timeout)
        match method, path.split("/")[1:]:
            case "POST", ["containers", "create"]:
                self.containers.append(container(query["name"], labels=body["Labels"], State={"Running": False}))
            case "POST", ["containers", name, "start" | "stop" | "restart" as action]:
                self._find(name)["State"]["Running"] = action != "stop"
                if action == "restart":
                    self.during_restart()
            case "DELETE", ["containers", name]:
                self.containers.remove(self._find(name))
            case "GET", ["networks", network]:
                if network not in self.networks:
                    raise NotFoundError(f"network {network} not found")
            case _:
                raise AssertionError(f"unexpected call: {method} {path}")

    def get(self, path, kind, query=None):
        self._record("GET", path, query)
        match path.split("/")[1:]:
            case ["containers", "json"]:
                answer = [self._summary(each) for each in self.containers]
            case ["containers", name, "json"]:
                answer = self._find(name)
            case ["containers", name, "top"]:
                commands = self.processes.get(self._find(name)["Name"][1:], [])
                answer = {"Processes": [["root", "1", command] for command in commands]}
            case ["version" | "info"]:
                answer = {}
            case _:
                raise AssertionError(f"unexpected call: GET {path}")
        return msgspec.convert(answer, kind)

    def inspect(self, name):
        return self.get(f"/containers/{name}/json", Details)

    def events(self, query):
        self._record("GET", "/events", query)
        filters = json.loads(query["filters"])
        yield None
        for event in self._events:
            owner = event["Actor"]["ID"]
            if event["Action"] in filters["event"] and owner in filters.get("container", [owner]):
                yield msgspec.convert(event, Event)

    def log(self, name, query, *, tty):
        self._record("GET", f"/containers/{name}/logs", query)
        yield b""
        yield from self.logs.get(self._find(name)["Name"][1:], "").encode().splitlines(keepends=True)

    def execute(self, name, script, timeout=10):
        self._record("POST", f"/containers/{name}/exec", None, {"Cmd": ["sh", "-c", script]}, timeout)
        assert self._find(name)["State"]["Running"]
        return self.output

    def _record(self, method, path, *rest):
        self.calls.append(Call(method, path, *json.loads(json.dumps(rest))))
        for key, error in self.failures.items():
            if key == method or path.endswith(key):
                raise error

    def _find(self, name):
        """Like Docker, by name and then by the start of an id."""
        found = [each for each in self.containers if each["Name"] == f"/{name}"]
        found += [each for each in self.containers if each["Id"].startswith(name)]
        if not found:
            raise NotFoundError(f"No such container: {name}")
        return found[0]

    def _summary(self, document):
        state = document["State"]
        return {
            "Id": document["Id"],
            "Names": [document["Name"]],
            "Image": document["Image"] if document["Name"][1:] in self.moved_tags else document["Config"]["Image"],
            "Labels": document["Config"]["Labels"],
            "State": "paused" if state.get("Paused") else "running" if state["Running"] else "exited",
            "HostConfig": {"NetworkMode": document["HostConfig"]["NetworkMode"]},
        }
