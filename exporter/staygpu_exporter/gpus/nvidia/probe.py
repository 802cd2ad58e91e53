"""The probe: a shell in the container opens the GPU's device nodes, as a new runner would."""

import re
from collections.abc import Set

from staygpu_exporter.model.grant import CARD_NODE, CONTROL_NODE
from staygpu_exporter.model.readings import Access, Probe
from staygpu_exporter.text import plain

_CONTROL_NODES = (CONTROL_NODE, "/dev/nvidia-uvm")
_LIST_MOUNTS = (
    'while read -r _ _ _ _ at _; do case $at in /dev/nvidia*|/dev/dri/*) echo "mounted $at";; esac; '
    "done </proc/self/mountinfo && echo listed"
)
_NODE = r"(/dev/[\w/-]{1,40})"
_DENIED = re.compile(f"{_NODE}: Operation not permitted")
_BROKEN = re.compile(f"{_NODE}: (Input/output error|I/O error|No such device(?: or address)?)")  # EIO, ENODEV, ENXIO
_OPENED = re.compile(f"opened {_NODE}")
_MOUNTED = re.compile(f"mounted {_NODE}")


def probe_script(*, every_node: bool) -> str:
    """Opening a card that nobody holds sets it up, which takes seconds. The control nodes touch no card."""
    nodes = " ".join(_CONTROL_NODES)
    if every_node:
        nodes += " /dev/nvidia-uvm-tools /dev/nvidia-modeset /dev/nvidia[0-9]*"
    # `true`, unlike `:`, lets the shell go on when its redirection fails.
    opening = f'for node in {nodes}; do if [ -e "$node" ]; then true <"$node" && echo "opened $node"; fi; done 2>&1'
    return f"LC_ALL=C; {_LIST_MOUNTS}; {opening}; echo probed"


def read_probe(output: str, at: float, user_mounts: Set[str] = frozenset()) -> Probe:
    """A loss is EPERM from a node that the container was given. It can make a node for any other card by itself."""
    denied, opened, broken = _DENIED.findall(output), _OPENED.findall(output), dict(_BROKEN.findall(output))
    mounted = frozenset(_MOUNTED.findall(output)) if "listed" in output.split() else None
    given = {*_CONTROL_NODES, *((mounted or frozenset()) - user_mounts)}
    if not any(map(CARD_NODE.fullmatch, (*opened, *given))):  # without mounts to go by, it must have had some card
        given.update(filter(CARD_NODE.fullmatch, (*denied, *broken)))
    if failing := [node for node in broken if node in given]:
        return Probe(Access.BROKEN, f"opening {failing[0]} gives '{broken[failing[0]]}'", at, mounted)
    if lost := [node for node in denied if node in given]:
        return Probe(Access.DENIED, f"opening {lost[0]} gives 'Operation not permitted'", at, mounted)
    if CONTROL_NODE in opened:
        return Probe(Access.OPEN, f"{CONTROL_NODE} opens", at, mounted)
    if not output.rstrip().endswith("probed"):
        return Probe(Access.CANNOT_TELL, f"`sh` did not run in the container: {plain(output, 160)}", at)
    complaint = next((line for line in output.splitlines() if f"{CONTROL_NODE}:" in line), None)
    detail = plain(complaint or f"the container has no {CONTROL_NODE}")
    return Probe(Access.CANNOT_TELL, detail, at, mounted, has_no_nodes=not complaint)
