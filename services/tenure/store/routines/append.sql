-- The one way to add to a log. Takes any number of commits, sorted by session id so that rows lock
-- in that order, and answers each with an outcome:
--
--   committed  now, or by an earlier call whose answer was lost
--   stale      the log has grown in a way that matters to the writer, who must read it and rethink;
--              or the commit makes a subagent, and its parent has changed or is gone
--   fenced     the writer's lease has ended
--   duplicate  the input's id is taken
--   missing    there is no such session, or it is not the one that was made at `birth`
--   locked     only if not `patient`: the session's row was not free, and nothing waited for it
--   too_new    the session needs a later format than `known_format`, which is the writer's
--   too_early  the events need a later format than the runner knows that holds the session
--
-- Events and contents give their bytes as a `start` and a `size` in `payload`.
create or replace function tenure_append_REVISION(
    commits jsonb, payload bytea, patient boolean, known_format integer
)
returns table (outcome text, final_seq bigint, commit_time timestamptz)
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    c record;
    s record;
    revived boolean;
    leased boolean;
begin
    for c in select * from jsonb_to_recordset(commits) as (
        session_id text, birth bigint, seen_seq bigint, sees_all boolean, creates boolean,
        original jsonb, execution_id text, owner_id text, phase text, after_phases text[],
        releases boolean, events jsonb, contents jsonb, admitted jsonb, promoted jsonb,
        format int, status text, owes_work boolean, summary jsonb, usage float8[],
        recounts boolean, finishes_turn boolean, replayed boolean, needs jsonb,
        log_end bigint, parent jsonb
    ) loop
        if c.creates then
            -- A fork or a subagent is made from its writer's reading of another session.
            if c.replayed is null and coalesce(c.original->>'id', c.summary->>'parent_id') is not null then
                perform from session
                where id = coalesce(c.original->>'id', c.summary->>'parent_id') and format > known_format;
                if found then
                    outcome := 'too_new';
                    return next;
                    continue;
                end if;
            end if;
            outcome := tenure_may_create_REVISION(
                c.session_id, case when c.replayed is null then c.summary end, c.parent, patient
            );
            if outcome is not null then
                return next;
                continue;
            end if;
            -- An insert would wait for a row that is being deleted, so it is not tried if there is one.
            if not patient and exists (select from session where id = c.session_id) then
                c.seen_seq := -1;
            else
                insert into session (id, project, workspace, directory, last_seq)
                values (c.session_id, c.summary->>'project', c.summary->>'workspace',
                        c.summary->>'directory', c.seen_seq)
                on conflict do nothing;
                if not found then
                    c.seen_seq := -1;
                elsif c.original is not null then
                    perform tenure_copy_REVISION(
                        c.original->>'id', (c.original->>'birth')::bigint, c.session_id, c.seen_seq,
                        c.original->'contents'
                    );
                end if;
            end if;
        end if;

        if patient then
            perform from session where id = c.session_id for no key update;
        end if;
        select last_seq, summary_seq, status, wake_attempts, format into s
        from session
        where id = c.session_id
          and (c.birth is null or time_created = timestamptz 'epoch' + c.birth * interval '1 us')
        for no key update skip locked;
        if not found then
            perform from session
            where id = c.session_id
              and (c.birth is null or time_created = timestamptz 'epoch' + c.birth * interval '1 us');
            outcome := case when not patient and (found or c.creates) then 'locked' else 'missing' end;
            return next;
            continue;
        end if;

        -- Nearly every commit passes on this one test.
        if s.format > known_format or c.format > s.format then
            -- A repeated creation changes nothing. A replay that names a format may add to a copy of
            -- any, because it stores the events as they came and the copy never runs.
            if s.format > known_format and c.creates is null
               and (c.replayed is null or c.format is null) then
                perform from session_execution
                where session_id = c.session_id and id = c.execution_id and expires_at > now();
                outcome := case when found or c.execution_id is null then 'too_new' else 'fenced' end;
                return next;
                continue;
            end if;
            -- A grant raises the session's format to its runner's, so that runner knows no later one.
            if c.format > s.format and not c.releases then
                perform from session_execution where session_id = c.session_id;
                if found then
                    outcome := 'too_early';
                    return next;
                    continue;
                end if;
            end if;
        end if;

        if c.log_end = s.last_seq then
            perform tenure_rewind_REVISION(c.session_id, c.seen_seq);
            s.last_seq := c.seen_seq;
        end if;
        if (case when c.sees_all then c.seen_seq <> s.last_seq else c.seen_seq < s.summary_seq end) then
            select seq, time into final_seq, commit_time from session_event
            where id = (c.events->-1->>'id')::uuid and session_id = c.session_id
              and seq > c.seen_seq and c.replayed is null;
            outcome := case when found then 'committed' else 'stale' end;
            -- Told "committed", a writer goes on to act, though a successor may have done so since.
            if found and c.execution_id is not null and not c.releases and not exists (
                select from session_execution where id = c.execution_id and expires_at > now()
            ) then
                outcome := 'fenced';
            end if;
            return next;
            continue;
        end if;

        -- A replay may have written by now. The table's key refuses it, and so undoes that.
        if c.admitted is not null and c.replayed is null then
            perform from session_input where session_id = c.session_id
                and id = any(array(select id from jsonb_to_recordset(c.admitted) as (id text)));
            if found then
                outcome := 'duplicate';
                return next;
                continue;
            end if;
        end if;

        -- The fence. A writer without a claim may only ask for an interrupt, or end one.
        update session_execution
        set phase = coalesce(c.phase, phase),
            news_at = case when c.execution_id is null then now() end
        where session_id = c.session_id
          and (c.execution_id is null
               or id = c.execution_id and owner_id = c.owner_id and expires_at > now()
                  and phase = any(c.after_phases));
        leased := found;
        if c.execution_id is not null and not leased then
            outcome := 'fenced';
            return next;
            continue;
        end if;
        if c.releases then
            delete from session_execution where session_id = c.session_id;
            leased := false;
        end if;

        insert into session_event (session_id, seq, id, time, type, trace_id, data)
        select c.session_id, s.last_seq + e.nth, e.id,
               coalesce(timestamptz 'epoch' + e.micros * interval '1 us', now()),
               e.type, decode(e.trace, 'hex'), substring(payload from e.start for e.size)
        from jsonb_to_recordset(c.events)
            as e (nth int, id uuid, micros bigint, type text, trace text, start int, size int);

        if c.needs is not null then
            perform tenure_unstage_REVISION(c.session_id, c.summary->>'project', c.needs);
        end if;
        if c.contents is not null then
            insert into session_content (session_id, hash, data)
            select c.session_id, sha256(data), data
            from jsonb_to_recordset(c.contents) as (start int, size int),
                 substring(payload from start for size) as data
            on conflict do nothing;
        end if;
        if c.admitted is not null then
            insert into session_input (session_id, id, delivery, admitted_seq)
            select c.session_id, a.id, a.delivery, s.last_seq + a.nth
            from jsonb_to_recordset(c.admitted) as a (id text, delivery text, nth int);
        end if;
        if c.promoted is not null then
            update session_input
            set promoted_seq = s.last_seq + p.nth, cancelled = p.cancelled
            from jsonb_to_recordset(c.promoted) as p (id text, nth int, cancelled boolean)
            where session_id = c.session_id and session_input.id = p.id;
        end if;
        if c.recounts then
            update session
            set (input_tokens, output_tokens, cache_read_tokens, cache_write_tokens,
                 reasoning_tokens, cost_usd) = (0, 0, 0, 0, 0, 0)
            where id = c.session_id;
        end if;

        revived := c.owes_work and s.status not in ('busy', 'retrying');
        if s.wake_attempts > 0 and (c.execution_id is not null or c.releases or revived) then
            delete from session_recovery where session_id = c.session_id;
        end if;

        outcome := 'committed';
        final_seq := s.last_seq + jsonb_array_length(c.events);
        commit_time := now();
        update session
        set last_seq = final_seq,
            wake_attempts = case when c.finishes_turn or c.releases or revived
                                 then 0 else wake_attempts end,
            input_tokens = input_tokens + c.usage[1],
            output_tokens = output_tokens + c.usage[2],
            cache_read_tokens = cache_read_tokens + c.usage[3],
            cache_write_tokens = cache_write_tokens + c.usage[4],
            reasoning_tokens = reasoning_tokens + c.usage[5],
            cost_usd = cost_usd + c.usage[6]
        where id = c.session_id;
        -- Most commits are an execution's and leave the summary as it is. They touch no index.
        if c.summary is not null then
            update session
            set status = c.status, turn_owed = c.owes_work and not leased,
                workspace = n.workspace, directory = n.directory,
                parent_id = n.parent_id, family_news = n.family_news, traceparent = n.traceparent,
                split_seq = n.split_seq, format = greatest(format, c.format),
                client_format = case when c.admitted is not null and c.execution_id is null
                                          and c.parent is null
                                     then known_format else client_format end,
                own_seq = case when c.replayed then least(own_seq, s.last_seq)
                               when n.copy then final_seq end,
                summary = substring(payload from n.start for n.size),
                summary_seq = final_seq, time_updated = now()
            from jsonb_to_record(c.summary) as n (
                workspace text, directory text, parent_id text, family_news boolean,
                traceparent text, split_seq bigint, copy boolean, start int, size int
            )
            where id = c.session_id;
        end if;
        return next;
    end loop;
end $$;
