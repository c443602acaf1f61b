"""A stand-in for the internet: every name resolves to one server, which plays each provider."""

from .accounts import COPILOT_MODEL, serve_copilot_account
from .dialects import Model
from .issuer import Issuer
from .server import Internet, Reply, Request

__all__ = [
    "COPILOT_MODEL",
    "Internet",
    "Issuer",
    "Model",
    "Reply",
    "Request",
    "serve_copilot_account",
]
