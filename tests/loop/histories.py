"""Random histories of a machine, as plain values that Hypothesis can shrink and a test can replay."""

from dataclasses import dataclass

from hypothesis import strategies as st

from tests.loop.ollama import EMBEDDER


@dataclass(frozen=True)
class Host:
    """The defaults are the shipped set-up on a host without systemd, and what Hypothesis shrinks towards."""

    guard: bool = False
    shell: bool = True
    pid_host: bool = True
    log_driver: bool = True
    claims_its_plan: bool = True
    amd: bool = False
    second_card: bool = False
    observe: bool = False


def _seldom(value, one_in=4):
    return st.sampled_from([not value] * (one_in - 1) + [value])


hosts = st.builds(
    Host,
    guard=st.booleans(),
    shell=_seldom(False, 6),
    pid_host=_seldom(False),
    log_driver=_seldom(False, 6),
    claims_its_plan=_seldom(False, 3),
    amd=_seldom(True, 8),
    second_card=_seldom(True),
    observe=_seldom(True),
)

_MODEL = st.sampled_from(["tiny", "tiny", "other", EMBEDDER])
_LASTING = st.sampled_from([20, 90, 400, 1500])

# Each name is a method of Simulation. The number is how often it comes, and the rest are its arguments.
_OF_THE_SERVER = {
    "load": (3, _MODEL, st.booleans()),
    "pin_with_options": (2, _MODEL, st.sampled_from([{"num_gpu": 99}, {"num_batch": 256}, {"num_thread": 3}])),
    "load_on_the_cpu": (1, _MODEL),
    "ask": (4, _MODEL, st.integers(1, 20)),
    "work": (1, _LASTING),
    "forward": (1, _LASTING),
    "withdraw": (1,),
    "unload": (1, _MODEL),
    "lose": (2,),
    "fall": (2, _MODEL, st.booleans()),
    "regain": (2,),
    "hold": (2, st.sampled_from([0, 0, 12, 18, 24])),
    "crowd_out": (3, _MODEL, st.booleans(), st.sampled_from([0, 2])),
    "restart": (1,),
    "hang": (2, _MODEL, st.sampled_from(["stopped", "silent"])),
    "freeze": (1,),
    "leak": (1,),
    "crash": (1,),
    "fail_to_start": (1, _LASTING),
}
_OF_THE_SOURCES = {
    "rotate_log": (2,),
    "break_log": (2, _LASTING),
    "stall_log": (2, _LASTING),
    "forge_a_load": (1, _MODEL),
    "silence_api": (2, _LASTING),
    "slow_probe": (1, _LASTING),
    "blind_nvml": (1, _LASTING),
    "set_clock": (1, st.sampled_from([-1800, 1800, -86400, 21600])),
    "kill_sidecar": (2, st.sampled_from([0, 30, 900])),
}
SOURCE_FAILURES = frozenset(_OF_THE_SOURCES)


def _histories(events):
    weighted = st.sampled_from([name for name, (weight, *_) in events.items() for _ in range(weight)])
    waits = st.sampled_from([10, 0, 2, 10, 40, 120, 400])
    steps = weighted.flatmap(lambda name: st.tuples(waits, st.just(name), *events[name][1:]))
    chapters = st.lists(st.lists(steps, min_size=1, max_size=8), min_size=1, max_size=8)  # longer than one flat list
    return chapters.map(lambda lists: [step for chapter in lists for step in chapter])


# Figures can be held to the machine's own only where every source works, so a share of the histories has no failure.
histories = _seldom(True).flatmap(lambda calm: _histories(_OF_THE_SERVER if calm else _OF_THE_SERVER | _OF_THE_SOURCES))
