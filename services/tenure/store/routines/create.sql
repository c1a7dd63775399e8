-- Takes the locks that making a session needs. Gives null, or else the outcome with which
-- `tenure_append` refuses the commit. `columns` are those of the new session, and `parent` is
-- how the writer saw the parent of a subagent.
create or replace function tenure_may_create_REVISION(
    new_id text, columns jsonb, parent jsonb, patient boolean
)
returns text
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    above text := columns->>'parent_id';
    now_is record;
begin
    -- A row that another writer is still making, as for a long fork, cannot be seen or locked.
    if patient then
        perform pg_advisory_xact_lock(hashtextextended('tenure_create ' || new_id, 0));
    elsif not pg_try_advisory_xact_lock(hashtextextended('tenure_create ' || new_id, 0)) then
        return 'locked';
    end if;
    if above is null then
        return null;
    end if;

    -- This lock keeps a delete of the parent from passing the new subagent by.
    if patient then
        perform from session where id = above for key share;
    end if;
    select project, time_created, summary_seq into now_is
    from session where id = above for key share skip locked;
    if not found then
        return case when exists (select from session where id = above) then 'locked' else 'stale' end;
    end if;
    if now_is.project <> columns->>'project'
       or now_is.time_created <> timestamptz 'epoch' + (parent->>'birth')::bigint * interval '1 us'
       or now_is.summary_seq > (parent->>'seen_seq')::bigint then
        return 'stale';
    end if;
    return null;
end $$;
