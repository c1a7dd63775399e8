"""Sessions, their logs and inboxes, leases, runners and tokens."""

from alembic import op

revision = "0001"
down_revision = None

TABLES = """
-- A session's row is its lock: whoever changes its log, inbox or lease locks this row first.
create table session (
    id                text collate "C" primary key,
    project           text not null,
    workspace         text not null,
    directory         text not null,
    status            text not null default 'idle',
    last_seq          bigint not null default -1,
    -- A `Session` message, and the last event of the commit that wrote it.
    summary           bytea not null default '',
    summary_seq       bigint not null default -1,
    -- Work is owed and no execution holds the session. Placement scans for this.
    turn_owed         boolean not null default false,
    -- Leases granted since the session last finished a turn.
    wake_attempts     bigint not null default 0
        check (wake_attempts between 0 and 9007199254740991),
    input_tokens      bigint not null default 0,
    output_tokens     bigint not null default 0,
    cache_read_tokens bigint not null default 0,
    cache_write_tokens bigint not null default 0,
    reasoning_tokens  bigint not null default 0,
    cost_usd          float8 not null default 0,
    parent_id         text collate "C",
    -- Its parent or its subagents may not have heard of its last change. Runners scan for this.
    family_news       boolean not null default false,
    traceparent       text not null default '',
    -- Set for a copy: the last event that was written here, or -1.
    own_seq           bigint,
    split_seq         bigint not null default 0,
    time_created      timestamptz not null default now(),
    time_updated      timestamptz not null default now()
) with (fillfactor = 70);
create index session_recent on session (project, time_updated, id);
create index session_recent_in_directory on session (project, md5(directory), time_updated, id);
create index session_owed on session (workspace, wake_attempts, time_updated) where turn_owed;
create index session_children on session (parent_id) where parent_id is not null;
create index session_family_news on session (workspace, time_updated) where family_news;
create index session_split on session (project) where split_seq > 0;
create index session_rewoken on session (wake_attempts) where wake_attempts > 1;

-- `data` is an `Event` message without the fields that have columns. One of a few kilobytes takes
-- less room and time in its row than compressed and moved out of it.
create table session_event (
    seq        bigint not null,
    time       timestamptz not null default now(),
    id         uuid not null unique,
    session_id text collate "C" not null,
    type       text not null,
    trace_id   bytea,
    data       bytea not null,
    primary key (session_id, seq)
) with (toast_tuple_target = 4080);

-- In place of a foreign key, which would look for the session again at each event.
create function tenure_delete_events() returns trigger language plpgsql as $$
begin
    delete from session_event where session_id = old.id;
    return null;
end $$;
create trigger delete_events after delete on session
    for each row execute function tenure_delete_events();

-- Bytes that events refer to by their SHA-256. Uncompressed, so that a slice is cheap to read.
create table session_content (
    session_id text collate "C" not null references session on delete cascade,
    hash       bytea not null,
    data       bytea not null,
    primary key (session_id, hash)
);
alter table session_content alter data set storage external;

create table session_input (
    session_id   text collate "C" not null references session on delete cascade,
    id           text collate "C" not null,
    delivery     text not null check (delivery in ('steer', 'queue')),
    admitted_seq bigint not null,
    -- The event by which it left the inbox: its promotion or, if `cancelled`, that.
    promoted_seq bigint,
    cancelled    boolean not null default false,
    -- The input asked for a run, and neither its promotion, an interrupt nor a failure has come.
    wake_pending boolean not null default false,
    primary key (session_id, id)
);
create index session_input_wake on session_input (wake_pending, promoted_seq, session_id);

create table session_execution (
    id                   text collate "C" primary key,
    session_id           text collate "C" not null unique references session on delete cascade,
    owner_id             text collate "C" not null,
    phase                text not null default 'ready'
        check (phase in ('ready', 'unknown', 'continue', 'safe', 'cancelling', 'cancelled')),
    assistant_message_id text,
    assistant_seq        bigint not null default -1,
    time_created         timestamptz not null default now(),
    expires_at           timestamptz not null,
    -- When a client last added to the log, unless the execution has committed since.
    news_at              timestamptz,
    recovery_error       text
) with (fillfactor = 50);
create index session_execution_owner on session_execution (owner_id);
create index session_execution_scan
    on session_execution (recovery_error, expires_at, time_created, id);

-- What a lost execution left. It stays until a successor's first commit.
create table session_recovery (
    execution_id            text collate "C" primary key,
    session_id              text collate "C" not null unique references session on delete cascade,
    assistant_message_id    text,
    continuation_message_id text not null unique,
    phase                   text not null check (phase in ('ready', 'unknown', 'continue')),
    wake_pending            boolean not null default true,
    wake_attempts           bigint not null default 0
        check (wake_attempts between 0 and 9007199254740991),
    recovery_error          text,
    time_created            timestamptz not null default now()
);
create index session_recovery_scan
    on session_recovery (wake_pending, recovery_error, wake_attempts, time_created, execution_id);

-- The summary for a session's next checkpoint, made ahead. It can always be made again.
create table session_prepared_summary (
    session_id     text collate "C" primary key references session on delete cascade,
    checkpoint_seq bigint not null,
    model          text not null,
    state          text not null check (state in ('preparing', 'ready', 'failed')),
    -- While preparing: who is, and until when others wait for that.
    preparer_id    text not null,
    expires_at     timestamptz not null,
    -- When ready: the summary of the messages up to `cut_seq`, as UTF-8.
    cut_seq        bigint,
    data           bytea
);

-- Content that a replay is about to need. If a crash empties the table, it is sent again.
create unlogged table staged_piece (
    project   text not null,
    hash      bytea not null,
    start     bigint not null,
    data      bytea not null,
    staged_at timestamptz not null default now(),
    primary key (project, hash, start)
);
alter table staged_piece alter data set storage external;

-- A peer that is followed. `report` is a `Link` message, from the replica that follows it.
create table sync_link (
    project    text not null,
    peer       text not null,
    holder_id  text not null default '',
    held_until timestamptz not null default '2000-01-01',
    report     bytea not null default '',
    primary key (project, peer)
);

create table runner (
    id             text collate "C" primary key,
    workspace      text not null,
    address        text not null,
    capacity       integer not null,
    attachment     bigint not null,
    -- Its last heartbeat. A silent runner gets no new lease.
    heard_at       timestamptz not null,
    -- A replica vouches for its stream until then. After that, its leases are revoked.
    attached_until timestamptz not null
);

create table token (
    hash         bytea primary key,
    role         text not null check (role in ('client', 'peer', 'service')),
    project      text not null,
    workspace    text not null,
    time_created timestamptz not null default now()
);

create view session_lease as
select e.session_id, e.id as execution_id, e.owner_id, runner.address as owner_address, e.phase,
       case when r.phase <> 'ready' then r.continuation_message_id end as recovery_input_id,
       e.expires_at
from session_execution e
left join runner on runner.id = e.owner_id
left join session_recovery r using (session_id);
"""


def upgrade() -> None:
    op.execute(TABLES)
