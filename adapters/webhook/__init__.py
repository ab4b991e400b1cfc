"""The admission and conversion webhooks: their server and their configuration."""
