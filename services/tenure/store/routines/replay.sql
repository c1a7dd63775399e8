-- Two steps of `tenure_append` that only replayed events need.

-- Stores the content with these hashes, from what has been staged, unless the session has it.
create or replace function tenure_unstage_REVISION(session text, in_project text, hashes jsonb)
returns void
language plpgsql set enable_seqscan = off as $$
declare
    wanted bytea;
begin
    for wanted in select decode(value, 'hex') from jsonb_array_elements_text(hashes) loop
        continue when exists (select from session_content where session_id = session and hash = wanted);
        with whole as materialized (
            select string_agg(data, '' order by start) as data
            from staged_piece where project = in_project and hash = wanted
        )
        insert into session_content (session_id, hash, data)
        select session, wanted, data from whole where sha256(data) = wanted;
        if not found then
            raise no_data_found using message = encode(wanted, 'hex');
        end if;
    end loop;
end $$;

-- Drops the events after `through_seq`, which a fork has kept. To watchers, it is a new session.
create or replace function tenure_rewind_REVISION(rewound text, through_seq bigint)
returns void
language sql as $$
    delete from session_event where session_id = rewound and seq > through_seq;
    delete from session_input where session_id = rewound and admitted_seq > through_seq;
    update session_input set promoted_seq = null, cancelled = false
    where session_id = rewound and promoted_seq > through_seq;
    delete from session_prepared_summary where session_id = rewound;
    update session set time_created = now() where id = rewound;
$$;
