"""Who may make each call of each service."""

from importlib import import_module
from pathlib import Path

import grpc
from google.protobuf.message_factory import GetMessageClass

from tenure import v1 as pb
from tenure.rpc import bearer, decode_error
from tenure.store.tokens import Role

PROTOS = sorted(Path(__file__).parents[2].glob("proto/tenure/v1/*.proto"))
METHODS = [
    method
    for proto in PROTOS
    for service in import_module(f"tenure.v1.{proto.stem}_pb2").DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
# What a request needs beside a session's id to be well formed.
REQUIRED = {
    "Prompt": {"text": "x"},
    "ReplyApproval": {"approval_id": "x"},
    "CancelInput": {"input_id": "x"},
    "SubmitToolResult": {"call_id": "x"},
    "Shell": {"command": "x"},
    "Steal": {"workspace": "laptop", "force": True},
    "Push": {"peer": "cloud"},
    "HandOver": {"workspace": "cloud"},
    "CreateSession": {"directory": "/"},
}


def roles_of(method):
    if method.name in ("History", "Replay", "StageContent"):
        return {Role.CLIENT, Role.PEER}
    if method.name in ("Locate", "HandOver", "Adopt"):
        return {Role.PEER}
    for_users = method.containing_service.name in ("SessionService", "SyncService")
    return {Role.CLIENT if for_users else Role.SERVICE}


async def call(deployment, method, token, **fields):
    """The responses, or the reason of the refusal."""
    service, cluster = method.containing_service, deployment.cluster
    host = {
        "SyncService": deployment.sync_service,
        "OwnershipService": cluster.replicas[0],
        "CompactionService": cluster.compactors[0],
    }.get(service.name, deployment.runner)
    request = GetMessageClass(method.input_type)(**fields).SerializeToString()
    async with grpc.aio.insecure_channel(host.address) as channel:
        # One batch: grpc.aio hides the status of a call that is refused before a later write.
        responses = channel.unary_stream(f"/{service.full_name}/{method.name}")
        try:
            return [each async for each in responses(request, metadata=token and bearer(token))]
        except grpc.aio.AioRpcError as error:
            return decode_error(error, "").reason


def tokens_of(deployment, project):
    return {
        Role.CLIENT: deployment.cluster.mint(Role.CLIENT, project),
        Role.PEER: deployment.peer_token("cloud", project),
        Role.SERVICE: deployment.cluster.mint(Role.SERVICE),
    }


async def test_every_call_needs_a_token_of_its_role(laptop):
    tokens = tokens_of(laptop, "default")
    assert len({method.containing_service for method in METHODS}) == 5
    for method in METHODS:
        for token in (None, "guess"):
            assert await call(laptop, method, token) == pb.ERROR_REASON_TOKEN_INVALID, method.name
        for role in set(Role) - roles_of(method):
            refusal = await call(laptop, method, tokens[role])
            assert refusal == pb.ERROR_REASON_ROLE_NOT_ALLOWED, (method.name, role)


async def test_no_call_reaches_another_projects_session(laptop, chat):
    tokens, before = tokens_of(laptop, "other"), await chat.get()
    for method in METHODS:
        fields = dict(REQUIRED.get(method.name, {}))
        if names_it := "session_id" in method.input_type.fields_by_name:
            fields["session_id"] = chat.id
        elif names_it := method.name == "Watch":
            fields["follow"] = [{"session_id": chat.id}]
        for role in roles_of(method) - {Role.SERVICE}:
            outcome = await call(laptop, method, tokens[role], **fields)
            if method.name == "CreateSession":
                assert outcome == pb.ERROR_REASON_SESSION_EXISTS
            elif names_it and method.name != "Locate":
                assert outcome == pb.ERROR_REASON_SESSION_NOT_FOUND, method.name
            else:
                assert chat.id not in str(outcome), method.name
    assert await chat.get() == before
