"""The environment that keeps Flower and Ray on this machine."""

import os
import site
from pathlib import Path

NO_OUTSIDE_CONNECTIONS = {
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind loopback, on any system
    "RAY_USAGE_STATS_ENABLED": "0",
}


def child_environment(defaults: dict[str, str]) -> dict[str, str]:
    """The current environment, for a process that runs in another folder."""
    environment = defaults | dict(os.environ) | NO_OUTSIDE_CONNECTIONS
    for name in ("HF_HOME", "HF_HUB_CACHE", "RAY_AUTH_TOKEN_PATH", "XDG_CACHE_HOME"):
        if environment.get(name):
            environment[name] = str(Path(environment[name]).expanduser().absolute())
    return environment


def isolated_environment(scratch: Path) -> dict[str, str]:
    """The current environment, with a home and Ray's files in `scratch`.

    Ray queries the cloud providers' metadata addresses at every start, even with usage
    statistics off, unless it finds ~/ray_bootstrap_config.yaml. A home of our own can hold that
    file without touching the user's; what is looked up under the real one is pinned first.
    """
    (scratch / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    under_real_home = {
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # Hugging Face's models and token
        "XDG_CONFIG_HOME": str(Path.home() / ".config"),
    }
    if (token := Path.home() / ".ray" / "auth_token").is_file():
        under_real_home["RAY_AUTH_TOKEN_PATH"] = str(token)
    environment = child_environment(defaults=under_real_home)
    environment.pop("RAY_ADDRESS", None)
    return environment | {
        "HOME": str(scratch),
        "RAY_TMPDIR": str(scratch),
        "TMPDIR": str(scratch),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "TOKENIZERS_PARALLELISM": "false",
    }
