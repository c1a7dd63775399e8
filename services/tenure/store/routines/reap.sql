-- Removes executions whose leases have ended, and marks their sessions as owed a turn. One that was
-- in a phase of `recovered` leaves a recovery row. If the session has one already, no successor has
-- acted on it, so it stays: however often a session is recovered, it gets one continuation.
create or replace function tenure_reap_REVISION(recovered text[])
returns setof text
language plpgsql as $$
declare
    ended text[];
begin
    -- Skipping, not waiting: a row that is locked now is there for the next scan.
    select array_agg(id) into ended from (
        select s.id from session_execution e join session s on s.id = e.session_id
        where e.expires_at <= now()
        for no key update of s, e skip locked
    ) as locked;
    if ended is null then
        return;
    end if;

    with lost as (
        delete from session_execution where session_id = any(ended) returning id, session_id, phase
    )
    insert into session_recovery (execution_id, session_id, continuation_message_id, phase)
    select id, session_id, 'continue_' || id, phase
    from lost where phase = any(recovered)
    on conflict (session_id) do nothing;

    return query
    update session set turn_owed = status in ('busy', 'retrying'), time_updated = now()
    where id = any(ended) returning id;
end $$;
