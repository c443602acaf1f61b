"""A stand-in for the internet: every name resolves to one server, which plays each provider."""

from .accounts import COPILOT_MODEL, serve_copilot_account
from .dialects import Model
from .server import Internet, Reply, Request

__all__ = [
    "COPILOT_MODEL",
    "Internet",
    "Model",
    "Reply",
    "Request",
    "serve_copilot_account",
]
