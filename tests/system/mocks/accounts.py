"""What an agent asks about its user's account before it sends a prompt."""

from .server import Internet, Reply

COPILOT_MODEL = "gpt-5.4"


def serve_copilot_account(internet: Internet):
    user = {
        "login": "tester",
        "copilot_plan": "individual",
        "chat_enabled": True,
        "endpoints": {
            service: f"https://{service}.individual.githubcopilot.com"
            for service in ("api", "telemetry")
        },
    }
    model = {
        "id": COPILOT_MODEL,
        "name": COPILOT_MODEL,
        "model_picker_enabled": True,
        "supported_endpoints": ["/chat/completions"],
        "capabilities": {
            "type": "chat",
            "family": COPILOT_MODEL,
            "limits": {
                "max_prompt_tokens": 100_000,
                "max_context_window_tokens": 128_000,
            },
            "supports": {"tool_calls": True, "streaming": True},
        },
    }
    internet.route(
        r"GET api\.github\.com/copilot_internal/user", lambda _: Reply.json(user)
    )
    internet.route(
        r"GET .*\.githubcopilot\.com/models", lambda _: Reply.json({"data": [model]})
    )
