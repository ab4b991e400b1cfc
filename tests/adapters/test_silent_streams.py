"""A command in a container that prints nothing for hours."""

import queue

from moorage.adapters.remote import execution


class IdleLimited:
    """Ends with Success after three messages from the client, and with no status if those stop."""

    def __init__(self):
        self._heard = queue.SimpleQueue()
        self.send_bytes = self._heard.put

    def receive_bytes(self, timeout):
        try:
            assert [self._heard.get(timeout=5) for _ in range(3)] == [b""] * 3
        except queue.Empty:
            raise TimeoutError from None
        return b'\x03{"status": "Success"}'


def test_its_stream_is_kept_open(monkeypatch):
    monkeypatch.setattr(execution, "_KEEP_OPEN_SECONDS", 0.001)
    assert execution.receive(IdleLimited(), print) == {"status": "Success"}
