"""What every container that staygpu creates has in common. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

from staygpu_exporter.runtimes.docker.answers import Details


def throwaway(
    like: Details, command: Sequence[str], env: Sequence[str], host_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Has that container's image and user, and no network. Docker removes it when its command ends."""
    return {
        "Image": like.image,
        "Entrypoint": command[:1],
        "Cmd": command[1:],
        "User": like.config.user,
        "Env": env,
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {**host_config, "NetworkMode": "none", "AutoRemove": True},
    }
