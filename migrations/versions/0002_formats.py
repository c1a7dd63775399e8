"""The format of each session and runner, and routines with a revision in their names.

Processes of release 0.1.0 go on running while this is applied, and after it. So it may add tables,
indexes and columns with defaults, but must leave all that they use, the view `session_lease` too.
"""

from alembic import op

revision = "0002"
down_revision = "0001"

CHANGES = """
-- The oldest format that a process must know in order to run or change the session.
alter table session add format integer not null default 1;
"""


def upgrade() -> None:
    op.execute(CHANGES)
