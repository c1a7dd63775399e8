"""Exports that release 0.1.0 wrote."""

from google.protobuf.json_format import MessageToDict

from tenure import v1 as pb
from tenure.client import exports
from tests.support.chat import Chat
from tests.support.deployments import finished
from tests.upgrade import stored


async def test_they_are_imported_whole_and_can_be_taken_on(cloud, model):
    for session_id, expected in stored.load()["sessions"].items():
        for frame in exports.frames_in(expected["export"].encode().splitlines()):
            await cloud.syncing.stage(frame.contents)
            for batch in frame.batches:
                await cloud.syncing.replay(batch.events)
        chat = Chat(cloud.sessions, model, pb.Session(id=session_id))
        assert list(map(MessageToDict, await chat.events())) == expected["events"]
        assert (await cloud.sessions.explain(chat.id)).decode() == expected["requests"][-1]

    chat = Chat(cloud.sessions, model, pb.Session(id="changes"))
    await finished(cloud.syncing.steal(chat.id, directory=cloud.directory, force=True))
    chat.script("going on")
    assert await chat.run() == "going on"
