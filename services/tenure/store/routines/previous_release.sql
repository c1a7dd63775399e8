-- What the processes of release 0.1.0 call while a deployment is being upgraded. Their routines had
-- no revision in their names, so these take their place. The next revision can drop this file.
-- Until then, whatever 0.1.0 sends to the routines that these call must keep its meaning.

create or replace function tenure_append(commits jsonb, payload bytea, patient boolean)
returns table (outcome text, final_seq bigint, commit_time timestamptz)
language plpgsql as $$
begin
    return query
    select a.outcome, a.final_seq, a.commit_time
    from tenure_append_REVISION(commits, payload, patient) as a;
end $$;

create or replace function tenure_grant(plan jsonb, lease_ms integer)
returns table (lease session_lease, last_event_id uuid)
language plpgsql as $$
begin
    return query select g.lease, g.last_event_id from tenure_grant_REVISION(plan, lease_ms) as g;
end $$;

create or replace function tenure_reap(recovered text[])
returns setof text
language plpgsql as $$
begin
    return query select tenure_reap_REVISION(recovered);
end $$;
