"""The flags of `staygpu run`, which other commands share. Each is also STAYGPU_<FLAG> in the environment."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from staygpu.notify.urls import Destinations, read_destinations
from staygpu_exporter.model.value import Value
from staygpu_exporter.text import DAY, duration_in, duration_text, plain
from staygpu_watchdog.store.journal_entry import LARGEST_BUDGET

_ZONES = "/usr/share/zoneinfo"
DEFAULT_LISTEN = "127.0.0.1:11487"
_LONGEST = 366 * DAY

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Target(Value, kw_only=True):
    """Which containers to watch, through what, and whom to tell."""

    container: tuple[str, ...]
    api_urls: Mapping[str, str]
    runtime: str
    restart_marker: Path | None
    watch_all: bool
    guard: bool
    destinations: Destinations


class Duration(click.ParamType):
    name = "duration"

    def __init__(self, least: float = 0) -> None:
        self._least = least

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = value.strip()
        if (seconds := duration_in(text)) is None:
            self.fail(f"'{plain(value, 40)}' is not a duration. Write 90, 90s, 5m or 1h30m.", param, ctx)
        if not self._least <= seconds <= _LONGEST:
            self.fail(f"{text} is not between {self._least:g}s and {duration_text(_LONGEST)}.", param, ctx)
        return seconds


class _Address(click.ParamType):
    name = "host:port"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, int]:
        found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):([0-9]{1,5})", value.strip(), re.ASCII)
        if not found or int(found[3]) > 65535:
            self.fail(f"'{plain(value, 60)}' is not HOST:PORT. Write it like {DEFAULT_LISTEN}.", param, ctx)
        return found[1] or found[2] or "0.0.0.0", int(found[3])


class _Listed(click.ParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return [item.strip() for item in rv.split(",") if item.strip()]


class _Urls(click.types.StringParamType):
    name = "url"

    def split_envvar_value(self, rv: str) -> list[str]:
        """click would split at a space, which may be a password's."""
        return [rv]


class _Name(_Listed):
    name = "name"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"/?\w[\w.-]{0,254}", value, re.ASCII):
            self.fail(f"'{plain(value, 60)}' cannot be a container's name. Repeat the flag for each.", param, ctx)
        return value.removeprefix("/")


class _NamedUrl(_Listed):
    name = "name=url"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, str]:
        name, _, url = value.partition("=")
        if not (name and is_http_url(url)):
            example = "Write it like ollama=http://ollama:11434, with %2F for a / in a password."
            self.fail(f"it is not NAME=URL. {example}", param, ctx)  # it may be a secret
        return name, url.rstrip("/")


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "://" in str(value):
            self.fail("it takes a path, and not a URL.", param, ctx)
        return super().convert(value, param, ctx)


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        sendable = re.fullmatch(r"[!-~]+", url) and (parts.hostname or "").encode("idna")
        return bool(sendable) and parts.scheme in ("http", "https") and parts.port != 0 and "@" not in parts.path
    except ValueError:
        return False


def flag(name: str, meaning: str, **options: Any) -> Decorator:
    variable = "STAYGPU_" + name.removeprefix("--").replace("-", "_").upper()
    options.setdefault("show_default", True)
    return click.option(name, help=meaning, envvar=variable, show_envvar=True, **options)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "staygpu")  # noqa: PTH111


def _choice(*words: str) -> dict[str, Any]:
    return {"type": click.Choice(words, case_sensitive=False), "default": words[0]}


def _duration(default: str, least: float = 0) -> dict[str, Any]:
    return {"type": Duration(least), "default": default}


listen_flag = flag(
    "--listen",
    "Where to serve /metrics, /status and the page.",
    type=_Address(),
    default="0.0.0.0:11487" if os.environ.get("STAYGPU_IN_IMAGE") else DEFAULT_LISTEN,
)
state_dir_flag = flag(
    "--state-dir",
    "Where the history, the journal of restarts and a pause are kept.",
    type=_Path(path_type=Path, readable=False),
    metavar="DIR",
    default=_default_state_dir,
    show_default="~/.local/state/staygpu",
)
notify_flags = together(
    flag("--notify", "An Apprise URL, such as ntfys://ntfy.sh/TOPIC. Repeatable.", type=_Urls(), multiple=True),
    flag("--notify-file", "A file with one such URL on each line.", metavar="PATH"),
)
heartbeat_flag = flag(
    "--heartbeat", "A URL to GET every minute while staygpu is watching, as for healthchecks.io.", metavar="URL"
)
target_flags = together(
    flag(
        "--container",
        "A container or Compose service to watch. Repeatable. Without it, they are found by label or image.",
        type=_Name(),
        multiple=True,
    ),
    flag("--watch", "With all, every other container with an NVIDIA GPU is watched too.", **_choice("servers", "all")),
    flag(
        "--guard",
        "With auto, systemd is told of each container's GPU, so that it cannot be lost.",
        **_choice("auto", "off"),
    ),
    flag("--api-url", "A server's address, if it cannot be found. Repeatable.", type=_NamedUrl(), multiple=True),
    flag("--runtime", "What runs the containers.", **_choice("auto", "docker", "kubernetes")),
    flag(
        "--restart-marker",
        "On Kubernetes, the file that the server's liveness probe tests for.",
        type=_Path(path_type=Path, dir_okay=False, readable=False),
        metavar="PATH",
    ),
    notify_flags,
)
watch_flags = together(
    flag("--interval", "How often NVML and the processes are read.", **_duration("5s", 0.05)),
    flag(
        "--probe-interval",
        "How often the GPU is opened in each container. 0: only when the log gives a reason.",
        **_duration("15s"),
    ),
    flag(
        "--stuck-after",
        "How long a process must do nothing, and fail its checks, to count as stuck or leaked. 0: never.",
        **_duration("5m"),
    ),
)
patience_flags = together(
    flag(
        "--relapse-window",
        "A loss this soon after a restart is a relapse. Two hold the next. 0: never.",
        **_duration("2m"),
    ),
    flag(
        "--move-back-after",
        "How long there must be room before a model is moved back to the GPU. 0: never.",
        **_duration("5m"),
    ),
)
recovery_flags = together(
    flag("--mode", "With observe, staygpu changes nothing.", **_choice("restart", "observe")),
    flag("--trust-log", "Restart on a logged loss, whatever the probe says. Clients can forge one.", is_flag=True),
    flag("--drain-timeout", "How long a restart waits for requests, once a model is on the CPU.", **_duration("2m")),
    flag("--at-risk-quiet", "How long a model that is still on the GPU must be unused first.", **_duration("10m")),
    flag(
        "--max-restarts",
        "Restarts allowed per container in the window.",
        type=click.IntRange(0, LARGEST_BUDGET),
        default=3,
    ),
    flag("--restart-window", "The time that --max-restarts applies to.", **_duration("1h", 1)),
    flag("--restart-backoff", "The first pause between restarts. It doubles.", **_duration("1m")),
    patience_flags,
    flag("--preflight", "How to check that a restart can work.", **_choice("auto", "container", "nvml")),
)
log_flags = together(
    flag("--log-format", "With auto, console on a terminal and JSON elsewhere.", **_choice("auto", "json", "console")),
    flag(
        "--log-level",
        "The least serious lines to write.",
        **_choice("debug", "info", "warning", "error") | {"default": "info"},
    ),
)


def take_target(flags: dict[str, Any]) -> Target:
    return Target(
        container=flags.pop("container"),
        api_urls=dict(flags.pop("api_url")),
        runtime=flags.pop("runtime"),
        restart_marker=flags.pop("restart_marker"),
        watch_all=flags.pop("watch") == "all",
        guard=flags.pop("guard") == "auto",
        destinations=read_destinations(flags.pop("notify"), flags.pop("notify_file")),
    )


def time_zone_mistake() -> str | None:
    """The C library takes an unknown zone for UTC in silence. A rule such as CET-1CEST needs no file."""
    name = os.environ.get("TZ", "").removeprefix(":")
    # Path.is_file would raise for a directory that may not be read, or a name that is too long.
    has_a_file = os.path.isfile(Path(os.environ.get("TZDIR") or _ZONES, name))  # noqa: PTH113
    if re.match(r"(UTC|GMT)[+-]0*[1-9]", name):
        mistake = "counts hours west of Greenwich, which is the reverse of the usual sign"
    elif re.match(r"$|UTC$|[A-Za-z]+[+-]?\d|<", name) or has_a_file:
        return None
    else:
        mistake = "names no time zone, so times are in UTC"
    return f"TZ={plain(name, 60)} {mistake}. Write it like Europe/Berlin."


def unknown_variables(command: click.Command) -> list[str]:
    """A misspelt STAYGPU_MODE would otherwise allow restarts in silence. Kubernetes adds variables for Services."""
    known = {"STAYGPU_URL", "STAYGPU_IN_IMAGE", *(parameter.envvar for parameter in command.params)}
    ours = (name for name in os.environ if name.startswith("STAYGPU_") and not re.search("_PORT|_SERVICE_", name))
    return sorted(name for name in ours if name not in known)
