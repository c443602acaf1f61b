"""An issuer's side of a login in the browser, at which the user agrees at once."""

import base64
import hashlib
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from .issuer import Issuer
from .server import Internet, Reply, Request


class BrowserLogin(Issuer):
    """Gives tokens only for its own code, and to the client that started the login."""

    def __init__(self, internet: Internet, agent: str):
        super().__init__(internet, agent)
        self.code, self._challenge = secrets.token_hex(8), None
        internet.route(r"GET .*/(authorize|auth)", self._authorize)
        account = {"uuid": "account-1", "email": "tester@example.org"}
        organization = {"uuid": "lab", "organization_type": "claude_max"}
        profile = {"account": account, "organization": organization}
        internet.route(r"GET .*/api/oauth/profile", lambda _: Reply.json(profile))
        internet.route(r"GET .*/claude_cli/roles", lambda _: Reply.json({}))

    def _authorize(self, request: Request) -> Reply:
        asked = dict(parse_qsl(urlsplit(request.path).query))
        self._challenge = asked.get("code_challenge")
        answer = urlencode({"code": self.code, "state": asked["state"]})
        location = f"{asked['redirect_uri']}?{answer}"
        return Reply(status=302, headers={"Location": location})

    def _renew(self, request: Request) -> Reply:
        is_json = request.body.startswith(b"{")
        asked = request.json() if is_json else dict(parse_qsl(request.body.decode()))
        if asked.get("grant_type") != "authorization_code":
            return super()._renew(request)
        digest = hashlib.sha256(asked.get("code_verifier", "").encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        # Gemini sends no challenge.
        if asked["code"] != self.code or self._challenge not in (challenge, None):
            return Reply.json({"error": "invalid_grant"}, 400)
        self._issue(life=3600)
        return Reply.json(
            {
                "access_token": self.access,
                "refresh_token": self.refresh,
                "id_token": self.identity,
                "expires_in": 3600,
                "scope": "user:inference user:profile",
            }
        )
