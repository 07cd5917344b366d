"""Our logger. As a child of vLLM's, it follows vLLM's level, format and handlers."""

import logging

logger = logging.getLogger("vllm.kvresume")


def _prefix(record: logging.LogRecord) -> bool:
    record.msg = f"kvresume: {record.msg}"
    return True


logger.addFilter(_prefix)
