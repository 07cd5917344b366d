"""Reads the ``store`` setting as people type it, so that no slip becomes a folder of that name."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote

from kvresume.settings.address import SCHEMES, AddressError, parse_address

MEMORY_STORE = "memory"
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
BRACED = r"\$\{([A-Za-z_]\w*)\}"
_BRACED_OR_BARE = rf"{BRACED}|\$([A-Za-z_]\w*)"
# Those of Windows, templates and shells. A URL's escapes, such as %C3%A9, are none.
OTHER_VARIABLES = r"%(?![0-9A-Fa-f]{2}%)[A-Za-z_]\w*%|\$[{(]|\{\{|`"
_SERVER = "it looks like a server: write redis://HOST:PORT"
_BUCKET = "a bucket goes in the setting pages, with a Redis URL as store"
# What the start of a relative folder can be a slip for.
_SLIPS = {
    r"(off|none|null|nil|false|no|0|disabled?|undefined)$": "kvresume can't run without a store: "
    "'memory' writes nothing to disk",
    r"(cpu|ram|dram|mem|host|(in|host|cpu)[-_ ]?memory)$": "host memory is written 'memory'",
    r"(on|true|yes|enabled?|default|auto)$": "the default folder is had by leaving store out",
    r"(s3|gs|gcs)($|:|//)": _BUCKET,
    rf"({'|'.join(SCHEMES)})($|[:;]|//)": _SERVER,
    r"(localhost|\d+(\.\d+){3})($|[:?]|/\d+$)|\[[\da-f:.]+\]|::1$": _SERVER,
    r"[^/]*:([1-9]\d{2,4}($|[/?,; ])|.*@)": _SERVER,
    r"[a-z][\w+.-]*:[/\\]": "it is neither a URL, which has ://, nor a folder on Linux",
    rf"[{_QUOTES}]": "its quote isn't closed",
}


def unquoted(text: str) -> str:
    """Strip the blanks and quotes that a shell, or a file of variables, leaves around a value."""
    found = re.fullmatch(rf"[{_QUOTES}](.*)[{_QUOTES}]", text.strip(), re.DOTALL)
    return unquoted(found[1]) if found else text.strip()


def with_variables(
    text: str, pattern: str = _BRACED_OR_BARE, escape: Callable[[str], str] = str
) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[found.lastindex or 0]
        if not os.environ.get(name):  # an empty one would turn $DISK/kv into /kv
            state = "empty" if name in os.environ else "not set"
            may_be_password = re.search("[:=]", text) and not name.isupper()
            shown = "a variable in it" if may_be_password else name
            raise AddressError(f"{shown} is {state} in the environment")
        return escape(os.environ[name])

    return re.sub(pattern, value, text)


def read_store(given: str) -> str:
    """``memory``, a URL that ``parse_address`` takes, or a folder. Raises ``AddressError``."""
    # A password may hold a $, so only the braced form is a variable there.
    credentials, at, rest = given.rpartition("@") if "://" in given else ("", "", given)
    credentials = with_variables(credentials, BRACED, lambda value: quote(value, safe=""))
    store = unquoted(credentials + at + with_variables(rest))
    if not store or re.search(r"[\0\n\r]", store):
        raise AddressError("it has a line break or a NUL" if store else "it is empty")
    if re.search(OTHER_VARIABLES, re.sub(BRACED, "", rest)):
        raise AddressError("only $NAME and ${NAME} are taken from the environment")
    if re.fullmatch(r":memory:|memory(://)?", store, re.IGNORECASE):
        return MEMORY_STORE
    if found := re.fullmatch(r"file:(?://(?:localhost)?(?=/)|(?=/[^/]))(.*)", store, re.IGNORECASE):
        return unquote(found[1])
    if "://" in store:
        return _checked_url(store)
    for pattern, cause in _SLIPS.items():
        if re.match(pattern, store, re.IGNORECASE):
            raise AddressError(f"{cause}. For a folder of this name, put ./ before it")
    try:
        Path(store).expanduser()
    except RuntimeError:
        raise AddressError("~ is followed by no user's name. Your own home is ~/") from None
    return store


def _checked_url(url: str) -> str:
    scheme = url.partition("://")[0].lower()
    if scheme == "file":
        raise AddressError("a folder's URL has three slashes, as in file:///data/kv")
    if scheme in ("s3", "s3a", "gs", "gcs"):
        raise AddressError(f"its scheme must be one of {', '.join(SCHEMES)}: {_BUCKET}")
    parse_address(url)
    return url
