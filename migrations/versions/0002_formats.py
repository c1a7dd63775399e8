"""The format of each session and runner, and routines with a revision in their names.

Processes of release 0.1.0 go on running while this is applied, and after it. So it may add tables,
indexes and columns with defaults, but must leave all that they use, the view `session_lease` too.

This release has no use for the columns below. The queries of 0.1.0 name them, or its routines do,
which may be in the middle of a call. The next revision is to drop them.

    session_execution  assistant_message_id, assistant_seq, recovery_error
    session_recovery   assistant_message_id, wake_pending, wake_attempts
    session_input      wake_pending
"""

from alembic import op

revision = "0002"
down_revision = "0001"

CHANGES = """
-- The oldest format that a process must know in order to run or change the session.
alter table session add format integer not null default 1;
-- That of the process which took its latest input. Placement prefers a runner of the same format.
alter table session add client_format integer not null default 1;
-- The newest format that the runner knows, from an id like runner_1f2e_v2.
alter table runner add format integer not null
    generated always as (coalesce(substring(id from '_v([0-9]{1,4})$')::integer, 1)) stored;

drop index session_input_wake, session_execution_scan, session_recovery_scan;
create index session_execution_expiry on session_execution (expires_at);
alter table session_recovery
    drop constraint session_recovery_continuation_message_id_key,
    drop constraint session_recovery_session_id_key,
    drop constraint session_recovery_pkey,
    add primary key (session_id);
"""


def upgrade() -> None:
    op.execute(CHANGES)
