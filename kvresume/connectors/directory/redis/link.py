"""Calls the directory's script on the server, each call within a deadline."""

import asyncio
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Any, Generic, TypeVar

import msgspec
import tenacity
from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvresume.connectors.directory.tree import DirectoryError, NoStoreError
from kvresume.settings.address import RedisAddress

T = TypeVar("T")
CALL_SECONDS = 5.0
INFO_SECONDS = 1.0
FORMAT_VERSION = 2
"""Of the directory's records. Manifests have a version of their own."""
_FILES = (
    *("records", "migration", "claims", "shares", "eviction", "forecast", "size"),
    *("reads", "writes", "calls"),
)
# A server that is full of pages must still let the directory evict them.
_SCRIPT = "#!lua flags=allow-oom\n" + "".join(
    (resources.files(__package__) / f"{name}.lua").read_text() for name in _FILES
)
_SCRIPT_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_FAULTS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)


class Reply(msgspec.Struct, Generic[T], array_like=True):
    result: T
    has_more: bool
    """The script ended before its work did, and the same call goes on with it."""
    unlisted: list[str]
    """The ids of the objects that no checkpoint lists any more."""
    unsplit_id: str
    """A checkpoint that can't be trimmed until its parts are in chunks, if there was one."""
    used_bytes: int
    capacity_bytes: int
    server_time: float
    created: str
    """The directory's creation stamp, which changes when the server has lost it."""


class Memory(msgspec.Struct):
    limit_bytes: int
    """The server's maxmemory, or 0 if it has none."""
    used_bytes: int
    """It counts as 0 if the server evicts keys by itself."""


def _memory(info: dict[str, Any], num_shards: int) -> Memory:
    evicts = info["maxmemory_policy"].startswith("allkeys")
    return Memory(num_shards * info["maxmemory"], 0 if evicts else num_shards * info["used_memory"])


def _is_transient(error: BaseException) -> bool:
    """Whether to retry: an idle connection fails once after a restart, and cluster slots move."""
    passing = exceptions.ConnectionError, exceptions.ClusterError, exceptions.TryAgainError
    return isinstance(error, passing) and not isinstance(error, exceptions.AuthenticationError)


class RedisLink:
    """A connection to Redis, for one thread at a time. That thread runs its event loop."""

    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        # The braces put both in one slot of a cluster.
        self._keys = [f"{{{address.name}}}:{key}" for key in ("records", "index")]
        self._loop = asyncio.new_event_loop()
        self._client: Any = None
        self._serials = itertools.count(1)

    def call(
        self, result_type: type[T], request: dict[str, Any], manifest: bytes = b""
    ) -> tuple[Reply[T], list[bytes]]:
        """Run the script. Returns its reply, and the raw records that came with it."""

        async def evaluate(client: Any) -> Any:
            stamped = request | {"format": str(FORMAT_VERSION), "serial": next(self._serials)}
            arguments = len(self._keys), *self._keys, msgspec.msgpack.encode(stamped), manifest
            try:
                return await client.evalsha(_SCRIPT_SHA, *arguments)
            except exceptions.NoScriptError:
                return await client.eval(_SCRIPT, *arguments)

        packed, records = self.run(evaluate)
        return self.decode(packed, Reply[result_type]), records  # type: ignore[valid-type]

    def decode(self, packed: bytes, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(packed, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DirectoryError(f"{self._address}: a record is damaged: {error}") from None

    def read(self, field: str) -> bytes:
        """Read a record without the script, which would copy it. A missing one is empty."""
        return self.run(lambda client: client.hget(self._keys[0], field)) or b""

    def created_at(self) -> bytes:
        """The directory's creation stamp, which changes if the server loses the directory."""
        if not (created := self.read("created")):
            raise NoStoreError(f"{self._address} has no kvresume store of this name")
        return created

    def write(self, field: str, record: bytes) -> None:
        self.run(lambda client: client.hset(self._keys[0], field, record))

    def memory(self) -> Memory | None:
        """The server's memory, or None if it won't say. Each shard counts as the fullest."""

        async def ask(client: Any) -> Memory | None:
            with suppress(*_FAULTS, KeyError):
                async with asyncio.timeout(INFO_SECONDS):
                    nodes = client.get_primaries() if self._address.cluster else []
                    targets = [{"target_nodes": node} for node in nodes] or [{}]
                    infos = [await client.info("memory", **target) for target in targets]
                return min(
                    (_memory(info, len(infos)) for info in infos),
                    key=lambda one: (not one.limit_bytes, one.limit_bytes - one.used_bytes),
                )
            return None

        return self.run(ask)

    def scan(self, pattern: str) -> Iterator[bytes]:
        """The keys that match, on every node. One may come twice."""

        async def nodes(client: Any) -> list[Any]:
            await client.initialize()
            return list(client.get_primaries())

        async def step(node: Any, cursor: int, client: Any) -> tuple[int, list[bytes]]:
            target = {"target_nodes": node} if node else {}
            cursors, keys = await client.scan(cursor, pattern, 1000, **target)
            return cursors[node.name] if node else cursors, keys

        for node in self.run(nodes) if self._address.cluster else [None]:
            cursor = None
            while cursor != 0:
                cursor, keys = self.run(partial(step, node, cursor or 0))
                yield from keys

    def run(self, commands: Callable[[Any], Awaitable[T]]) -> T:
        """``commands`` gets the client, and may be called again."""
        try:
            attempts: Awaitable[Any] = self._try(commands)
            result: T = self._loop.run_until_complete(asyncio.wait_for(attempts, CALL_SECONDS))
            return result
        except TimeoutError:
            raise TimeoutError(f"{self._address} didn't answer in {CALL_SECONDS:g} s") from None
        except (exceptions.MovedError, exceptions.AskError):
            raise DirectoryError(f"{self._address} is a cluster: add ?cluster=true") from None
        except _FAULTS as error:
            cause = (
                f"{error} {error.__cause__}" if self._address.cluster and error.__cause__ else error
            )
            kind = NoStoreError if "no kvresume store" in str(error) else DirectoryError
            raise kind(f"{self._address}: {cause}") from None

    def close(self) -> None:
        self._loop.run_until_complete(self._hang_up())
        self._loop.close()

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(3),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=0.5),
        reraise=True,
    )
    async def _try(self, commands: Callable[[Any], Awaitable[T]]) -> T:
        try:
            self._client = self._client or self._connect()
            return await commands(self._client)
        except BaseException:
            await self._hang_up()  # after a failover, the same name leads to another server
            raise

    def _connect(self) -> Any:
        address = self._address
        options: dict[str, Any] = {
            "host": address.host,
            "port": address.port,
            "username": address.username,
            "password": address.password,
            "ssl": address.tls,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": None,
            "protocol": 2,
        }
        return RedisCluster(**options) if address.cluster else Redis(db=address.db, **options)

    async def _hang_up(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(*_FAULTS):
                await asyncio.wait_for(client.aclose(), 0.25)
