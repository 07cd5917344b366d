"""The module that users name in ``kv_connector_module_path``."""

from kvresume.connectors.vllm.connector import KVResumeConnector

__all__ = ["KVResumeConnector"]
