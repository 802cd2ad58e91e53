"""Sends one message to one URL, in a process of its own: Apprise takes tens of megabytes, and a service can hang.

Standard input has the URL and the message as JSON, and without a message the URL is only checked. The answer is null
or the fields of a `sender.Failure`. Apprise's own words are never passed on, since they quote the URL.
"""

import io
import json
import logging
import os
import re
import signal
import sys
from typing import Any

import apprise


def _send(request: dict[str, Any]) -> dict[str, Any] | None:
    if not (service := apprise.Apprise.instantiate(request["url"])):
        return {"reason": "Apprise does not accept this URL", "is_final": True}
    # If the sidecar has died meanwhile, its successor sends the message.
    if "body" not in request or os.getppid() != request["parent"]:
        return None
    if "rto=" not in request["url"]:  # after Apprise's own four seconds, a slow service would get the message twice
        service.socket_read_timeout = request["timeout"]
    complaints = io.StringIO()
    apprise.logger.addHandler(logging.StreamHandler(complaints))
    apprise.logger.setLevel(logging.WARNING)
    if apprise.Apprise(service).notify(request["body"], request["title"], request["kind"], body_format="text"):
        return None
    if status := re.search(r"error=([1-5]\d\d)\b", complaints.getvalue()):
        is_final = status[1].startswith("4") and status[1] not in ("408", "429")
        return {"reason": f"the service answered with HTTP status {status[1]}", "is_final": is_final}
    if "onnection" in complaints.getvalue():
        return {"reason": "it cannot be reached", "is_unreachable": True}
    return {"reason": "the service did not take the message"}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    request = json.load(sys.stdin)
    signal.alarm(request["timeout"])
    print(json.dumps(_send(request)), flush=True)
    os._exit(0)  # at once, since the sidecar records the delivery only when this has ended
