"""The benchmark's worker for PyTorch. It only takes samples, and speaks like bench/cpp/worker.cpp.

Its argument is a key of `MODULES`. It has these requests besides:

    layer JSON                       in place of `shape`; the keys are those of `Request`
    buffers JSON                     in place of `open`; gives the layer new overlap objects
    sustained WAY INDEX WARM_US US   takes samples of a prepared way, with no pause
    calls COUNT                      times each overlapped call in so many steps of a real layer
    result WAY INDEX                 sketches a real layer's results for a new input
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

PR_SET_PDEATHSIG = 1
# The module that takes the samples, and the one that has the work.
MODULES = {
    "layers": ("native", "modelled_layer"),
    "real-layers": ("real_rank", "real_layer"),
    "blocks": ("native", "block"),
    "products": ("native", "products"),
}


class Worker:
    def __init__(self, kind: str) -> None:
        # Not at the top, so that a missing package becomes the reply to `start`.
        import native
        import torch

        if kind.endswith("layers") and native.OURS:
            import te_overlap

            # This is what `te-overlap run` does. A Python layer that stands aside is then an error.
            os.environ["TE_OVERLAP_REQUIRE"] = "1"
            te_overlap.enable()
        self._rank, self._module = map(importlib.import_module, MODULES[kind])
        self._cuda = torch.cuda
        # A layer or a product.
        self._subject: Any = None
        self._prepared: dict[tuple[str, str], Callable[[], object]] = {}
        # Handing over to autograd's thread can double a step's CPU time in a virtual machine.
        torch.autograd.set_multithreading_enabled(False)
        # As with Megatron's `manual_gc`, no collection falls into a step.
        gc.disable()
        gc.freeze()

    def serve(self, verb: str, text: str) -> dict[str, Any]:
        rank, words = self._rank, text.split()
        if verb == "start":
            return dict(rank.start())
        if verb == "model-link":
            return {"copy_gbps": rank.model_link(text)}
        if verb == "real-link":
            return {}
        if verb == "open":
            return {"ways": self._subject.open(int(words[0]))}
        if verb == "prepare":
            return self._prepare(*words)
        if verb in ("rested", "sustained"):
            work, numbers = self._prepared[words[0], words[1]], [int(word) for word in words[2:]]
            if verb == "sustained" or not hasattr(self._subject, "cpu_time_in_linears"):
                return dict(rank.time(work, sustained=verb == "sustained", numbers=numbers))
            # This costs CPU time, on which a rested sample does not depend.
            with self._subject.cpu_time_in_linears() as steps:
                return dict(rank.time(work, sustained=False, numbers=numbers), linears_us=steps)
        if verb == "calls":
            return {"calls_us": self._subject.time_calls(int(words[0]))}
        if verb == "result":
            return {"sketches": self._subject.sketch_results(self._prepared[words[0], words[1]])}

        self._cuda.synchronize()
        self._prepared.clear()
        if verb == "shape":
            self._subject = self._module.Product(words)
        elif verb == "layer":
            self._subject = self._module.Layer(self._module.Request(**json.loads(text)))
        elif verb == "buffers":
            self._subject.make_buffers(json.loads(text))
        elif verb == "close":
            self._subject.close()
            self._subject = None
            gc.collect()
            self._cuda.empty_cache()
        else:
            raise ValueError(f"unknown request: {verb}")
        return {}

    def _prepare(self, way: str, index: str, mode: str) -> dict[str, Any]:
        cuda, subject = self._cuda, self._subject
        work: Callable[[], object] = functools.partial(subject.run, way, int(index))
        # These load the kernels, and let FP8's scales and cached weights settle.
        for _ in range(3):
            work()
        cuda.synchronize()
        before = self._rank.all_counts()
        cuda.reset_peak_memory_stats()
        work()
        cuda.synchronize()
        reply = dict(self._rank.all_counts() - before)
        reply["used_bytes"] = cuda.max_memory_allocated() + subject.outside_bytes
        if mode == "graph":
            graph = cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="relaxed")
            work()
            graph.capture_end()
            work = graph.replay
            work()
        subject.check(way)
        self._prepared[way, index] = work
        return reply


def main() -> None:
    # A worker that waits for its GPU never sees stdin end, and would keep the card busy.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Replies take stdout, and whatever libraries print there goes to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        worker = Worker(sys.argv[1])
        for line in sys.stdin:
            verb, _, text = line.strip().partition(" ")
            print(json.dumps(worker.serve(verb, text)), file=replies, flush=True)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies, flush=True)
        os._exit(1)
    # Destructors would wait for a stream that may still be held.
    os._exit(0)


if __name__ == "__main__":
    main()
