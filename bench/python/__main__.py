"""The benchmark's worker for whole layers. It speaks like worker.cpp, and only takes samples.

start RANK WORKERS   first
model-link WORDS     second; the words are those of `LinkModel` in peer_link.h
layer JSON           builds a layer in place of the last; `Request` in layer.py has the keys
steps WARM COUNT     runs WARM + COUNT steps with no pause, and times the last COUNT

With the argument `async-tp` it serves the requests in async_tp.py instead.
"""

import ctypes
import json
import os
import signal
import sys
import traceback
from typing import Any

PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self) -> None:
        self.layer: Any = None

    def serve(self, verb: str, words: str) -> dict[str, Any]:
        # Not at the top, so that a missing PyTorch or TE becomes the reply to `start`.
        import link

        if verb == "model-link":
            return {"copy_gbps": link.model(words)}
        if sys.argv[1:] == ["async-tp"]:
            import async_tp

            return async_tp.WORKER.serve(verb, words.split())

        import layer
        import peers

        if verb == "start":
            return peers.start()
        if verb == "layer":
            if self.layer is not None:
                self.layer.close()
            self.layer = None
            self.layer = layer.Layer(layer.Request(**json.loads(words)))
            return {}
        if verb == "steps":
            return dict(self.layer.time(*map(int, words.split())))
        raise ValueError(f"unknown request: {verb}")


def main() -> None:
    # A worker that waits for its GPU never sees stdin end, and would keep the card busy.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Replies take stdout, and whatever libraries print there goes to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker()
    try:
        for line in sys.stdin:
            verb, _, words = line.strip().partition(" ")
            print(json.dumps(worker.serve(verb, words)), file=replies, flush=True)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies, flush=True)
        os._exit(1)
    # Destructors would wait for a stream that may still be held.
    os._exit(0)


main()
