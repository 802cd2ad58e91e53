"""The parts of Docker's answers that staygpu reads. Podman leaves many out, so most have a default."""

import msgspec

from staygpu_exporter.model.container import RunId


class _Answer(msgspec.Struct, rename="pascal", kw_only=True):
    pass


class DeviceRequest(_Answer):
    driver: str = ""
    count: int = 0
    device_ids: tuple[str, ...] = msgspec.field(default=(), name="DeviceIDs")
    capabilities: tuple[tuple[str, ...], ...] = ()
    options: dict[str, str] = {}


class Device(_Answer):
    path_on_host: str = ""
    path_in_container: str = ""
    cgroup_permissions: str = ""


class RestartPolicy(_Answer):
    name: str = ""


class LogConfig(_Answer):
    type: str = ""
    config: dict[str, str] = {}


class HostConfig(_Answer):
    auto_remove: bool = False
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    cgroup_parent: str = ""
    cgroupns_mode: str = ""
    cpuset_cpus: str = ""
    cpuset_mems: str = ""
    device_cgroup_rules: tuple[str, ...] = ()
    device_requests: tuple[DeviceRequest, ...] = ()
    devices: tuple[Device, ...] = ()
    group_add: tuple[str, ...] = ()
    ipc_mode: str = ""
    links: tuple[str, ...] = ()
    log_config: LogConfig = msgspec.field(default_factory=LogConfig)
    memory: int = 0
    network_mode: str = ""
    pid_mode: str = ""
    privileged: bool = False
    restart_policy: RestartPolicy = msgspec.field(default_factory=RestartPolicy)
    runtime: str = ""
    security_opt: tuple[str, ...] = ()
    sysctls: dict[str, str] = {}
    ulimits: tuple[dict[str, str | int], ...] = ()
    userns_mode: str = ""

    @property
    def joins(self) -> dict[str, str]:
        """The kinds of namespace that it shares, each with the id or name of the container that owns it."""
        modes = {"network": self.network_mode, "PID": self.pid_mode, "IPC": self.ipc_mode}
        return {kind: mode.partition(":")[2] for kind, mode in modes.items() if mode.startswith("container:")}


class Config(_Answer):
    image: str
    env: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    stop_timeout: int = 10  # Docker's default
    tty: bool = False
    user: str = ""
    working_dir: str = ""


class RunState(_Answer):
    running: bool
    started_at: str
    finished_at: str
    error: str = ""
    paused: bool = False
    pid: int = 0
    restarting: bool = False


class Network(_Answer):
    gateway: str = ""
    network_id: str = msgspec.field(default="", name="NetworkID")
    ip_address: str = msgspec.field(default="", name="IPAddress")


class PortBinding(_Answer):
    host_ip: str = ""
    host_port: str = ""


class NetworkSettings(_Answer):
    networks: dict[str, Network] = {}
    ports: dict[str, tuple[PortBinding, ...]] = {}


class MountPoint(_Answer):
    type: str = ""
    name: str = ""
    source: str = ""
    destination: str = ""


class Details(_Answer):
    """From `docker inspect`."""

    id: str
    name: str
    state: RunState
    config: Config
    host_config: HostConfig
    created: str = ""
    image: str = ""
    path: str = ""
    args: tuple[str, ...] = ()
    mounts: tuple[MountPoint, ...] = ()
    network_settings: NetworkSettings = msgspec.field(default_factory=NetworkSettings)

    @property
    def run(self) -> RunId:
        return RunId(self.id, self.state.started_at)

    @property
    def command(self) -> str:
        return " ".join([self.path, *self.args])

    @property
    def environment(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.config.env)


class Summary(_Answer):
    """From `docker ps`."""

    id: str
    created: float = 0
    image: str = ""
    labels: dict[str, str] = {}
    names: tuple[str, ...] = ()
    state: str = ""
    host_config: HostConfig = msgspec.field(default_factory=HostConfig)  # it has only the network mode
    network_settings: NetworkSettings = msgspec.field(default_factory=NetworkSettings)

    @property
    def is_up(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def name(self) -> str:
        """A linked container has further names, of the form /other/alias."""
        return min(self.names, key=lambda name: name.count("/"), default=self.id).removeprefix("/")


class Processes(_Answer):
    processes: tuple[tuple[str, ...], ...] = ()  # each row ends in the command


class Named(_Answer):
    name: str = ""
    id: str = msgspec.field(default="", name="ID")


class Version(_Answer):
    version: str = ""
    components: tuple[Named, ...] = ()


class Info(_Answer):
    name: str = ""
    cgroup_driver: str = ""
    cgroup_version: str = ""
    kernel_version: str = ""
    discovered_devices: tuple[Named, ...] = ()


class Actor(_Answer):
    id: str = msgspec.field(default="", name="ID")
    attributes: dict[str, str] = {}


class Event(_Answer):
    action: str = ""
    time_nano: int = msgspec.field(default=0, name="timeNano")
    actor: Actor = msgspec.field(default_factory=Actor)
