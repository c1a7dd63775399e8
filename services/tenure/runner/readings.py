"""The calls of `SessionService` that only read. The proto documents them."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from pydantic import AwareDatetime, Field, TypeAdapter

from tenure import v1 as pb
from tenure.core import ids, limits
from tenure.core.compaction.meter import Meter
from tenure.core.errors import TenureError, bad_request
from tenure.core.following import is_followed
from tenure.core.history import History
from tenure.core.summary import birth_of
from tenure.llm.tokens import count_tokens
from tenure.runner.directories import check_directory
from tenure.runner.explain import Explanation, explain
from tenure.runner.messages import Count, MessagePages, Place, cut_page, size_of
from tenure.runner.offloading import HISTORIES
from tenure.runner.page_tokens import decode_token, encode_token
from tenure.runner.paged_reads import PagedReads
from tenure.runner.premises import Premises
from tenure.runner.watch import Sources, WatchStream
from tenure.store.log import Log
from tenure.store.tokens import Caller

SEQ_TOKEN: TypeAdapter[int] = TypeAdapter(Count)
PLACE_TOKEN = TypeAdapter(Place)
CONTEXT_TOKEN: TypeAdapter[tuple[int, Place]] = TypeAdapter(tuple[Count, Place])
SESSION_TOKEN: TypeAdapter[tuple[datetime, str]] = TypeAdapter(
    tuple[AwareDatetime, Annotated[str, Field(pattern=f"^{ids.NAME.pattern}$")]]
)
END_OF_TIME = (datetime(9999, 1, 1, tzinfo=UTC), "")


class Readings:
    def __init__(self, log: Log, sources: Sources, premises: Premises) -> None:
        self._log, self._sources, self._premises = log, sources, premises
        self._messages = MessagePages(log.events)
        self._contexts = PagedReads[History](lambda history: size_of(history.messages))
        self._bodies = PagedReads[Explanation](lambda explained: len(explained.body))

    async def get_session(
        self, request: pb.GetSessionRequest, caller: Caller
    ) -> pb.GetSessionResponse:
        session = await self._find(request.session_id, caller)
        if session.copy:
            await self._mark_unfollowed([session], caller)
        return pb.GetSessionResponse(session=session)

    async def list_sessions(
        self, request: pb.ListSessionsRequest, caller: Caller
    ) -> pb.ListSessionsResponse:
        directory = request.directory and check_directory(request.directory)
        before = decode_token(SESSION_TOKEN, request.page_token, END_OF_TIME)
        items = limits.page_items(request.page_size)
        page, more = await self._log.sessions.page(caller.project, directory, before, items)
        if copies := [session for session in page if session.copy]:
            await self._mark_unfollowed(copies, caller)
        last = (page[-1].update_time.ToDatetime(UTC), page[-1].id) if more else None
        return pb.ListSessionsResponse(
            sessions=page, next_page_token=encode_token(SESSION_TOKEN, last)
        )

    async def list_inputs(
        self, request: pb.ListInputsRequest, caller: Caller
    ) -> pb.ListInputsResponse:
        session = await self._find(request.session_id, caller)
        after_seq = decode_token(SEQ_TOKEN, request.page_token, -1, session)
        items = limits.page_items(request.page_size)
        page, more = await self._log.events.inbox(session, after_seq, items)
        return pb.ListInputsResponse(
            inputs=[event.input_admitted.input for event in page],
            next_page_token=encode_token(SEQ_TOKEN, page[-1].seq if more else None, session),
        )

    def watch(
        self, requests: AsyncIterator[pb.WatchRequest], caller: Caller
    ) -> AsyncIterator[pb.WatchResponse]:
        return WatchStream(self._sources, caller.project).frames(requests)

    async def list_events(
        self, request: pb.ListEventsRequest, caller: Caller
    ) -> pb.ListEventsResponse:
        session = await self._find(request.session_id, caller)
        first = request.after_seq if request.HasField("after_seq") else -1
        after_seq = decode_token(SEQ_TOKEN, request.page_token, first, session)
        page = await self._log.events.page(session, after_seq, limits.page_items(request.page_size))
        more = page and page[-1].seq < session.last_seq
        return pb.ListEventsResponse(
            events=page,
            next_page_token=encode_token(SEQ_TOKEN, page[-1].seq if more else None, session),
        )

    async def list_messages(
        self, request: pb.ListMessagesRequest, caller: Caller
    ) -> pb.ListMessagesResponse:
        session = await self._find(request.session_id, caller)
        start = decode_token(PLACE_TOKEN, request.page_token, Place(), session)
        page, rest = await self._messages.read(session, start, limits.page_items(request.page_size))
        return pb.ListMessagesResponse(
            messages=page, next_page_token=encode_token(PLACE_TOKEN, rest, session)
        )

    async def get_context(
        self, request: pb.GetContextRequest, caller: Caller
    ) -> pb.GetContextResponse:
        session = await self._find(request.session_id, caller)
        first = (session.checkpoint_seq, Place(session.last_seq))
        session.checkpoint_seq, start = decode_token(
            CONTEXT_TOKEN, request.page_token, first, session
        )
        session.last_seq = start.seq
        key = session.id, birth_of(session), session.checkpoint_seq, session.last_seq
        history = await self._contexts.get(key, partial(self._log.fold, session))
        response = pb.GetContextResponse()
        if not request.page_token:
            response.baseline = history.epoch.baseline if history.epoch else ""
            with suppress(TenureError):  # With no model, there is no window to measure by.
                setup = (await self._premises.agent_of(session)).setup(session, history)
                budget = await HISTORIES.run(session.id, setup.counted_budget)
                response.tokens = await HISTORIES.run(
                    session.id, Meter(count_tokens).estimate, history, setup.model.name, budget
                )
                response.context_tokens = budget.context
                response.threshold_tokens = budget.threshold
        page, rest = cut_page(history.messages, start, limits.page_items(request.page_size))
        if not (rest or request.page_token):
            self._contexts.forget(key)
        response.messages.extend(page)
        response.next_page_token = encode_token(
            CONTEXT_TOKEN, rest and (session.checkpoint_seq, rest), session
        )
        return response

    async def explain_turn(
        self, request: pb.ExplainTurnRequest, caller: Caller
    ) -> pb.ExplainTurnResponse:
        session = await self._find(request.session_id, caller)
        if min(request.turn, request.offset) < 0:
            raise bad_request("turn and offset must not be negative")
        # Which turn is the last can change, so it goes by its number.
        last = None if request.turn else await self._log.events.find_turn(session, 0)
        key = session.id, birth_of(session), (turn := last[0] if last else request.turn)
        turn, started, body, exact = await self._bodies.get(
            key, partial(explain, self._log, session, turn)
        )
        if len(body) <= limits.PAGE_BYTES:
            self._bodies.forget(key)
        data = body[request.offset : request.offset + limits.PAGE_BYTES]
        return pb.ExplainTurnResponse(
            turn=turn, started=started, data=data, size_bytes=len(body), exact=exact
        )

    async def read_content(
        self, request: pb.ReadContentRequest, caller: Caller
    ) -> pb.ReadContentResponse:
        session = await self._find(request.session_id, caller)
        if not ids.SHA256.fullmatch(request.hash) or request.offset < 0:
            raise bad_request("hash must be 64 hexadecimal digits, and offset not negative")
        return await self._log.contents.piece(
            session.id, request.hash, request.offset, birth_of(session)
        )

    async def _mark_unfollowed(self, copies: list[pb.Session], caller: Caller) -> None:
        links = (await self._log.links.reports(caller.project)).values()
        for copy in copies:
            copy.unfollowed = not is_followed(copy, links, time.time())

    async def _find(self, session_id: str, caller: Caller) -> pb.Session:
        return (await self._log.sessions.head(session_id, caller.project)).session
