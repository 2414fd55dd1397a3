"""Server-sent events, kept as bytes: text readers also split lines at characters that JSON may hold."""

from collections.abc import AsyncIterable, AsyncIterator

from execproof.gateway.limits import MAX_EXPANDED_BYTES, MIB, Refusal


def insist_on_size(size: int) -> None:
    if size > MAX_EXPANDED_BYTES:
        raise Refusal(502, f"the MCP server sent a message of over {MAX_EXPANDED_BYTES // MIB} MiB")


async def read_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[tuple[list[bytes], bytes]]:
    """Each event's lines other than `data`, and its data."""
    fields: list[bytes] = []
    data: list[bytes] = []
    unended: list[bytes] = []
    size, after_return = 0, False
    async for chunk in chunks:
        pieces = (chunk.removeprefix(b"\n") if after_return else chunk).splitlines(keepends=True)
        after_return = chunk.endswith(b"\r")
        for piece in pieces:
            unended.append(piece)
            insist_on_size(size := size + len(piece))
            if not piece.endswith((b"\r", b"\n")):
                continue
            line, unended = b"".join(unended).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf"), []
            name, _, value = line.partition(b":")
            if name == b"data":
                data.append(value.removeprefix(b" "))
            elif line:
                fields.append(line)
            else:
                yield fields, b"\n".join(data)
                fields, data, size = [], [], 0


def event(fields: list[bytes], data: bytes) -> bytes:
    """`data` is one line."""
    is_comment = not data and all(line.startswith(b":") for line in fields)
    return b"\n".join(fields if is_comment else [*fields, b"data: " + data]) + b"\n\n"
