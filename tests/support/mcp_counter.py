"""An MCP server on standard input and output. It notes its start and its end in a file."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ANSWERS = {
    "initialize": lambda params: {
        "protocolVersion": params["protocolVersion"],
        "capabilities": {"tools": {}, "prompts": {}},
        "serverInfo": {"name": "counter", "version": "1"},
    },
    "tools/list": lambda _: {"tools": [{"name": "add", "inputSchema": SCHEMA}]},
    "tools/call": lambda params: {
        "content": [{"type": "text", "text": str(sum(params["arguments"].values()))}]
    },
    "prompts/get": lambda _: {
        "messages": [{"role": "user", "content": {"type": "text", "text": "Add up."}}]
    },
}


def note(what):
    with open(sys.argv[1], "a") as file:
        print(what, file=file)


if __name__ == "__main__":
    note("start")
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        note(request["method"])
        reply = {"error": {"code": -32601, "message": "Method not found"}}
        if answer := ANSWERS.get(request["method"]):
            reply = {"result": answer(request.get("params"))}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
    note("end")
