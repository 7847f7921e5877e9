"""A reply under way, which its reader and its session share."""

import threading
from contextlib import suppress

from qnn_llama.errors import QnnLlamaError, UsageError
from qnn_llama.runner.session.reply import Piece, Stream


class OpenStream:
    """A session holds it weakly, so a reader that drops the stream ends the reply."""

    def __init__(self, pieces: Stream) -> None:
        self._pieces, self._ahead, self._lock = pieces, list[Piece](), threading.RLock()
        self.unfinished = True

    def read(self) -> Stream:
        try:
            while True:
                with self._lock:
                    piece = self._ahead.pop(0) if self._ahead else next(self._pieces, None)
                if piece is None:
                    raise UsageError("Another call ended this reply. Read a stream to its end before that.")
                self.unfinished = piece.reply is None
                yield piece
                if piece.reply:
                    return
        finally:
            self.leave()

    def finish(self) -> None:
        """Runs a cancelled reply to its end, which its reader then gets with no engine."""
        with self._lock, suppress(QnnLlamaError):
            self._ahead.extend(self._pieces)

    def leave(self) -> None:
        with self._lock:
            self.unfinished = False
            self._pieces.close()
