"""Detects a fault of the driver or of a card, which no remedy of staygpu's cures."""

from collections.abc import Iterator

from staygpu_exporter.assess.view import View
from staygpu_exporter.model.fault import Advice, Cause, Fault
from staygpu_exporter.model.readings import Access, Gpu
from staygpu_exporter.model.value import replace
from staygpu_exporter.observe.xids import SERIOUS


def broken_driver(view: View) -> Iterator[Fault]:
    if view.observed.container.wants_gpu:
        yield from (replace(fault, of_the_host=True) for fault in _of_the_host(view))
    if (probe := view.observed.access.failed) and probe.access is Access.BROKEN:
        yield Fault(cause=Cause.DRIVER_FAULT, detail=f"In the container, {probe.detail}.", proof=probe.detail)


def _of_the_host(view: View) -> Iterator[Fault]:
    host, asked = view.host, view.observed.container.grant.cards
    if host.driver_fault is Cause.DRIVER_MISMATCH:
        proof = host.driver_detail or host.problem
        yield Fault(
            cause=host.driver_fault,
            detail="" if host.hung else _as_a_fact(proof),
            particular=Advice.DRIVER_UPGRADED,
            proof=proof,
        )
    has_its_cards = asked is not None and all(any(gpu.is_named(name) for gpu in host.gpus) for name in asked)
    problem = host.problem if host.driver_fault is Cause.DRIVER_FAULT else None if has_its_cards else host.broken_card
    if problem:
        cure = Advice.CARD_IS_GONE if host.needs_a_reboot else None
        yield Fault(cause=Cause.DRIVER_FAULT, detail=_as_a_fact(problem), particular=cure, proof=problem)
    for xid in view.xids:
        card = Gpu(uuid=xid.uuid, index=-1 if xid.index is None else xid.index, name="", driver="")
        if asked is None or not xid.uuid or any(map(card.is_named, asked)):
            proof = f"the driver reported Xid {xid.code}"
            detail = f"The driver reported Xid {xid.code} on GPU {xid.uuid if xid.index is None else xid.index}"
            detail += f": {SERIOUS.get(xid.code, 'a serious error')}."
            yield Fault(cause=Cause.DRIVER_FAULT, detail=detail, particular=Advice.SERIOUS_XID, proof=proof)


def _as_a_fact(problem: str | None) -> str:
    """A source's problem ends with its fix, after a semicolon."""
    return f"NVML says: {(problem or 'an error').partition(';')[0]}."
