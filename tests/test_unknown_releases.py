"""A release of vLLM that we have never seen: each name of its that we use is taken away in turn.

vLLM's own code goes on seeing the name, as it would if it had renamed it everywhere.
"""

import subprocess
import sys
from contextlib import contextmanager
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType
from unittest.mock import patch

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import KVConnectorOutput

import kvresume.connectors.vllm
from kvresume.connectors.vllm import KVResumeConnector, patches, protocols, support
from kvresume.connectors.vllm.compat import HAS_V1_RUNNER, RELEASE
from tests.rig import layouts
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.test_wrong_output import adapter

OURS = str(Path(kvresume.connectors.vllm.__file__).parent)
OWNERS = ("vllm.config", "vllm.lora.request", "vllm.v1.core", "vllm.v1.request", "vllm.v1.outputs")
OWNERS += ("vllm.v1.kv_cache_interface",)


def classes_of_vllm():
    modules = [module for name, module in sys.modules.items() if name.startswith(OWNERS)]
    members = (one for module in modules for one in vars(module).values())
    classes = {
        one for one in members if isinstance(one, type) and one.__module__.startswith(OWNERS)
    }
    return {one for one in classes if not issubclass(one, Enum | tuple | BaseException)}


@contextmanager
def watched(classes, read):
    """``read`` gets each object and name that our code reads, and may raise."""

    def getattribute(self, name):
        value = object.__getattribute__(self, name)
        if sys._getframe(1).f_code.co_filename.startswith(OURS) and not name.startswith("__"):
            read(self, name)
        return value

    for one in classes:
        one.__getattribute__ = getattribute
    try:
        yield
    finally:
        for one in classes:
            del one.__getattribute__


def busy_engine(start, tmp_path, layers):
    """A wait, a restore and a reset, with most features on. Its model checks each page read."""
    options = {"layers": layers, "blocks": 40, "scheduling_policy": "priority"}
    tmp_path.mkdir()
    engine = start({"store": str(tmp_path)}, enable_lora=True, **options)
    engine.may_turn_off = True
    extras = adapter(tmp_path / "adapter", b"weights", 1) | {"session_id": "talk"}
    prompt = engine.stored_turn(tokens(4 * BLOCK + 3), reply=2, **extras)
    engine.add(tokens(2 * BLOCK, seed=1), reply=6)
    engine.step(2)
    make_room = engine.hog(engine.pool.get_num_free_blocks() - 1)
    request = engine.add(prompt, reply=2, **extras)
    engine.step(8)
    make_room()
    engine.drain()
    assert request.num_output_tokens == 2
    return engine, engine.resumed_at(request)


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, 1])
def test_engine_serves_right_tokens_without_any_one_field(start, tmp_path, log, half):
    used = {}
    start().close()  # so that all is imported
    classes = classes_of_vllm()
    with watched(classes, lambda owner, name: used.setdefault(name, set()).add(type(owner))):
        assert busy_engine(start, tmp_path / "whole", layouts.mixture)[1] == 4 * BLOCK + 4
    assert len(used) > 100
    assert {"prompt_embeds", "resumable", "num_in_flight_tokens", "load_inplace"} <= used.keys()

    has = support._has
    for hidden in sorted(used)[half::2]:

        def hide(owner, name, hidden=hidden):
            if name == hidden:
                raise AttributeError(f"no {name}", name=name, obj=owner)

        log.records.clear()

        def has_but_that(owner, need, hidden=hidden):
            """The gate looks at classes, and not at their objects."""
            is_hidden = need.partition("(")[0] == hidden and owner in used[hidden]
            return not is_hidden and has(owner, need)

        patches._ENGINES.clear()  # or the earlier engines would report its error too
        with watched(used[hidden], hide), patch.object(support, "_has", has_but_that):
            engine, _ = busy_engine(start, tmp_path / f"without {hidden}", layouts.mixture)
            engine.close()
        warnings = log.warnings()
        assert len(warnings) == 1, (hidden, warnings)
        assert hidden in warnings[0], warnings


TABLES = support._FOR_CHECKPOINTS, support._FOR_RESERVATIONS
TABLES += patches.FOR_CHECKPOINTS, patches.FOR_RESERVATIONS
NEEDS = [(path, need) for table in TABLES for path, names in table.items() for need in names]


@pytest.mark.parametrize(("path", "need"), NEEDS)
def test_gate_notices_each_name_and_each_parameter_that_it_lists(monkeypatch, path, need):
    name, is_method, parameters = need.partition("(")
    listed = f"{path.partition(':')[2]}.{need}"
    resolve, real = support._resolve, support._resolve(path)

    def missing_with(members):
        names = {one: getattr(real, one, None) for one in (*dir(real), *fields) if one != name}
        names = {one: value for one, value in names.items() if not one.startswith("_")}
        changed = type("Changed", (), names | members)
        monkeypatch.setattr(support, "_resolve", lambda p: changed if p == path else resolve(p))
        found = support.check_engine()
        return found.for_checkpoints + found.for_reservations

    fields = getattr(real, "__dataclass_fields__", ())
    assert missing_with({}) == [listed]
    if is_method and parameters != "...)":
        assert missing_with({name: lambda self, other_parameter: None}) == [listed]


def test_gate_lists_every_hook_of_ours_that_restores_rest_on():
    listed = {need.partition("(")[0] for _, need in NEEDS}
    hooks = {name for name in vars(KVResumeConnector) if hasattr(base.KVConnectorBase_V1, name)}
    assert {name for name in hooks - listed if not name.startswith("_")} <= {
        # vLLM's default for each is safe, or ours does nothing, or it only reports.
        *("requires_kv_delivery", "has_unordered_loads", "supports_transfer_polling", "shutdown"),
        *("may_load_async", "request_finished"),
        *("start_load_kv", "wait_for_layer_load", "save_kv_layer"),
        *("get_kv_connector_stats", "build_kv_connector_stats", "build_prom_metrics"),
        *("take_events", "get_external_cache_hit_sources"),
        "unregister_kv_caches",  # without it, an engine that can sleep unannounced is refused
    }


@pytest.mark.parametrize("hook", ["get_num_new_matched_tokens", "on_new_request"])
def test_hook_that_gains_a_parameter_is_left_to_vllm(start, log, monkeypatch, hook):
    monkeypatch.setattr(base.KVConnectorBase_V1, hook, lambda self, request, *, tier: None)
    engine = start()
    call = getattr(engine.connector, hook)
    setattr(engine.connector, hook, lambda request, *_: call(request, tier=1))
    assert engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 0
    (warning,) = log.warnings()
    assert f"checkpoints are off: this vLLM is missing APIs: KVConnectorBase_V1.{hook}(" in warning


def test_replaced_method_with_other_parameters_is_not_replaced(start, log, monkeypatch):
    allocate = KVCacheManager.allocate_slots
    monkeypatch.setattr(KVCacheManager, "allocate_slots", lambda *a, **k: allocate(*a, **k))
    engine = start()
    assert "allocate_slots" not in vars(engine.manager)
    assert engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 73
    (warning,) = log.warnings()
    assert "going on without reservations" in warning
    assert "KVCacheManager.allocate_slots(" in warning


def test_recurrent_model_with_drafts_and_graphs_is_checkpointed_on_either_runner(start):
    def with_graphs(config):
        config.model_config.enforce_eager = False

    engine = start(layers=layouts.recurrent, drafts=2, blocks=48, edit=with_graphs)
    assert engine.restored[engine.turn(engine.stored_turn(tokens(70))).request_id] == 70


def test_protocols_name_only_what_vllm_has(start):
    engine = start()
    request = engine.add(tokens(20))
    objects = {
        protocols.Request: request,
        protocols.Block: engine.pool.blocks[1],
        protocols.Blocks: engine.manager.empty_kv_cache_blocks,
        protocols.Pool: engine.pool,
        protocols.Manager: engine.manager,
        protocols.Step: engine.dispatch(),
        protocols.WorkerOutput: KVConnectorOutput(),
        protocols.Config: engine.scheduler.vllm_config,
        protocols.CacheConfig: engine.scheduler.kv_cache_config,
    }
    own = [
        x for x in vars(protocols).values() if getattr(x, "__module__", "") == protocols.__name__
    ]
    assert set(own) == objects.keys()
    lacking = {
        name
        for protocol, real in objects.items()
        for name in (*protocol.__annotations__, *vars(protocol))
        if not name.startswith("_") and not hasattr(real, name)
    }
    if RELEASE >= (0, 34):  # it is read only before then
        lacking.discard("skip_reading_prefix_cache")
    if not HAS_V1_RUNNER:
        lacking.discard("use_v2_model_runner")
    later = {"skip_reading_external_kv": (0, 34), "has_failed_kv_load": (0, 36)}
    assert lacking == {name for name, first in later.items() if first > RELEASE}


def test_vllm_gets_its_own_methods_back_after_an_internal_error(start):
    def replaced():
        members = (*vars(engine.manager).items(), *vars(engine.pool).items())
        return {name for name, one in members if isinstance(one, FunctionType | partial)}

    engine = start(scheduling_policy="priority")
    listed = [patches.FOR_RESERVATIONS[patches.MANAGER]]
    listed += [patches.FOR_CHECKPOINTS[owner] for owner in (patches.MANAGER, patches.POOL)]
    assert replaced() == {need.partition("(")[0] for needs in listed for need in needs}
    engine.expected_failure = "internal error (KeyError)"
    engine.connector._guard.failed(KeyError("injected"))
    assert replaced() == set()


CHANGED_BEFORE_WE_LOAD = """
import abc, sys, types
from vllm.distributed.kv_transfer.kv_connector.v1 import base, metrics
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
for name in ("Metadata", "WorkerMetadata", "HandshakeMetadata", "TransferResults", "Role"):
    globals()[name] = vars(base).pop(f"KVConnector{name}")
del base.SupportsHMA, metrics.KVConnectorStats, metrics.KVConnectorPromMetrics
base.KVConnectorBase_V1.new_hook = abc.abstractmethod(lambda self: None)
abc.update_abstractmethods(base.KVConnectorBase_V1)

from kvresume.connectors.vllm import KVResumeConnector
settings = {"store": "memory", "status_port": "off"}
transfer = types.SimpleNamespace(kv_connector_extra_config=settings, kv_role="kv_both")
config = types.SimpleNamespace(kv_transfer_config=transfer)
connector = KVResumeConnector(config, Role.SCHEDULER, None)
assert connector.get_num_new_matched_tokens(None, 0) == (0, False)
assert connector.get_kv_connector_stats() is None
assert connector.build_prom_metrics(config, {}, [], {}) is None
print(connector.report_status()["off_reason"])
"""


@pytest.mark.slow
def test_connector_loads_without_the_classes_that_it_extends():
    output = subprocess.check_output([sys.executable, "-c", CHANGED_BEFORE_WE_LOAD], text=True)
    reason = output.splitlines()[-1]
    for name in ("SupportsHMA", "KVConnectorWorkerMetadata", "a default for new_hook"):
        assert name in reason
