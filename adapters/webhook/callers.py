"""The objects that make the API server call the webhooks: our configuration, and the CRDs that we convert."""

from moorage.adapters.tls.callers import CONFIGURATION, CRD, Caller
from moorage.adapters.webhook.address import CONFIGURATION_NAME, CONVERT_PATH
from moorage.core.framework.webhooks import Converter
from moorage.core.policy import Policy


def callers(policy: Policy) -> list[Caller]:
    converted = (each.kind for _, each in policy.webhooks if isinstance(each, Converter))
    names = sorted({f"{kind.plural}.{kind.api_version.partition('/')[0]}" for kind in converted})
    return [Caller(CONFIGURATION, CONFIGURATION_NAME), *(Caller(CRD, name, CONVERT_PATH) for name in names)]
