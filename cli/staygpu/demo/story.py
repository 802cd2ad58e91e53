"""Five scenes, again and again: a loss that the guard prevents, a move back, a restart, a hang and a hint."""

import time
from collections.abc import Callable

import structlog

from staygpu.demo.simulation import Simulation


def play(host: Simulation) -> None:
    time.sleep(0.5)
    _tell("No GPU and no Docker are involved. A client loads a model.")
    host.load()
    while True:
        for scene in (_the_guard_holds, _another_container_takes_the_card, _the_guard_cannot_help, _a_hang, _a_hint):
            _wait_for(lambda: host.on_gpu and host.guarded)
            host.answer()
            time.sleep(5)
            scene(host)


def _the_guard_holds(host: Simulation) -> None:
    _tell("1 of 5: The host runs `systemctl daemon-reload`, which takes the GPU from every unguarded container.")
    host.reload_systemd()
    time.sleep(2)
    host.load()
    _tell("Ollama is guarded, so its next load gets the GPU as usual.")


def _another_container_takes_the_card(host: Simulation) -> None:
    _tell("2 of 5: ComfyUI fills the card, and Ollama's next load lands on the CPU.")
    host.card_is_taken, host.loaded, host.on_gpu = True, False, False
    time.sleep(1.5)
    host.load()
    host.answer()
    time.sleep(3)
    _tell("ComfyUI leaves. Ollama would keep the model on the CPU for good.")
    host.card_is_taken = False


def _the_guard_cannot_help(host: Simulation) -> None:
    _tell("3 of 5: Ollama starts anew while systemd does not answer, so it is not guarded.")
    host.systemd_answers = False
    host.start_again()
    host.load()
    time.sleep(4)
    _tell("The host reloads again. A request then makes Ollama load the model on the CPU.")
    host.reload_systemd()
    time.sleep(3)
    host.load()
    host.answer()


def _a_hang(host: Simulation) -> None:
    _tell("4 of 5: The runner freezes in mid-answer. Every request would now hang for good.")
    host.is_frozen = True
    _wait_for(lambda: not host.is_frozen)


def _a_hint(host: Simulation) -> None:
    _tell("5 of 5: A client sends a prompt that is longer than the context, and Ollama cuts it without a word to it.")
    host.cut_a_prompt()
    time.sleep(5)


def _wait_for(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.2)


def _tell(what: str) -> None:
    structlog.get_logger().info(f"(simulated) {what}")
