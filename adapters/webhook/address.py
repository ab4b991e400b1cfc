"""Where the API server finds the webhooks."""

from typing import Any, NamedTuple

CONFIGURATION_NAME = "moorage"
# A CRD's conversion webhook is told from another system's by its path.
MUTATE_PATH, CONVERT_PATH = "/moorage/mutate", "/moorage/convert"
DELEGATE_PATH, IDENTIFY_PATH = "/moorage/delegate", "/moorage/identify"
OUTFIT_PATH, WARN_PATH, USER_PATH = "/moorage/outfit", "/moorage/warn", "/moorage/user"
NODE_NAME_PATH, GRACE_PATH, PRIORITY_PATH = "/moorage/node-name", "/moorage/grace", "/moorage/priority"
# Like MUTATE_PATH, for the webhooks that are skipped in an outage.
OPTIONAL_PATH = "/moorage/optional"
FAIL_OPEN = (WARN_PATH, OPTIONAL_PATH, GRACE_PATH)


class Service(NamedTuple):
    """The Kubernetes Service in front of the webhooks."""

    namespace: str = "moorage-system"
    name: str = "moorage"
    port: int = 443


Address = Service | str  # a string is a URL


def client_config(address: Address, path: str) -> dict[str, Any]:
    """Return a webhook's clientConfig. The running processes add the caBundle."""
    if isinstance(address, Service):
        return {"service": {**address._asdict(), "path": path}}
    return {"url": address + path}
