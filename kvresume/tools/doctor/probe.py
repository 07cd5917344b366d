"""The child process that imports vLLM. It reads a question, and writes the facts to a file."""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from pydantic import ValidationError

from kvresume.tools.doctor.facts import Facts, Question, Step

MAX_ERROR_CHARACTERS = 600


def learn(question: Question, keep: Callable[[Facts], object]) -> None:
    """Pass the facts to ``keep`` before each step, so that a crash loses only later ones."""
    facts = Facts()
    try:
        for step in _steps(question, facts):
            facts.step = step
            keep(facts)
        facts.step = Step.DONE
    except Exception as error:
        facts.failure = _describe(error)
    keep(facts)


def _steps(question: Question, facts: Facts) -> Iterator[Step]:
    yield Step.VLLM
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    facts.device = current_platform.device_type

    yield Step.CONNECTOR
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    from kvresume.connectors.vllm import KVResumeConnector, groups, neighbours, support

    found = support.check_engine()
    missing = {"checkpoints": found.for_checkpoints, "reservations": found.for_reservations}
    facts.missing = {feature: names for feature, names in missing.items() if names}
    facts.has_own_admission = bool(support.own_admission(object.__new__(KVCacheManager)))

    yield Step.LMCACHE
    importlib.import_module("kvresume.connectors.vllm.worker_side")

    yield Step.DEVICE
    if not facts.device:
        raise RuntimeError("this build of vLLM finds no device to run on")

    yield Step.FLAGS
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    arguments = _engine_arguments(question)
    # Unlike get_connector_class, this also looks for those inside a MultiConnector.
    KVConnectorFactory.supports_hma_config(arguments.kv_transfer_config)
    facts.clash = neighbours.handshake_clash(arguments.kv_transfer_config, KVResumeConnector)
    if question.model is None:
        return

    yield Step.MODEL
    config = arguments.create_engine_config()

    yield Step.LAYOUT
    from kvresume.tools.doctor.weightless import layout_of

    try:
        facts.layout = layout_of(config)
    except groups.UnsupportedError as error:
        facts.off_reason = str(error)


def _engine_arguments(question: Question) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser  # its own module has moved
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    model = [f"--model={question.model}"] if question.model else []
    return AsyncEngineArgs.from_cli_args(parser.parse_args([*model, *question.flags]))


def _describe(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ValidationError):  # its own text quotes the input, which may hold a key
        problems = error.errors()
        text = "; ".join(": ".join([*map(str, p["loc"]), p["msg"]]) for p in problems)
    return " ".join(text.split())[:MAX_ERROR_CHARACTERS]


if __name__ == "__main__":
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=Question)
    learn(asked, lambda facts: Path(sys.argv[1]).write_bytes(msgspec.json.encode(facts)))
