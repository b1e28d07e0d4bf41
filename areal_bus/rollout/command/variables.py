"""A command's environment: ours, but with nothing that would send its calls anywhere but to its episode."""

import os
import re
from pathlib import Path

from areal_bus.config.command import search_path

SCRATCH = "AREAL_BUS_SCRATCH"
_REMOVED = re.compile(
    r"""(OPENAI|AZURE_OPENAI|ANTHROPIC)_(.*_)?
            (KEY|TOKEN|TOKEN_FILE|SECRET|URL|BASE|HOST|ENDPOINT|SOCKET|PROXY|HEADERS|API_TYPE|PROFILE
            |ORG_ID|ORGANIZATION|ORGANIZATION_ID|PROJECT|PROJECT_ID)
      | CLAUDE_CODE_(USE_(BEDROCK|VERTEX|FOUNDRY)|OAUTH_TOKEN)
      | AREAL_BUS_(?!WITHIN_).*  # system/reaper.py knows our processes by that one""",
    re.VERBOSE,
)
_LOOPBACK = ("127.0.0.1", "localhost")


def shared_variables(folder: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _REMOVED.fullmatch(name)}
    # By default openai-agents uploads each conversation to OpenAI, with the key that it was given.
    variables.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    variables.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    # Clients differ in which spelling they read first.
    hosts = [host.strip() for name in ("no_proxy", "NO_PROXY") for host in variables.get(name, "").split(",")]
    no_proxy = "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, [*hosts, *_LOOPBACK])))
    return variables | {"no_proxy": no_proxy, "NO_PROXY": no_proxy, "PATH": search_path(), "PWD": str(folder)}


def episode_variables(base_url: str, api_key: str, scratch: Path) -> dict[str, str]:
    """The further names are those that LangChain, LiteLLM and LlamaIndex read."""
    origin = base_url.removesuffix("/v1")  # Anthropic's clients add that themselves
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"), origin),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), api_key),
        SCRATCH: str(scratch),
    }
