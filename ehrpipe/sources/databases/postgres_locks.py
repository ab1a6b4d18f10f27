"""Makes a PostgreSQL snapshot show whole tables, whichever driver reads them.

A table that was truncated, rewritten or swapped after a snapshot began looks empty to it. Only a
lock prevents that. LOCK TABLE would come before the snapshot, but it needs a grant on the whole
table and cannot name a query's tables. So each SELECT is planned, which locks all that it reads,
and the snapshot begins again if any of that has been replaced meanwhile.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.sources.databases.sql import Read, quoted

logger = logging.getLogger(__name__)

_ATTEMPTS = 50
_TRANSACTION = "the transaction"
# Less than the second after which a loader that waits for us would be aborted as deadlocked.
_BRIEF_WAITS = "SET LOCAL lock_timeout = '200ms'"

# pg_class shows the snapshot's catalogue, and the functions show the present one.
_REPLACED = """
SELECT present.identity, attached
FROM pg_locks l
LEFT JOIN pg_class c ON c.oid = l.relation,
     pg_identify_object('pg_class'::regclass, l.relation, 0) present,
     LATERAL (SELECT pg_partition_root(l.relation) <> l.relation
                     AND c.relispartition IS NOT TRUE AS attached) partition
WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND present.schema <> 'pg_catalog'
  AND present.type NOT IN ('index', 'toast table')
  AND (attached OR c.oid IS NULL OR c.relfilenode <> pg_relation_filenode(l.relation)
       OR present.identity <> c.relnamespace::regnamespace || '.' || quote_ident(c.relname))
"""


@dataclass(frozen=True)
class Transaction:
    run: Callable[[str, str], Sequence[Sequence[Any]]]  # of a name for errors, and a statement
    settings: Sequence[str]

    def begin(self) -> None:
        self.run(_TRANSACTION, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        for setting in self.settings:
            self.run(_TRANSACTION, f"SET LOCAL {setting}")

    def _begin_again(self) -> None:
        self.run(_TRANSACTION, "ROLLBACK AND CHAIN")
        self.begin()

    def _lock(self, read: Read) -> None:
        selected = ", ".join(map(quoted, read.columns))
        self.run(read.name, f"SELECT {selected} FROM {read.relation} LIMIT 0")

    def hold(self, reads: Sequence[Read]) -> None:
        for _ in range(_ATTEMPTS):
            self.run(_TRANSACTION, _BRIEF_WAITS)
            for read in reads:
                try:
                    self._lock(read)
                except EhrpipeError:
                    logger.info("Waiting for %s", read.name)
                    self._begin_again()
                    self._lock(read)  # holding no other lock. Any other error comes again here.
                    break
            else:
                if not self.run(_TRANSACTION, _REPLACED):
                    self.run(_TRANSACTION, "SET LOCAL lock_timeout TO DEFAULT")
                    return
            self._begin_again()
        raise DataError("The database's tables keep being replaced. Run again once it is loaded.")

    def confirm(self) -> None:
        """What a function reads is locked only as it runs. A new partition takes no row away."""
        for table, is_new_partition in self.run(_TRANSACTION, _REPLACED):
            if not is_new_partition:
                raise DataError(
                    f"{table}: the table changed while the database was being read. "
                    "Run again once it is loaded."
                )


def row_security(stated: object) -> str:
    """When it is off, a policy that would hide rows gives an error."""
    return f"row_security = {'on' if stated == 'on' else 'off'}"


def not_allowed(name: str, words: str) -> UsageError:
    return UsageError(
        f"{name}: {words}. Connect as a role that may read every row. If row-level security is "
        "meant to choose the rows, add the parameter row_security=on to the URL."
    )
