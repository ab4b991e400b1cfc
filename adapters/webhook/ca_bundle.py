"""The objects that make the API server call the webhooks: our configuration, and the CRDs that we convert."""

from moorage.adapters.tls.ca_bundle import CONFIGURATION, CRD, CaBundleTarget
from moorage.adapters.webhook.address import CONFIGURATION_NAME, CONVERT_PATH
from moorage.core.framework.webhooks import Converter
from moorage.core.policy import Policy


def ca_bundle_targets(policy: Policy) -> list[CaBundleTarget]:
    """List the objects whose caBundle must have the webhook server's certificate."""
    converted = (each.kind for _, each in policy.webhooks if isinstance(each, Converter))
    names = sorted({f"{kind.plural}.{kind.api_version.partition('/')[0]}" for kind in converted})
    crds = (CaBundleTarget(CRD, name, CONVERT_PATH) for name in names)
    return [CaBundleTarget(CONFIGURATION, CONFIGURATION_NAME), *crds]
