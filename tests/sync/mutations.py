"""Random changes to a valid log. They follow the protos, so a new field is tried without a word."""

import hashlib
import math
from copy import copy

from google.protobuf.descriptor import FieldDescriptor

from tenure import v1 as pb

BODIES = list(pb.Event.DESCRIPTOR.oneofs_by_name["body"].fields)
ODD_TEXTS = [
    "",
    " ",
    "\0",
    "bash",
    "/",
    "/etc",
    "[]",
    "{}",
    '{"type": 1}',
    "é" * 300,
    "a/b",
    "\x1b",
]
ODD_NUMBERS = {
    FieldDescriptor.CPPTYPE_INT32: [0, 1, -1, 2**31 - 1, -(2**31)],
    FieldDescriptor.CPPTYPE_INT64: [0, 1, -1, 2**40, 2**63 - 1, -(2**63)],
    FieldDescriptor.CPPTYPE_UINT32: [0, 2**32 - 1],
    FieldDescriptor.CPPTYPE_DOUBLE: [0, -1, 1e300, math.inf, math.nan],
    FieldDescriptor.CPPTYPE_BOOL: [True, True, False],
}


def mutated(rng, original):
    """A prefix of the log, with up to three changes. Its events are yet to be given their ids."""
    log = [copy(event) for event in original[: rng.randint(2, len(original) * 3 // 2)]]
    texts = sorted({text for event in log for text in _texts_in(_body(event))})
    for _ in range(rng.randint(1, 3)):
        place = max(rng.randrange(len(log)), rng.randrange(len(log)))  # The end matters most.
        match rng.choice(["drop", "repeat", "move", "invent", "change", "change", "change"]):
            case "drop" if place:
                del log[place]
            case "repeat":
                log.insert(place + 1, copy(rng.choice(original[1:])))
            case "move" if place:
                log.insert(rng.randint(1, len(log) - 1), log.pop(place))
            case "invent":
                log.insert(place + 1, event := pb.Event())
                getattr(event, rng.choice(BODIES).name).SetInParent()
                for _ in range(rng.randint(0, 4)):
                    _change(rng, _body(event), texts)
            case _:
                _change(rng, _body(log[place]), texts)
    return log


def mutate_setup(rng, log, contents):
    """Give the last turn a changed `RequestSetup`, and return that as content to send."""
    turns = [event.turn_started for event in log if event.HasField("turn_started")]
    if not turns or turns[-1].setup_hash.hex() not in contents:
        return []
    setup = pb.RequestSetup.FromString(contents[turns[-1].setup_hash.hex()])
    _change(rng, setup, sorted(_texts_in(setup)))
    data = setup.SerializeToString()[: rng.choice([None, None, 7])]
    turns[-1].setup_hash = hashlib.sha256(data).digest()
    return [pb.ContentPiece(hash=turns[-1].setup_hash.hex(), data=data)]


def _body(event):
    return getattr(event, event.WhichOneof("body"))


def _texts_in(message):
    for field, value in message.ListFields():
        for each in value if field.is_repeated else [value]:
            if isinstance(each, str):
                yield each
            elif field.message_type:
                yield from _texts_in(each)


def _change(rng, message, texts):
    """Set or clear one field, at any depth. A text is often one from elsewhere in the log."""
    present = [field for field, _ in message.ListFields()]
    if not (fields := [*present, *message.DESCRIPTOR.fields]):
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    if field in present and rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name
        value[_scalar(rng, entry["key"], texts)] = _scalar(rng, entry["value"], texts)
    elif field.message_type and field.is_repeated:
        _change(rng, rng.choice(value) if value and rng.random() < 0.7 else value.add(), texts)
    elif field.message_type:
        value.SetInParent()
        _change(rng, value, texts)
    elif field.is_repeated:
        value.append(_scalar(rng, field, texts))
    else:
        setattr(message, field.name, _scalar(rng, field, texts))


def _scalar(rng, field, texts):
    if field.enum_type:
        return rng.choice([*field.enum_type.values_by_number, 99])
    if field.type == FieldDescriptor.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 3, 32]))
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(rng.choice([ODD_TEXTS, texts]))
    return rng.choice(ODD_NUMBERS[field.cpp_type])
