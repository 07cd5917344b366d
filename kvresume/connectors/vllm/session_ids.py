"""The names that agents give their conversations, on their way from HTTP to the scheduler.

vLLM carries one string to the engine, its session id. The API server puts a client's name there
if vLLM has found none of its own. docs/monitoring.md lists the names in order.
"""

import re
from collections.abc import Iterable, Mapping

from kvresume.bridge.keys import conversation_name

_SESSION_HEADERS = "x-claude-code-session-id", "session-id", "session_id", "x-session-affinity"
_AGENT_HEADERS = "x-claude-code-agent-id", "thread-id", "thread_id"
"""Claude Code's and Codex's sub-agents send their parent's session id, and their own id here."""
_SESSION_IN_USER_ID = re.compile(r'(?:_session_|"session_id": ?")([0-9a-f-]{36})')
"""Claude Code's ``metadata.user_id``, as text or as JSON. The rest of it identifies a person."""
_LABEL = "prompt_cache_key:"


def session_id_of(headers: Mapping[str, str], body: object) -> str | None:
    """For the API server. The result is short and printable, so vLLM can send it to the engine."""
    session = _first(headers, _SESSION_HEADERS)
    match body:
        case {"metadata": {"user_id": str(user_id)}} if not session:
            session = found[1] if (found := _SESSION_IN_USER_ID.search(user_id)) else None
    if session:
        agent = _first(headers, _AGENT_HEADERS)
        # Codex's main thread has the session's id.
        return conversation_name(session if agent in (None, session) else f"{session}/{agent}")
    match body:
        case {"prompt_cache_key": str(key)} if key:
            return f"{_LABEL}{conversation_name(key)}"
    return None


def session_and_label(session_id: str | None) -> tuple[str | None, str | None]:
    """For the engine. A ``prompt_cache_key`` is only a label: many conversations may share one."""
    session_id = session_id and header_text(session_id)  # vLLM may have read it from a header
    if session_id and session_id.startswith(_LABEL):
        return None, conversation_name(session_id.removeprefix(_LABEL))
    return conversation_name(session_id), None


def header_text(value: str) -> str:
    """HTTP servers decode a header as Latin-1, and clients send UTF-8."""
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        return value


def _first(headers: Mapping[str, str], names: Iterable[str]) -> str | None:
    return next(map(header_text, filter(None, map(headers.get, names))), None)
