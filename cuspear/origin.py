"""Where this copy of cuspear was installed from, so that a message can say how to add an extra."""

import json


def install_command(extra: str) -> str:
    """The pip command for the wheel or the git URL that pip recorded, and otherwise for a checkout."""
    from importlib import metadata  # Here, because it is slow to import and only errors need it.

    try:
        origin = json.loads(metadata.distribution("cuspear").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{origin['url']}@{repository['commit_id']}"
    elif "archive_info" in origin:
        url = origin["url"]
    else:
        return f'pip install ".[{extra}]" in a checkout'
    return f'pip install "cuspear[{extra}] @ {url}"'
