"""Other connectors beside ours under vLLM's MultiConnector, such as a prefill engine's NIXL."""

import sys
import traceback
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvresume.connectors.vllm.compat import RELEASE


def outermost_connector(connector: Any) -> Any:
    """Call while it is constructed. MultiConnector tells a child nothing of itself."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [connector, *(one for one in owners if isinstance(one, KVConnectorBase_V1))][-1]


def handshake_clash(transfer_config: Any, our_class: type) -> str | None:
    """Why checkpoints must be off, if another child of the MultiConnector has a handshake too."""
    children = transfer_config.kv_connector_extra_config.get("connectors", ())
    for child in children if RELEASE < (0, 35) else ():
        owner = KVConnectorFactory.get_connector_class(KVTransferConfig(**child))
        has_one = owner.get_handshake_metadata is not KVConnectorBase_V1.get_handshake_metadata
        if has_one and not issubclass(owner, our_class):
            return (
                f"running beside {child['kv_connector']} needs vLLM 0.35 or later, "
                "since this MultiConnector passes on only one connector's handshake"
            )
    return None
