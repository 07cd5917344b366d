"""vLLM's plugin entry point, after which the connector's name alone is enough."""

NAME = "KVResumeConnector"
MODULE = "kvresume.connectors.vllm"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if NAME not in KVConnectorFactory._registry:  # vLLM may call a plugin more than once
        KVConnectorFactory.register_connector(NAME, MODULE, NAME)
