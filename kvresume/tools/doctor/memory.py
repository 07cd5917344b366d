"""Checks ``host_memory`` against what the host has and what the model needs."""

from collections.abc import Iterator

from kvresume.connectors.host.limits import memory_limits
from kvresume.connectors.host.share import Needs, has_room_for, plan_share
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.settings import MEMORY_STORE, Settings, size_text
from kvresume.tools.doctor.facts import ModelLayout
from kvresume.tools.doctor.setup import Finding, Level, Setup

CHECK = "memory"
_UNKNOWN_POOL_BYTES = 2**60
"""The machine's limits then decide alone."""


def check_memory(setup: Setup) -> Iterator[Finding]:
    settings, model = setup.settings, setup.facts.layout
    if given_bytes := settings.given_host_bytes:
        yield _against_the_host(given_bytes, model.local_engines if model else 1)
        if model:
            yield _against_the_model(settings, model, given_bytes)
    elif model:
        yield from _check_auto(settings, model, has_gpu=setup.facts.device != "cpu")
    else:
        fullest = min(memory_limits(), key=lambda room: room.free_bytes)
        text = f"host_memory is auto, and {fullest.owner} has {size_text(fullest.free_bytes)} free."
        yield Finding(CHECK, Level.OK, f"{text} What it comes to depends on the model.")


def _against_the_host(given_bytes: int, engines: int) -> Finding:
    needed_bytes = given_bytes * engines
    needs = f"host_memory takes {size_text(needed_bytes)}"
    if engines > 1:
        needs += f" over {engines} data-parallel engines"
    rooms = memory_limits()
    smallest = min(rooms, key=lambda room: room.total_bytes)
    fullest = min(rooms, key=lambda room: room.free_bytes)
    free = f"{fullest.owner} has {size_text(fullest.free_bytes)} free"
    lower = f"Lower host_memory to {max(fullest.free_bytes // 2 // engines // 2**20, 1)}MiB or so"
    if needed_bytes >= smallest.total_bytes:
        text = f"{needs}, and {smallest.owner} has {size_text(smallest.total_bytes)} in all."
        return Finding(CHECK, Level.ERROR, text, f"{lower}, or give the engine more memory.")
    if needed_bytes > fullest.free_bytes:
        fix = f"{lower}, unless what uses the memory now is the engine that you will replace."
        return Finding(CHECK, Level.WARNING, f"{needs}, and {free}.", fix)
    return Finding(CHECK, Level.OK, f"{needs}, and {free}.")


def _check_auto(settings: Settings, model: ModelLayout, *, has_gpu: bool) -> Iterator[Finding]:
    """Plans as the first rank will. That rank finds less memory free, once vLLM has started."""
    layout = model.layout
    minimum_bytes = _minimum_bytes(model)
    if not has_room_for(minimum_bytes * model.host_ranks):
        text = f"Too little memory is free for this model's {size_text(minimum_bytes)} a rank."
        fix = "Give the engine more memory, or checkpoints will be off."
        yield Finding(CHECK, Level.ERROR, text, fix)
        return
    shares = layout.writers and settings.host_mode == "cache" and settings.store != MEMORY_STORE
    num_shards = min(
        (group.shard_ranks for group in layout.groups if not group.is_state), default=1
    )
    needs = Needs(
        model.pool_blocks * max(map(max, layout.page_bytes)) or _UNKNOWN_POOL_BYTES,
        minimum_bytes,
        local_ranks=model.host_ranks * max(model.local_engines, 1),
        has_gpu=has_gpu,
        num_peers=max(min(model.stage_ranks, model.host_ranks) // num_shards - 1, 0)
        if shares
        else 0,
        later_bytes=model.later_bytes,
    )
    share = plan_share(settings, needs)
    size_bytes = share.size_bytes * model.host_ranks
    text = f"host_memory is auto, and would come to at most {size_text(size_bytes)}"
    text += f", limited by the free memory of {share.limited_by}." if share.limited_by else "."
    yield Finding(CHECK, Level.OK, text)
    yield _against_the_model(settings, model, size_bytes)


def _against_the_model(settings: Settings, model: ModelLayout, size_bytes: int) -> Finding:
    minimum_bytes = _minimum_bytes(model) * model.host_ranks
    minimum = f"{-(-minimum_bytes // 2**20)}MiB"
    if size_bytes < minimum_bytes:
        text = f"host_memory is under this model's minimum, {minimum}."
        return Finding(CHECK, Level.ERROR, text, f"Set host_memory to {minimum} or more.")
    text = f"This model's minimum is {minimum}."
    if settings.host_mode == "buffer":
        return Finding(CHECK, Level.OK, text)
    budgets = _budgets(model, size_bytes // model.host_ranks)
    room_bytes = min(budget.object_room_bytes for budget in budgets) * len(budgets)
    is_lasting = settings.store != MEMORY_STORE
    yardstick = model.yardstick(is_lasting=is_lasting)
    text += f" Host memory has room for {yardstick.holds(room_bytes)}."
    if not (cause := yardstick.shortfall(room_bytes)):
        return Finding(CHECK, Level.OK, text)
    fix = "Raise host_memory" if settings.given_host_bytes else "Give the engine more memory"
    if not is_lasting:
        text += f" That is too small to help much: {cause}."
        return Finding(CHECK, Level.WARNING, text, f"{fix}, or set a store.")
    text += " Restores will mostly read the store."
    if room_bytes < yardstick.conversation_bytes:
        return Finding(CHECK, Level.WARNING, text, f"{fix}, unless the store is fast enough.")
    return Finding(CHECK, Level.OK, text)


def _minimum_bytes(model: ModelLayout) -> int:
    """For each rank."""
    return max(budget.minimum_bytes for budget in _budgets(model, 0))


def _budgets(model: ModelLayout, share_bytes: int) -> list[HostBudget]:
    return [HostBudget(share_bytes, list(filter(None, sizes))) for sizes in model.layout.page_bytes]
