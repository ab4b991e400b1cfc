"""The object that makes the API server pass questions on."""

from moorage.adapters.tls.callers import API_SERVICE, Caller
from moorage.core.insight.questions import GROUP, VERSION

REGISTRATION = Caller(API_SERVICE, f"{VERSION}.{GROUP}")
