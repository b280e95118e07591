"""Messages and rows in few words."""

ARGUMENTS = {"city": "Oslo"}
TOOL = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
}
WRAPPED_TOOL = {"type": "function", "function": TOOL}
RESULT = {"role": "tool", "name": "weather", "content": "-3"}
SYSTEM = {"role": "system", "content": "Be brief."}


def user(content="Hi"):
    return {"role": "user", "content": content}


def answer(content="Cold", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments=ARGUMENTS, content="", **fields):
    function = {"name": "weather", "arguments": arguments}
    return answer(content, tool_calls=[{"type": "function", "function": function}], **fields)


def asked(*completion, prompt=None, **columns):
    return {"prompt": prompt or [user()], "completion": list(completion), **columns}
