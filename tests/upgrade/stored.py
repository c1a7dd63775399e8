"""What release 0.1.0 stored, as `record.py` recorded it. That script uses this module too."""

import json
import lzma
from pathlib import Path

import psycopg
from google.protobuf.message import Message

from tenure import v1 as pb

FILE = Path(__file__).with_name("release-0.1.0.json.xz")
# Each recorded session works in a folder of its own below this one.
FOLDER = "/srv/recorded"


def load():
    """A dict of:

    database  SQL that makes the release's tables, routines and rows
    files     the text of the files that the sessions changed, by their path below `FOLDER`
    sessions  by id: its `events` and `messages` as JSON, its `requests`, and its `export`
    """
    return json.loads(lzma.decompress(FILE.read_bytes()))


def config(url):
    """To follow the scripted model's own, which speaks Chat Completions."""
    return f"""
        [providers.scripted.models.model]
        context = 200000
        [providers.scripted.models.small]
        context = 16000
        output = 500
        [providers.responses]
        protocol = "responses"
        base_url = "{url}"
        [providers.responses.models.tuned]
        context = 200000
        reasoning_effort = "high"
        [providers.claude]
        protocol = "anthropic"
        base_url = "{url}"
        [providers.claude.models.tuned]
        context = 200000
        reasoning_effort = "high"
        body.tools = [{{ type = "web_search", name = "web_search" }}]
        [agents.brief]
        max_steps = 2
    """


def relocate(database_url, old, new):
    """Rewrite the database as if its sessions had always worked in another folder."""
    with psycopg.connect(database_url) as connection:
        connection.execute("update session set directory = replace(directory, %s, %s)", (old, new))
        for table, column, kind in [
            ("session", "summary", pb.Session),
            ("session_event", "data", pb.Event),
        ]:
            for row_id, data in connection.execute(f"select id, {column} from {table}").fetchall():
                if old.encode() in data:
                    _replace(message := kind.FromString(data), old, new)
                    update = f"update {table} set {column} = %s where id = %s"
                    connection.execute(update, (message.SerializeToString(), row_id))


def _replace(message, old, new):
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, value.replace(old, new))
        elif field.message_type:
            for each in value if field.is_repeated else [value]:
                if isinstance(each, Message):
                    _replace(each, old, new)
