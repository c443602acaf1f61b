"""A stand-in for the internet: every name resolves to one server, which plays each provider."""

from .dialects import Model
from .server import Internet, Reply, Request

__all__ = ["Internet", "Model", "Reply", "Request"]
