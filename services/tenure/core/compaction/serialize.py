"""Messages as labelled text, for a summary's request and for a checkpoint's recent part."""

from collections.abc import Iterable, Iterator

from tenure import v1 as pb
from tenure.core.files import file_label
from tenure.core.hosted import hosted_text
from tenure.core.markup import labelled

OUTPUT_CHARACTERS = 2000
SEPARATOR = "\n\n"


def serialize(message: pb.Message) -> str:
    """One whole message, with its calls' results. Empty if a model is shown nothing of it."""
    match message.WhichOneof("body"):
        case "user":
            return labelled("User", _with_files(message.user.text, message.user.files))
        case "shell":
            return labelled(
                "Shell", f"{message.shell.command}\n{_output(message.shell.call.result)}"
            )
        case "synthetic":
            return labelled("Synthetic context", message.synthetic.text)
        case "system":
            return labelled("System update", message.system.text)
        case "assistant":
            return "\n".join(line for part in message.assistant.parts for line in _part(part))
    return ""


def _part(part: pb.Part) -> Iterator[str]:
    """Reasoning is left out: Claude refuses a request that quotes any as text."""
    if part.text:
        yield labelled("Assistant", part.text)
    elif part.HasField("hosted_tool"):
        yield labelled("Tool result", _cut(hosted_text(part)))
    elif part.HasField("tool"):
        call, result = part.tool, part.tool.result
        yield labelled("Assistant tool call", f"{call.name}({call.arguments})")
        yield labelled("Tool error" if result.error else "Tool result", _output(result))


def _output(result: pb.ToolResult) -> str:
    text = f"{result.error}\n{result.output}".rstrip("\n") if result.error else result.output
    return _with_files(_cut(text), result.files)


def _with_files(text: str, files: Iterable[pb.File]) -> str:
    return "\n".join(filter(None, [text, *map(file_label, files)]))


def _cut(output: str) -> str:
    if len(output) <= OUTPUT_CHARACTERS:
        return output
    return output[:OUTPUT_CHARACTERS] + "\n[truncated]"
