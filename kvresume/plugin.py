"""vLLM's plugin entry point, after which the connector's name alone is enough."""

from typing import Any

from kvresume.connectors.log import logger
from kvresume.connectors.vllm.api_server import name_conversations
from kvresume.connectors.vllm.patches import keep_embedding_inputs_closed, watch_new_configs

NAME = "KVResumeConnector"
MODULE = "kvresume.connectors.vllm"
OFFLOADING_CLASH = (
    "--kv-offloading-size makes vLLM replace kvresume's connector with its own: "
    "leave it out, and size kvresume's cache with the setting host_memory"
)


def register() -> None:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if NAME not in KVConnectorFactory._registry:  # vLLM may call a plugin more than once
        KVConnectorFactory.register_connector(NAME, MODULE, NAME)
        keep_embedding_inputs_closed(VllmConfig, is_only_consumer)
        watch_new_configs(VllmConfig, _before_start)
    name_conversations(is_connected)


def _before_start(config: Any) -> None:
    if config.kv_transfer_config is None or not is_connected(config.kv_transfer_config):
        return
    if config.cache_config.kv_offloading_size is not None:
        logger.warning("checkpoints are off: %s", OFFLOADING_CLASH)
        return
    from kvresume.connectors.vllm.namespace import note_buckets

    note_buckets(config)


def is_connected(transfer_config: Any) -> bool:
    """Whether kvresume is among the connectors."""
    children = transfer_config.kv_connector_extra_config.get("connectors", ())
    return NAME in (transfer_config.kv_connector, *(one.get("kv_connector") for one in children))


def is_only_consumer(transfer_config: Any) -> bool:
    """Whether kvresume is among the connectors, and no other one receives KV."""
    children = transfer_config.kv_connector_extra_config.get("connectors", ())
    others = [child for child in children if child.get("kv_connector") != NAME]
    only_send = all(child.get("kv_role") == "kv_producer" for child in others)
    return only_send and is_connected(transfer_config)
