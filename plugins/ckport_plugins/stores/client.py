"""Calls to a storage client: retried while the fault may pass, and reported without credentials."""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from ckport import Error
from ckport.text import without_credentials

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE = 0.2  # seconds; each later pause is twice as long

_PASSING_STATUS = (408, 429, 500, 502, 503, 504)
# By name, because each belongs to an optional library: aiohttp, botocore, httpx, requests, urllib3.
_PASSING_CLASS = re.compile(r"Connection|Timeout|IncompleteRead|Payload|Checksum|HTTPClient|Transport|ResponseParser")
_ONE_CONNECTION = re.compile(r"(.*::)?(ftp|sftp|ssh)://", re.IGNORECASE)  # which threads cannot share
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY(_ID)?$")


class Refused(Error):
    """The store knows the credentials, and they lack a permission."""


class Client:
    """Makes the calls of one store."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._is_down = False
        self._turn = threading.RLock() if _ONE_CONNECTION.match(url) else nullcontext()

    def call(self, doing: str, subject: str, action: Callable[[], T], *expected: type[OSError]) -> T:
        """The result of an action that is safe to repeat. Any fault but the `expected` ones becomes an `Error`."""
        # Cleaning up after a store has gone away takes several calls, and should not wait as long for each.
        return self._attempt(2 if self._is_down else ATTEMPTS, doing, subject, action, expected)

    def once(self, doing: str, subject: str, action: Callable[[], T]) -> T:
        return self._attempt(1, doing, subject, action, ())

    def _attempt(
        self, attempts: int, doing: str, subject: str, action: Callable[[], T], expected: tuple[type[OSError], ...]
    ) -> T:
        kind = Error
        for attempt in range(attempts):
            if attempt:
                time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * random.uniform(0.5, 1))
            try:
                with self._turn:
                    result = action()
            except Error:
                raise
            except Exception as error:
                # Some clients report any failure as a missing file.
                may_pass = _may_pass(error)
                if isinstance(error, expected) and not may_pass:
                    raise
                cause = self._describe(error)
                if may_pass:
                    continue
                kind = Refused if _is_refusal(error) else Error
                remedy = "Check the URL, the credentials and the storage options."
                break
            self._is_down = False
            return result
        else:
            self._is_down = True
            remedy = f"Gave up after {attempts} attempts; try again later." if attempts > 1 else "Try again later."
        # Raised out here, so that the client's own exception, which may quote a secret, is not attached.
        raise kind(cause, remedy=remedy).at(subject, doing)

    def _describe(self, error: Exception) -> str:
        text = without_credentials(getattr(error, "strerror", None) or str(error))
        for secret in sorted(set(self._secrets()), key=len, reverse=True):
            if len(secret) >= 4:
                text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
        text = " ".join(text.split())[:300].rstrip(".")
        return text if type(error) in (OSError, ConnectionError) and text else f"{type(error).__name__}: {text}"

    def _secrets(self) -> Iterator[str]:
        if "@" in self._url and without_credentials(self._url) != self._url:
            for part in self._url.partition("://")[2].partition("@")[0].split(":", 1):
                yield from (part, unquote(part))
        if self._url.lower().startswith("http"):
            query = self._url.partition("?")[2]
            yield from (query, *(value for _, value in parse_qsl(query)))
        for text in _texts(self._options):
            yield from (text, text.rpartition(" ")[2])  # the second as in "Bearer TOKEN"
        yield from (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif isinstance(value, str | int):
        yield str(value)


def status_of(error: BaseException) -> object:
    """The HTTP status behind an exception, wherever its library keeps that."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)


def _is_refusal(error: BaseException) -> bool:
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, Mapping):  # S3 answers 403 to a wrong key too, with another code. HEAD has only the status
        return response.get("Error", {}).get("Code") in ("AccessDenied", "403")
    # gcsfs has no class for it, and GCS answers 401 to a caller without a login.
    return str(error).startswith("Forbidden") or (status_of(error) == 401 and "storage.objects." in str(error))


def _may_pass(error: BaseException) -> bool:
    if status_of(error) == 401 and "Invalid Credentials" in str(error):  # a token of GCS that has just expired
        return True
    if status_of(error) in _PASSING_STATUS or any(_PASSING_CLASS.search(c.__name__) for c in type(error).__mro__):
        return True
    return error.__cause__ is not None and error.__cause__ is not error and _may_pass(error.__cause__)
