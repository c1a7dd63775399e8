-- Grants the planned leases whose session is still owed a turn and whose runner still has room.
-- It waits for no session's row, as every other grant would wait behind it.
-- What is passed over stays marked for the next scan. Each lease comes with the id of the event
-- that its log now ends with.
create or replace function tenure_grant_REVISION(plan jsonb, lease_ms integer)
returns table (lease session_lease, last_event_id uuid)
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    granted text[];
begin
    -- Nothing with effects is done under a lease before its first commit, which flushes the grant
    -- too. If Postgres loses the grant sooner, that commit is fenced and the session still marked.
    set local synchronous_commit = off;
    -- One replica at a time, so that two cannot both fill a runner's last place.
    perform pg_advisory_xact_lock(hashtext('tenure_grant'));

    with planned as (
        select session_id, execution_id, owner_id,
               row_number() over (partition by owner_id order by nth) as place
        from jsonb_to_recordset(plan)
            as p (nth int, session_id text, execution_id text, owner_id text)
    ), room as materialized (
        select id as owner_id, workspace, format,
               capacity - (select count(*) from session_execution where owner_id = runner.id) as places
        from runner where id in (select owner_id from planned)
    ), fitting as materialized (
        -- Two objects by session id. Looking a session up in them stays quick in a large plan.
        select jsonb_object_agg(session_id, workspace) as workspaces,
               jsonb_object_agg(session_id, format) as formats
        from planned join room using (owner_id) where place <= places
    ), locked as materialized (
        select id from session
        where turn_owed and id = any(array(select jsonb_object_keys(formats) from fitting))
          -- Since the plan was made, the session's format may have risen, or its id may have passed
          -- to a session of another workspace.
          and workspace = (select workspaces from fitting)->>id
          and format <= ((select formats from fitting)->id)::integer
        order by id for no key update skip locked
    ), woken as (
        -- Whatever the runner writes, only a process of its format can be trusted to understand.
        update session
        set turn_owed = false, wake_attempts = wake_attempts + 1,
            format = ((select formats from fitting)->id)::integer
        where id = any(array(select id from locked))
        returning id as session_id
    ), leased as (
        insert into session_execution (id, session_id, owner_id, expires_at)
        select execution_id, session_id, owner_id, now() + lease_ms * interval '1 ms'
        from planned join woken using (session_id)
        returning session_id
    )
    select array_agg(session_id) into granted from leased;

    return query
    select l, (select id from session_event where session_id = l.session_id order by seq desc limit 1)
    from session_lease l where session_id = any(granted);
end $$;
