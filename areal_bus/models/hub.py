"""Getting a model's files from the Hugging Face hub, or from its cache on this machine."""

import json
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import structlog
from huggingface_hub.errors import RevisionNotFoundError

from areal_bus.errors import UserError
from areal_bus.models import adapters

log = structlog.get_logger()
T = TypeVar("T")

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# Code and licences are only copied to the trained model.
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
# Without one of these a model may still load, and then behave differently.
_NEEDED_IF_LISTED = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
)
_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "merges.txt", "vocab.txt")
_RETRIES, _RETRIES_WITH_NO_CONNECTION = 8, 3
_LONGEST_BACKOFF_S, _LONGEST_WAIT_S = 60, 600


def is_a_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def cached(name: str, revision: str | None) -> Path | None:
    """The cache's folder for that revision, which is named for its commit. It may be incomplete."""
    with suppress(OSError, ValueError):
        for file in ("config.json", adapters.SETTINGS):
            if isinstance(
                config := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str
            ):
                return Path(config).parent
    return None


def unfinished(name: str, folder: Path) -> str | None:
    """What an interrupted download or copy has left undone in a cached folder, as far as is known offline."""
    sizes = _cached_sizes(name, folder.name)
    for file, size in sizes.items():
        if (folder / file).exists() and (folder / file).stat().st_size != size:
            return f"its {file} is damaged or cut short"
        if file in _NEEDED_IF_LISTED and not (folder / file).exists():
            return f"it lacks {file}"
    for pattern in WEIGHT_FILES:
        shards, whole = list(folder.glob(pattern.replace("*", "-*-of-*"))), pattern.replace("*", "")
        if shards and not any(folder.glob(f"{whole}*")):
            return f"it lacks {whole}.index.json"
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES) and (
        not (sizes or adapters.is_adapter(folder))
        or any(fnmatch(file, pattern) for file in sizes for pattern in _VOCABULARIES)
    ):
        return "it lacks its tokenizer's vocabulary"
    for path in sorted(folder.glob("*.json")) if not sizes else ():
        try:
            json.loads(path.read_bytes())
        except (OSError, ValueError):
            return f"its {path.name} is damaged or cut short"
    return None


def download(name: str, revision: str | None, cache_problem: str | None) -> Path:
    """Fetch whatever the cache lacks. `cache_problem` is what is wrong with its copy, if it has one."""
    try:
        return _with_retries(lambda: _download(name, revision))
    except Exception as error:  # the hub's and its HTTP client's errors have no common base
        if any(isinstance(cause, RevisionNotFoundError) for cause in _causes(error)):
            raise UserError(
                f'model {name}: the Hugging Face hub has no branch, tag or commit "{revision}" of it. '
                "Check model_revision."
            ) from None
        model, cause = f"{name} at {revision}" if revision else name, _first_line(error)
        here = f"its cached copy is incomplete ({cache_problem})" if cache_problem else "no such folder"
        if _response(error) is not None and _retries(error):
            advice = "The hub is busy or down. Try again later, or log in with HF_TOKEN for a higher limit."
        elif cache_problem:
            advice = "Run this again where the hub can be reached, with HF_HUB_OFFLINE unset."
        else:
            advice = "Check the name, your login and the network."
        raise UserError(
            f"model {model}: {here}, and the Hugging Face hub did not provide it ({cause}). {advice}"
        ) from None


def _download(name: str, revision: str | None) -> Path:
    # snapshot_download asks this too, but hides a failure if the cache has any part of the model.
    files = huggingface_hub.model_info(name, revision=revision or "main").siblings or []
    kinds = (*WEIGHT_FILES, *adapters.WEIGHTS)
    weights = [kind for kind in kinds if any(fnmatch(file.rfilename, kind) for file in files)][:1]
    patterns = [*_SMALL_FILES, *weights]
    folder = Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    )
    # It also takes any file that is there to be whole.
    sizes = _sizes(huggingface_hub.list_repo_tree(name, recursive=True, revision=folder.name))
    for file, size in sizes.items():
        is_whole = (folder / file).exists() and (folder / file).stat().st_size == size
        if not is_whole and any(fnmatch(file, pattern) for pattern in patterns):
            huggingface_hub.hf_hub_download(name, file, revision=folder.name, force_download=True)
    return folder


def _cached_sizes(name: str, commit: str) -> dict[str, int]:
    """Empty if the cache has no list of the commit's files. Older releases of the library keep none."""
    with suppress(Exception):
        return _sizes(huggingface_hub.get_cached_repo_tree(name, revision=commit))
    return {}


def _sizes(entries: Iterable[Any]) -> dict[str, int]:
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size") and "/" not in entry.path}


def _with_retries(request: Callable[[], T]) -> T:
    """The library retries a file's download five times by itself, but not its first request."""
    retry, waited_s = 0, 0.0
    while True:
        try:
            return request()
        except Exception as error:
            # The random part keeps the workers of a cluster from coming back all at once.
            backoff_s = min(2**retry, _LONGEST_BACKOFF_S) * random.uniform(1, 1.25)
            pause_s = max(backoff_s, _asked_wait_s(_response(error)))
            if retry >= _retries(error) or waited_s + pause_s > _LONGEST_WAIT_S:
                raise
            log.warning(f"asking the model hub again in {pause_s:.0f} s", because=_first_line(error))
            time.sleep(pause_s)
            retry, waited_s = retry + 1, waited_s + pause_s


def _retries(error: BaseException) -> int:
    """How often a request that fails in this way is worth repeating."""
    if (response := _response(error)) is not None:
        return _RETRIES if response.status_code in (408, 429) or response.status_code >= 500 else 0
    # By name, because releases of the library use different HTTP clients.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if kinds & {"ConnectError", "ConnectTimeout"}:  # most often the machine has no network
        return _RETRIES_WITH_NO_CONNECTION
    return _RETRIES if kinds & {"NetworkError", "TimeoutException", "RemoteProtocolError"} else 0


def _asked_wait_s(response: Any) -> float:
    """Retry-After holds seconds or a date. The hub's own RateLimit has what remains (r), and for how long."""
    headers = {} if response is None else response.headers
    after = headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time()
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0.0


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _first_line(error: BaseException) -> str:
    cause = next((cause for cause in _causes(error) if hasattr(cause, "response")), error)
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
