"""Asking an OpenAI-compatible server for one reply, with retries, and without ever showing its key."""

import asyncio
import ipaddress
import json
import random
import re
import time
import urllib.request
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import aiohttp

from areal_bus.config.judge import JudgeConfig
from areal_bus.data.prompts import Messages
from areal_bus.data.references import BadRow
from areal_bus.errors import UserError
from areal_bus.models.reward_models import judges_key

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 30.0
_CONNECTING_S = 20.0
_LONGEST_REPLY = 4 << 20
_LONGEST_EXCERPT = 300


class Reply(NamedTuple):
    text: str
    reasoning: str  # what the server has kept apart from the text
    retries: int


class _TryAgain(Exception):
    def __init__(self, problem: str, wait_s: float = 0.0) -> None:
        super().__init__(problem)
        self.wait_s = wait_s


class JudgeClient:
    """Every failure is a BadRow, which costs one answer."""

    def __init__(self, settings: JudgeConfig) -> None:
        self._settings, self._key = settings, judges_key(settings)
        parts = urlsplit(settings.url or "")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = parts._replace(path=path).geturl()
        self._proxy = _proxy_for(parts.scheme, parts.hostname or "")

    async def ask(self, messages: Messages) -> Reply:
        settings, loop = self._settings, asyncio.get_running_loop()
        deadline, retries = loop.time() + settings.timeout_s, 0
        limit = f"reward.judge.timeout_s = {settings.timeout_s:g} s"
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    return self._read(await self._post(messages), retries)
            except TimeoutError:
                raise self._error(f"did not reply within {limit}") from None
            except _TryAgain as failure:
                # The random part keeps the answers of a batch from coming back all at once.
                backoff_s = min(_FIRST_BACKOFF_S * 2 ** min(retries, 10), _LONGEST_BACKOFF_S)
                pause_s = (failure.wait_s or backoff_s) + random.uniform(0, backoff_s / 4)
                if retries == settings.retries:
                    raise self._error(f"{failure} (after {retries} retries)") from None
                if loop.time() + pause_s >= deadline:
                    raise self._error(
                        f"{failure}, and a wait of {pause_s:.0f} s would pass {limit}"
                    ) from None
            await asyncio.sleep(pause_s)
            retries += 1

    async def require_a_server(self) -> None:
        """For `check`: a wrong address is refused at once, where a run would go on retrying."""
        timeout = aiohttp.ClientTimeout(total=min(_CONNECTING_S, self._settings.timeout_s))
        try:
            async with aiohttp.request(
                "GET", self._url, allow_redirects=False, proxy=self._proxy, timeout=timeout
            ):
                pass  # any status shows that a server is there
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UserError(
                f"reward.judge.url: no server answers at {self._settings.url}: {_cause(error)}."
            ) from None

    def without_the_key(self, text: str) -> str:
        """A server may echo the request's headers."""
        if self._key:
            escaped = json.dumps(self._key)[1:-1]
            for form in (self._key, escaped, escaped.replace("/", "\\/"), quote(self._key, safe="")):
                text = text.replace(form, "[key]")
        return text

    def excerpt(self, text: str) -> str:
        shown, half = self.without_the_key(text).strip(), _LONGEST_EXCERPT // 2
        return repr(shown if len(shown) <= _LONGEST_EXCERPT else f"{shown[:half]} ... {shown[-half:]}")

    async def _post(self, messages: Messages) -> str:
        body = self._settings.request | {"model": self._settings.model, "messages": messages}
        try:
            async with aiohttp.request(
                "POST",
                self._url,
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                allow_redirects=False,  # the key and the answers go only where the user said
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECTING_S),
            ) as response:
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > _LONGEST_REPLY:
                        raise self._error(f"sent more than the limit of {_LONGEST_REPLY} bytes")
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise self._error(f"cannot be reached: {_cause(error)}") from None
        except aiohttp.ClientError as error:
            raise _TryAgain(f"cannot be reached: {_cause(error)}") from None
        text, status = content.decode(errors="replace"), response.status
        if status in (401, 403):  # such a reply often quotes a part of the key
            variable = self._settings.api_key_env
            advice = f"Check the key in {variable}" if variable else "Set reward.judge.api_key_env"
            raise self._error(f"refused the request with HTTP {status}. {advice}")
        if 300 <= status < 400:
            raise self._error(f"redirects with HTTP {status}. Put its final address in reward.judge.url")
        if status in (408, 409, 429) or status >= 500:
            wait_s = asked_wait_s(response.headers.get("Retry-After", ""), time.time())
            raise _TryAgain(f"replied with HTTP {status}: {self.excerpt(text)}", wait_s)
        if status >= 400:
            advice = ". Check reward.judge.model, and that reward.judge.url ends in /v1" * (status == 404)
            raise self._error(f"replied with HTTP {status}: {self.excerpt(text)}{advice}")
        return text

    def _read(self, body: str, retries: int) -> Reply:
        try:
            choice = json.loads(body)["choices"][0]
            message, ending = choice["message"], choice.get("finish_reason")
            text = message.get("content") or ""
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
            refusal = message.get("refusal")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._error(f"did not send a chat completion, but {self.excerpt(body)}") from None
        if ending in ("length", "model_length", "max_tokens"):
            raise self._error("was cut off at its token limit. Raise it in reward.judge.request")
        if ending in ("content_filter", "abort", "error"):
            raise self._error(f"was cut off by its server, with the finish_reason {ending}")
        if refusal and not text:
            raise self._error(f"declined to grade: {self.excerpt(str(refusal))}")
        if reasoning and not text:
            raise self._error(f"sent only its reasoning, and no verdict: {self.excerpt(str(reasoning))}")
        return Reply(str(text), str(reasoning), retries)

    def _error(self, problem: str) -> BadRow:
        return BadRow(f"the judge at {self._settings.url} {problem}.")


def asked_wait_s(retry_after: str, now: float) -> float:
    """Retry-After holds seconds or a date. 0 if it holds neither."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(retry_after)
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now, 0.0)
    return 0.0


def _cause(error: Exception) -> str:
    """Other errors than the system's may quote what the server sent, or a proxy's password."""
    return str(error.os_error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__


def _proxy_for(scheme: str, host: str) -> str | None:
    """aiohttp's own `trust_env` would also send the passwords in ~/.netrc."""
    is_here = host == "localhost"
    with suppress(ValueError):
        is_here = ipaddress.ip_address(host).is_loopback
    return None if is_here or urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
