"""Opens the dashboard, for the commands that serve it on this machine."""

import os
import sys
import threading
import webbrowser
from collections.abc import Mapping
from typing import Any


def url_of(address: Mapping[str, Any]) -> str:
    host, port = address["host"], address["port"]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def open_browser(url: str) -> None:
    """Open the URL if there is a display. Without one, `webbrowser` would start a text browser in the terminal."""
    has_display = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.stdout.isatty() and has_display:
        # Some browsers' launchers do not return until the browser ends.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
