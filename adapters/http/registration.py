"""The object that makes the API server pass questions on."""

from moorage.adapters.insight.questions import GROUP, VERSION
from moorage.adapters.tls.callers import API_SERVICE, Caller

REGISTRATION = Caller(API_SERVICE, f"{VERSION}.{GROUP}")
