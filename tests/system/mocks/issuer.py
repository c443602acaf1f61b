"""The providers' OAuth servers, and the files in which agents keep what those issue."""

import base64
import json
import secrets
import threading
import time
from urllib.parse import parse_qsl

from .server import Internet, Reply, Request

ACCOUNT = "account-1"


def _web_token(claims: dict) -> str:
    parts = (json.dumps(part).encode() for part in ({"alg": "RS256"}, claims))
    encoded = (base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
    return ".".join([*encoded, secrets.token_hex(20)])


class Issuer:
    """The first access token that it issues is expired, so that agents must refresh."""

    def __init__(self, internet: Internet, agent: str, plan="plus"):
        self.plan = plan
        self.agent, self.refreshes, self.issued = agent, 0, []
        self.refresh = None
        self.delay = 0.0
        self._lock = threading.Lock()
        self._issue(life=-60)
        internet.route(
            r"POST (platform\.claude|auth\.openai|oauth2\.googleapis)\.com/(.*/)?token",
            self._renew,
        )
        account = {
            "id": ACCOUNT,
            "plan_type": plan,
            "structure": "personal" if plan == "plus" else "workspace",
            "workspace_backend_origin": "https://chatgpt.com",
            "account_routing_override": "NO_CONSTRAINT",
        }
        for pattern, answer in {
            r"GET chatgpt\.com/backend-api/wham/accounts/check": {
                "accounts": [account],
                "account_ordering": [ACCOUNT],
                "default_account_id": ACCOUNT,
            },
            r"GET chatgpt\.com/backend-api/wham/config/bundle": {},
            r"POST oauth2\.googleapis\.com/tokeninfo": {
                "expires_in": 3600,
                "scope": "openid",
            },
            r"POST .*:loadCodeAssist": {
                "currentTier": {"id": "standard-tier", "name": "Standard"},
                "cloudaicompanionProject": "p",
            },
        }.items():
            internet.route(pattern, lambda _, answer=answer: Reply.json(answer))

    def _issue(self, life: int):
        self.expiry = int(time.time()) + life
        account = {"chatgpt_account_id": ACCOUNT, "chatgpt_plan_type": self.plan}
        claims = {
            "exp": self.expiry,
            "email": "tester@example.org",
            "https://api.openai.com/auth": account,
        }
        self.identity = _web_token(claims)
        self.access = {"claude": "sk-ant-oat01-", "gemini": "ya29."}.get(
            self.agent, ""
        ) + secrets.token_hex(24)
        if self.agent == "codex":
            self.access = _web_token(claims)
        # Google's lasts. The others work once.
        if self.agent != "gemini" or not self.refresh:
            self.refresh = secrets.token_hex(24)
        self.issued += [self.access, self.refresh, self.identity]

    def _renew(self, request: Request) -> Reply:
        is_json = request.body.startswith(b"{")
        asked = request.json() if is_json else dict(parse_qsl(request.body.decode()))
        with self._lock:
            if asked.get("refresh_token") != self.refresh:
                return Reply.json({"error": "invalid_grant"}, 400)
            self.refreshes += 1
            self._issue(life=3600)
        time.sleep(self.delay)
        return Reply.json(
            {
                "access_token": self.access,
                "refresh_token": self.refresh,
                "id_token": self.identity,
                "expires_in": 3600,
                "scope": "user:inference user:profile",
            }
        )

    def login_file(self) -> tuple[str, str]:
        """The path and the text of the agent's file after a login."""
        path, content = {
            "claude": (
                ".claude/.credentials.json",
                {
                    "claudeAiOauth": {
                        "accessToken": self.access,
                        "refreshToken": self.refresh,
                        "expiresAt": self.expiry * 1000,
                        "scopes": ["user:inference", "user:profile"],
                        "subscriptionType": "max",
                    }
                },
            ),
            "codex": (
                ".codex/auth.json",
                {
                    "auth_mode": "chatgpt",
                    "OPENAI_API_KEY": None,
                    "last_refresh": "2020-01-01T00:00:00Z",
                    "tokens": {
                        "id_token": self.identity,
                        "access_token": self.access,
                        "refresh_token": self.refresh,
                        "account_id": ACCOUNT,
                    },
                },
            ),
            "gemini": (
                ".gemini/oauth_creds.json",
                {
                    "access_token": self.access,
                    "refresh_token": self.refresh,
                    "id_token": self.identity,
                    "expiry_date": self.expiry * 1000,
                    "token_type": "Bearer",
                },
            ),
        }[self.agent]
        return path, json.dumps(content)
