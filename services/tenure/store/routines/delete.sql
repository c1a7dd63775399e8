-- A session and its subagents, at any depth, are a family. It is deleted whole or not at all.

-- Locks the family of the session that was made at `created`, and gives its ids. It goes down one
-- generation at a time: a subagent cannot be made while its parent is locked, so none is missed.
create or replace function tenure_lock_family_REVISION(root text, created timestamptz)
returns text[]
language plpgsql set enable_seqscan = off as $$
declare
    family text[] := '{}';
    generation text[];
    in_project text;
begin
    select array[id], project into generation, in_project
    from session where id = root and time_created = created for update;
    while cardinality(generation) > 0 loop
        family := family || generation;
        -- Replayed logs can name each other as parents, and such a circle would lead to the root.
        generation := array(
            select id from session
            where parent_id = any(generation) and project = in_project and id <> root
            order by id for update
        );
    end loop;
    return family;
end $$;

-- Whether a later release is needed to change one of these. Copies do not count: a peer may be of
-- a release that this deployment does not have yet.
create or replace function tenure_any_too_new_REVISION(family text[], known_format integer)
returns boolean
language sql as $$
    select exists (select from session where id = any(family) and format > known_format and own_seq is null)
$$;

-- Gives the leases that it has ended.
create or replace function tenure_delete_REVISION(root text, created timestamptz, known_format integer)
returns setof session_lease
language plpgsql as $$
declare
    family text[] := tenure_lock_family_REVISION(root, created);
begin
    if tenure_any_too_new_REVISION(family, known_format) then
        raise feature_not_supported;
    end if;
    return query select (l).* from session_lease l where session_id = any(family);
    delete from session where id = any(family);
end $$;

-- Deletes the family if every member had stopped by `stopped_before` and none is too new. Says
-- whether that is so.
create or replace function tenure_prune_REVISION(
    root text, created timestamptz, stopped_before timestamptz, dry_run boolean, known_format integer
)
returns boolean
language plpgsql as $$
declare
    family text[] := tenure_lock_family_REVISION(root, created);
    all_old boolean;
begin
    if tenure_any_too_new_REVISION(family, known_format) then
        return false;
    end if;
    select bool_and(time_updated < stopped_before and status in ('idle', 'interrupted', 'failed'))
    into all_old from session where id = any(family);
    if all_old and not dry_run then
        delete from session where id = any(family);
    end if;
    return coalesce(all_old, false);
end $$;
