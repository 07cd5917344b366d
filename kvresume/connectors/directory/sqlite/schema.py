"""The directory's SQLite file. docs/format.md describes the tables.

Python uses the system's SQLite, which is 3.26 on RHEL 8 and 3.34 on RHEL 9. So no statement in this
package may use ``RETURNING``, ``iif``, an upsert that names no columns, or over 999 parameters.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvresume.bridge.manifest import FORMAT_VERSION
from kvresume.connectors.directory.tree import DirectoryError

BUSY_SECONDS = 2.0
OLDEST_SQLITE = (3, 24)
"""The first release with upserts."""
_APPLICATION_ID = int.from_bytes(b"KVRS")

EVICTABLE = "(kept_tokens > shared_tokens OR has_state) AND writer IS NULL"
"""True of a published checkpoint that has pages which its children don't need."""

_SCHEMA = (
    """CREATE TABLE checkpoints (
        number INTEGER PRIMARY KEY,
        id BLOB NOT NULL UNIQUE,
        parent INTEGER,
        writer TEXT,
        anchor BLOB NOT NULL,
        start_tokens INTEGER NOT NULL,
        num_tokens INTEGER NOT NULL,
        kept_tokens INTEGER NOT NULL,
        shared_tokens INTEGER NOT NULL DEFAULT 0,
        key BLOB NOT NULL,
        model TEXT NOT NULL,
        salt BLOB,
        conversation TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        has_state INTEGER NOT NULL,
        is_dead INTEGER NOT NULL DEFAULT 0,
        created_at REAL NOT NULL,
        used_at REAL NOT NULL)""",
    "CREATE INDEX by_parent ON checkpoints (parent, start_tokens)",
    "CREATE INDEX by_end ON checkpoints (anchor, num_tokens, key) WHERE writer IS NULL",
    f"CREATE INDEX evictable ON checkpoints (is_dead, used_at) WHERE {EVICTABLE}",
    """CREATE TABLE manifests (
        checkpoint INTEGER PRIMARY KEY REFERENCES checkpoints ON DELETE CASCADE,
        manifest BLOB NOT NULL)""",
    """CREATE TABLE boundaries (
        key BLOB NOT NULL,
        checkpoint INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
        num_tokens INTEGER NOT NULL,
        PRIMARY KEY (key, checkpoint)) WITHOUT ROWID""",
    "CREATE INDEX boundaries_by_checkpoint ON boundaries (checkpoint, num_tokens)",
    """CREATE TABLE objects (
        checkpoint INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
        id BLOB NOT NULL,
        is_state INTEGER NOT NULL,
        start_tokens INTEGER NOT NULL,
        bytes INTEGER NOT NULL,
        PRIMARY KEY (checkpoint, id)) WITHOUT ROWID""",
    """CREATE TABLE leases (
        owner TEXT NOT NULL,
        holder INTEGER NOT NULL,
        checkpoint INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
        PRIMARY KEY (owner, holder, checkpoint)) WITHOUT ROWID""",
    "CREATE INDEX leases_by_checkpoint ON leases (checkpoint)",
    """CREATE TABLE standings (
        owner TEXT NOT NULL,
        conversation INTEGER NOT NULL,
        is_idle INTEGER NOT NULL,
        due REAL NOT NULL,
        doubt_seconds REAL NOT NULL,
        until REAL NOT NULL,
        kept_until REAL NOT NULL,
        PRIMARY KEY (owner, conversation)) WITHOUT ROWID""",
    """CREATE TABLE claims (
        owner TEXT NOT NULL,
        conversation INTEGER NOT NULL,
        checkpoint INTEGER NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
        turn INTEGER,
        is_own INTEGER NOT NULL,
        is_whole INTEGER NOT NULL,
        PRIMARY KEY (owner, conversation, checkpoint),
        FOREIGN KEY (owner, conversation) REFERENCES standings ON DELETE CASCADE) WITHOUT ROWID""",
    "CREATE INDEX claims_by_checkpoint ON claims (checkpoint)",
    "CREATE TABLE totals (bytes INTEGER NOT NULL)",
    "INSERT INTO totals VALUES (0)",
    """CREATE TRIGGER added AFTER INSERT ON checkpoints BEGIN
        UPDATE totals SET bytes = bytes + NEW.bytes;
        UPDATE checkpoints SET shared_tokens = max(shared_tokens, NEW.start_tokens)
            WHERE number = NEW.parent;
    END""",
    """CREATE TRIGGER shrunk AFTER UPDATE OF bytes ON checkpoints BEGIN
        UPDATE totals SET bytes = bytes + NEW.bytes - OLD.bytes;
    END""",
    # Inherited claims: a parent takes over the claims and the last use of an evicted child.
    """CREATE TRIGGER bequeathed BEFORE DELETE ON checkpoints WHEN NOT OLD.is_dead BEGIN
        UPDATE checkpoints SET is_dead = 0, used_at = max(used_at, OLD.used_at)
            WHERE number = OLD.parent;
        UPDATE OR IGNORE claims SET checkpoint = OLD.parent WHERE checkpoint = OLD.number
            AND EXISTS (SELECT 1 FROM checkpoints WHERE number = OLD.parent);
    END""",
    """CREATE TRIGGER removed AFTER DELETE ON checkpoints BEGIN
        UPDATE totals SET bytes = bytes - OLD.bytes;
        UPDATE checkpoints SET shared_tokens =
            (SELECT coalesce(max(start_tokens), 0) FROM checkpoints WHERE parent = OLD.parent)
            WHERE number = OLD.parent;
    END""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

_OPTIONAL = (
    "CREATE TABLE IF NOT EXISTS given_size (bytes INTEGER NOT NULL)",
    "CREATE INDEX IF NOT EXISTS unpublished ON checkpoints (writer) WHERE writer NOTNULL",
)
"""A directory of format 1 may lack these."""

_COUNT = """UPDATE tenants SET bytes = bytes + NEW.bytes,
    tokens = tokens + NEW.kept_tokens - NEW.start_tokens WHERE salt = coalesce(NEW.salt, x'')"""
_UNCOUNT = """UPDATE tenants SET bytes = bytes - OLD.bytes,
    tokens = tokens - OLD.kept_tokens + OLD.start_tokens WHERE salt = coalesce(OLD.salt, x'')"""
_TENANTS = (
    """CREATE TABLE tenants (
        salt BLOB PRIMARY KEY,
        bytes INTEGER NOT NULL,
        tokens INTEGER NOT NULL) WITHOUT ROWID""",
    """INSERT INTO tenants SELECT coalesce(salt, x''), sum(bytes), sum(kept_tokens - start_tokens)
        FROM checkpoints GROUP BY 1""",
    "CREATE INDEX tenants_by_size ON tenants (bytes)",
    "CREATE INDEX by_tenant ON checkpoints (salt, kept_tokens)",
    f"CREATE INDEX evictable_by_tenant ON checkpoints (salt, is_dead, used_at) WHERE {EVICTABLE}",
    f"""CREATE TRIGGER tenant_added AFTER INSERT ON checkpoints BEGIN
        INSERT OR IGNORE INTO tenants VALUES (coalesce(NEW.salt, x''), 0, 0);
        {_COUNT};
    END""",
    f"""CREATE TRIGGER tenant_shrunk AFTER UPDATE OF bytes, kept_tokens ON checkpoints BEGIN
        {_UNCOUNT};
        {_COUNT};
    END""",
    f"""CREATE TRIGGER tenant_removed AFTER DELETE ON checkpoints BEGIN
        {_UNCOUNT};
        DELETE FROM tenants WHERE salt = coalesce(OLD.salt, x'')
            AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE salt IS OLD.salt);
    END""",
)
"""It may lack these too, but only all of them. Being triggers, they also count for old releases."""


class FormatError(sqlite3.DatabaseError):
    """The file is another program's or another format's, so we must not write to it."""


def error_code(error: BaseException) -> int:
    """SQLite's primary code, or 0 for an error of another kind."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def require_sqlite() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        found, needed = sqlite3.sqlite_version, ".".join(map(str, OLDEST_SQLITE))
        raise DirectoryError(f"this Python has SQLite {found}, and {needed} or later is needed")


def connect(file: Path | None, journal_bytes: int) -> sqlite3.Connection:
    """Open the directory, and create its tables if it has none. With no file it is in memory."""
    db = _open(f"{file.absolute().as_uri()}?mode=rw" if file else ":memory:")
    try:
        if _is_new(db):
            db.execute("PRAGMA auto_vacuum = FULL")  # the file counts against the store's cap
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA foreign_keys = ON")
        limit_journal(db, journal_bytes)
        with transaction(db):
            if _is_new(db):  # another engine may have got here first
                for statement in (*_SCHEMA, *_TENANTS):
                    db.execute(statement)
    except BaseException:
        db.close()
        raise
    return db


def connect_to_read(file: Path, *, has_journal: bool) -> sqlite3.Connection:
    """Open the directory read-only, which needs no room on the disk for the journal's index."""
    db = _open(f"{file.absolute().as_uri()}?{'mode=rw' if has_journal else 'immutable=1'}")
    try:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if _is_new(db):
            db.close()
            db = connect(None, 0)
        db.execute("PRAGMA query_only = ON")
    except BaseException:
        db.close()
        raise
    return db


def add_optional_parts(db: sqlite3.Connection) -> None:
    has_tenants = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'tenants'").fetchone()
    for statement in _OPTIONAL if has_tenants else (*_OPTIONAL, *_TENANTS):
        db.execute(statement)


def limit_journal(db: sqlite3.Connection, journal_bytes: int) -> None:
    db.execute(f"PRAGMA journal_size_limit = {journal_bytes}")
    db.execute(f"PRAGMA wal_autocheckpoint = {max(journal_bytes // 2 // 4096, 1)}")


def stored_bytes(db: sqlite3.Connection) -> tuple[int, int]:
    """The size of all listed pages, and that of the directory itself."""
    page_bytes, own_bytes = db.execute(
        """SELECT bytes, (page_count - freelist_count) * page_size
        FROM totals, pragma_page_count, pragma_freelist_count, pragma_page_size"""
    ).fetchone()
    return int(page_bytes), int(own_bytes)


def usual_object_bytes(db: sqlite3.Connection) -> int:
    """The mean size of the latest objects, or 0 if there are none."""
    query = "SELECT avg(bytes) FROM (SELECT bytes FROM objects ORDER BY checkpoint DESC LIMIT 256)"
    return int(db.execute(query).fetchone()[0] or 0)


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _open(uri: str) -> sqlite3.Connection:
    require_sqlite()
    db = sqlite3.connect(
        uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    db.execute("PRAGMA temp_store = MEMORY")  # the temporary folder may be on a full disk
    return db


def _is_new(db: sqlite3.Connection) -> bool:
    application, version, entries = db.execute(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
        FROM pragma_application_id, pragma_user_version"""
    ).fetchone()
    if (application, version, entries) == (0, 0, 0):
        return True
    if application != _APPLICATION_ID:
        raise FormatError("it is another program's database")
    if version != FORMAT_VERSION:
        raise FormatError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
    return False
