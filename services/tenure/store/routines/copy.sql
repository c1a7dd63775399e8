-- Gives a new session another's events up to `through_seq`, with its inbox as it then was and the
-- content that has these hashes. `tenure_append` calls it, for a fork's first commit.
create or replace function tenure_copy_REVISION(
    original text, birth bigint, fork text, through_seq bigint, hashes jsonb
)
returns void
language plpgsql as $$
begin
    perform from session
    where id = original and last_seq >= through_seq
      and (birth is null or time_created = timestamptz 'epoch' + birth * interval '1 us')
    for key share;
    if not found then
        raise no_data_found;
    end if;

    insert into session_event (session_id, seq, id, time, type, trace_id, data)
    select fork, seq, gen_random_uuid(), time, type, trace_id, data
    from session_event where session_id = original and seq <= through_seq;

    insert into session_content (session_id, hash, data)
    select fork, hash, data from session_content where session_id = original
      and hash in (select decode(value, 'hex') from jsonb_array_elements_text(hashes));

    insert into session_input (session_id, id, delivery, admitted_seq, promoted_seq, cancelled)
    select fork, id, delivery, admitted_seq,
           case when promoted_seq <= through_seq then promoted_seq end,
           cancelled and promoted_seq <= through_seq
    from session_input where session_id = original and admitted_seq <= through_seq;
end $$;
