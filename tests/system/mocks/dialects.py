"""One scripted model behind the APIs of Anthropic, OpenAI (both of them) and Google."""

import base64
import json
import struct
import uuid
import zlib

from .server import Internet, Reply, Request

SHELL_TOOLS = ("Bash", "bash", "run_shell_command")


class Model:
    """Has the agent run `command`, if there is one, and then says `answer`."""

    def __init__(self, internet: Internet):
        self.command: str | None = None
        # A tool to call in place of the shell, with arguments that hold `command`.
        self.tool: tuple[str, dict] | None = None
        # A script for Codex to run in place of the command.
        self.script: str | None = None
        self.answer = "The mock has spoken."
        self.prompts: list[Request] = []
        for pattern, dialect in {
            r"POST .*/v1/messages": self.messages,
            r"POST .*/model/.*/invoke-with-response-stream": self.bedrock,
            r"POST .*/responses": self.responses,
            r"POST .*/chat/completions": self.chat,
            r"POST .*:streamGenerateContent": self.gemini,
            r"POST cloudcode-pa\.googleapis\.com/.*:streamGenerateContent": self.code_assist,
        }.items():
            internet.route(pattern, dialect)
        internet.route(r"POST .*:generateContent", _routing)
        internet.route(
            r"POST cloudcode-pa\.googleapis\.com/.*:generateContent",
            lambda request: _wrapped(_routing(request)),
        )
        # Codex tries a WebSocket first, and gives up at once only on this status.
        internet.route(r"GET .*/responses", lambda _: Reply(status=426))

    def _due(self, request: Request) -> bool:
        """Records a prompt, and tells whether its history still lacks the command."""
        self.prompts.append(request)
        return self.command is not None and not request.mentions(self.command)

    def _call(self, request: Request, tools: list[dict]) -> tuple[str, dict] | None:
        """The tool to call now, with its arguments. Side requests offer no shell."""
        if self.tool and any(tool.get("name") == self.tool[0] for tool in tools):
            return self.tool if self._due(request) else None
        offered = [tool["name"] for tool in tools if tool.get("name") in SHELL_TOOLS]
        if self._due(request) and offered:
            return offered[0], {
                "command": self.command,
                "description": "Run the script",
            }
        return None

    def messages(self, request: Request) -> Reply:
        body = request.json()
        if call := self._call(request, body.get("tools", [])):
            block = {
                "type": "tool_use",
                "id": _id("toolu"),
                "name": call[0],
                "input": {},
            }
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        else:
            block = {"type": "text", "text": ""}
            delta = {"type": "text_delta", "text": self.answer}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": _id("msg"),
            "type": "message",
            "role": "assistant",
            "content": [],
        }
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        return Reply.events(
            [
                {
                    "type": "message_start",
                    "message": message | {"model": body.get("model"), "usage": usage},
                },
                {"type": "content_block_start", "index": 0, "content_block": block},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
                {"type": "message_delta", "delta": stop, "usage": usage},
                {"type": "message_stop"},
            ]
        )

    def bedrock(self, request: Request) -> Reply:
        """Anthropic's events, each in a frame of Amazon's binary stream."""
        lines = self.messages(request).body.splitlines()
        events = (line[6:] for line in lines if line.startswith(b"data: "))
        frames = b"".join(map(_amazon_frame, events))
        return Reply(frames, content_type="application/vnd.amazon.eventstream")

    def responses(self, request: Request) -> Reply:
        is_due = self._due(request)
        if is_due or (self.script and not request.mentions(self.script)):
            script = self.script or (
                f"text(await tools.exec_command({json.dumps({'cmd': self.command})}))"
            )
            item = {
                "type": "custom_tool_call",
                "name": "exec",
                "call_id": _id("call"),
                "input": script,
            }
        else:
            content = [{"type": "output_text", "text": self.answer}]
            item = {
                "type": "message",
                "id": _id("msg"),
                "role": "assistant",
                "content": content,
            }
        response = {"id": _id("resp")}
        return Reply.events(
            [
                {"type": "response.created", "response": response},
                {"type": "response.output_item.done", "item": item},
                {"type": "response.completed", "response": response},
            ]
        )

    def chat(self, request: Request) -> Reply:
        body = request.json()
        message = {"role": "assistant"}
        if call := self._call(
            request, [tool.get("function", {}) for tool in body.get("tools", [])]
        ):
            function = {"name": call[0], "arguments": json.dumps(call[1])}
            message["tool_calls"] = [
                {
                    "index": 0,
                    "id": _id("call"),
                    "type": "function",
                    "function": function,
                }
            ]
        else:
            message["content"] = self.answer
        head = {"id": _id("chatcmpl"), "created": 0, "model": body["model"]}
        last = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
        if not body.get("stream"):
            return Reply.json(
                head
                | {
                    "object": "chat.completion",
                    "choices": [last | {"message": message}],
                }
            )
        choices = [{"index": 0, "delta": message}, last | {"delta": {}}]
        chunks = [
            head | {"object": "chat.completion.chunk", "choices": [choice]}
            for choice in choices
        ]
        return Reply.events(chunks, end="data: [DONE]\n\n")

    def code_assist(self, request: Request) -> Reply:
        request.body = json.dumps(request.json()["request"]).encode()
        return _wrapped(self.gemini(request))

    def gemini(self, request: Request) -> Reply:
        groups = request.json().get("tools", [])
        tools = [
            tool for group in groups for tool in group.get("functionDeclarations", [])
        ]
        if call := self._call(request, tools):
            return Reply.events(
                [_candidate({"functionCall": {"name": call[0], "args": call[1]}})]
            )
        return Reply.events([_candidate({"text": self.answer})])


def _amazon_frame(event: bytes) -> bytes:
    fields = {b":event-type": b"chunk", b":message-type": b"event"}
    head = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in fields.items()
    )
    body = json.dumps({"bytes": base64.b64encode(event).decode()}).encode()
    frame = struct.pack(">II", len(head) + len(body) + 16, len(head))
    frame += struct.pack(">I", zlib.crc32(frame)) + head + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def _wrapped(reply: Reply) -> Reply:
    """Code Assist puts each of Gemini's answers into a `response`."""
    if reply.content_type == "application/json":
        return Reply.json({"response": json.loads(reply.body)})
    return Reply.events([{"response": json.loads(reply.body.removeprefix(b"data: "))}])


def _routing(_request: Request) -> Reply:
    """Gemini first asks a small model how hard the prompt is."""
    verdict = {"complexity_reasoning": "It is a test.", "complexity_score": 1}
    return Reply.json(_candidate({"text": json.dumps(verdict)}))


def _candidate(part: dict) -> dict:
    return {
        "candidates": [
            {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        ]
    }


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
