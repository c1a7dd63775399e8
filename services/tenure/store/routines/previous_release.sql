-- What the processes of release 0.1.0 call while a deployment is being upgraded. Their routines had
-- no revision in their names, so these take their place. The next revision can drop this file.
-- Until then, whatever 0.1.0 sends to the routines that these call must keep its meaning.
--
-- 0.1.0 knows format 1, and nothing of formats. So it is kept from newer sessions here, with answers
-- that it already knows how to handle.

-- 0.1.0 takes this error for a passing fault of the database. It tries again for 5 s, and then tells
-- its caller UNAVAILABLE, on which clients try again too.
create or replace function tenure_refuse_previous_release(session_id text)
returns void
language plpgsql as $$
begin
    raise serialization_failure using message = format(
        'session %s needs a later release of Tenure than this process has; use one that is upgraded',
        session_id
    );
end $$;

create or replace function tenure_append(commits jsonb, payload bytea, patient boolean)
returns table (outcome text, final_seq bigint, commit_time timestamptz)
language plpgsql as $$
declare
    c jsonb := commits->0;
begin
    for outcome, final_seq, commit_time in
        select a.outcome, a.final_seq, a.commit_time
        from tenure_append_REVISION(commits, payload, patient, 1) as a
    loop
        if outcome = 'too_new' and not patient then
            -- An error would undo the whole group. Told this, 0.1.0 sends the one commit alone.
            outcome := 'locked';
        elsif outcome = 'too_new' and c->>'status' = 'failed'
              and c->'events'->0->>'type' = 'status_changed' and c->'events'->1 is null then
            -- This is a quarantine. 0.1.0 places nothing until it is answered, and would retry an
            -- error for 5 s.
            outcome := 'fenced';
        elsif outcome = 'too_new' then
            perform tenure_refuse_previous_release(c->>'session_id');
        end if;
        return next;
    end loop;
end $$;

-- 0.1.0 plans without regard to formats, and might choose a runner that is too old at every scan. So
-- this chooses again, among the runners that have room and can run the session: first one of the
-- format that `core/placement.py` prefers, and among equals the one that 0.1.0 planned.
create or replace function tenure_grant(plan jsonb, lease_ms integer)
returns table (lease session_lease, last_event_id uuid)
language plpgsql as $$
begin
    with willing as materialized (
        select id, workspace, format from runner
        where heard_at > now() - interval '3.5 s'
          and capacity > (select count(*) from session_execution where owner_id = runner.id)
    )
    select jsonb_agg(planned || jsonb_build_object('owner_id', (
        select r.id from session s, willing r
        where s.id = planned->>'session_id' and r.workspace = s.workspace and r.format >= s.format
        order by r.format <> greatest(s.format, s.client_format), r.id <> planned->>'owner_id', random()
        limit 1
    )))
    into plan from jsonb_array_elements(plan) as planned;
    return query select g.lease, g.last_event_id from tenure_grant_REVISION(plan, lease_ms) as g;
end $$;

create or replace function tenure_reap(recovered text[])
returns setof text
language plpgsql as $$
begin
    return query select tenure_reap_REVISION(recovered);
end $$;

-- 0.1.0 deletes, prunes and prepares summaries with plain statements, which call no routine. The two
-- triggers below know them by their text, which cannot change now that 0.1.0 is released. Refusing
-- every delete that names no format would refuse an operator's own too. Later releases need no
-- such trigger, because their statements check the format themselves.
create or replace function tenure_guard_delete() returns trigger language plpgsql as $$
begin
    if current_query() ~ 'with recursive .*select \* from .* doomed' then
        perform tenure_refuse_previous_release(old.id);
    end if;
    return old;
end $$;
create or replace trigger guard_delete before delete on session
    for each row when (old.format > 1) execute function tenure_guard_delete();

-- With no row inserted, 0.1.0 believes that another replica is preparing the summary.
create or replace function tenure_guard_summary() returns trigger language plpgsql as $$
begin
    if current_query() ~ 'insert into session_prepared_summary as old\s+select'
       and (select format from session where id = new.session_id) > 1 then
        return null;
    end if;
    return new;
end $$;
create or replace trigger guard_summary before insert on session_prepared_summary
    for each row execute function tenure_guard_summary();
