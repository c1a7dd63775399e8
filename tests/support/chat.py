"""One session and its scripted model, in the words that tests use."""

from contextlib import aclosing

from tenure import v1 as pb
from tenure.testing import Reply
from tests.support.prose import english

PNG, PDF = b"\x89PNG\r\n\x1a\npixels", b"%PDF-1.7 pages"
FIRST, SECOND = "## Objective\n- the first summary", "## Objective\n- the second summary"


class Chat:
    def __init__(self, client, model, session):
        self.client, self.model, self.id = client, model, session.id
        self._session = session

    @classmethod
    async def create(cls, client, model, directory, /, **settings):
        return cls(client, model, await client.create_session(directory, **settings))

    def through(self, client):
        return Chat(client, self.model, self._session)

    async def fork(self, **options):
        return Chat(self.client, self.model, await self.client.fork(self.id, **options))

    def script(self, *script):
        self.model.script(self.id, *script)

    @property
    def requests(self):
        return [request for request in self.model.requests_of(self.id) if not request.is_summary]

    @property
    def summary_prompts(self):
        asked = self.model.requests_of(self.id)
        return [request.texts("user")[0] for request in asked if request.is_summary]

    def script_summaries(self, *script):
        self.model.script_summaries(self.id, *script)

    async def context(self):
        return list((await self.client.context(self.id)).messages)

    async def prompt(self, text="go", **options):
        return await self.client.prompt(self.id, text, **options)

    async def run(self, text="go", auto_approve=True):
        """Prompt, and return the text that was streamed until the session stopped."""
        updates = self.client.run(self.id, text, auto_approve=auto_approve)
        return "".join([update.delta.text async for update in updates])

    async def call(self, *calls):
        """Have the model make these calls, and return the results as it sees them."""
        self.script(Reply(calls=calls), "done")
        assert await self.run() == "done", await self.get()
        return self.requests[-1].texts("tool")[-len(calls) :]

    async def get(self):
        return await self.client.get_session(self.id)

    async def settled(self, status=pb.STATUS_IDLE):
        session = await self.client.wait(self.id)
        assert session.status == status, session
        return session

    async def until(self, matches):
        """The first update of the whole session that matches."""
        async with aclosing(self.client.watch(self.id)) as updates:
            return await anext(update async for update in updates if matches(update))

    async def events(self, kind=None):
        events = [event async for event in self.client.events(self.id)]
        return [getattr(e, kind) for e in events if e.HasField(kind)] if kind else events

    async def messages(self):
        return [message async for message in self.client.messages(self.id)]

    async def kinds(self):
        return [message.WhichOneof("body") for message in await self.messages()]

    async def inbox(self):
        return [waiting.text async for waiting in self.client.inputs(self.id)]


async def fill(chat, characters, prompt="fill"):
    """One exchange whose answer has this size: about a token to five characters."""
    chat.script(text := english(characters, seed=len(chat.requests)))
    assert await chat.run(prompt) == text
    return text


async def compact(chat):
    await chat.client.compact(chat.id)
    await chat.settled()
