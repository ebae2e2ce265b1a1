"""CUDA graphs of a decoder's passes, one for each size. They take turns on one stream."""

import concurrent.futures
from collections.abc import Callable

import torch

Work = Callable[[int], None]  # of a size; it reads and writes only tensors that stay in place


class Graphs:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[str, int], torch.cuda.CUDAGraph] = {}
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "graphs")

    def run(self, work: Work, size: int) -> None:
        """The first time it runs eagerly, which compiles its kernels, as a capture may not."""
        if graph := self._graphs.get((work.__name__, size)):
            return graph.replay()
        work(size)
        graph = torch.cuda.CUDAGraph()
        # JAX may be at work on another thread; only this one's CUDA calls concern the graph.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work(size)
        finally:
            graph.capture_end()
        self._graphs[work.__name__, size] = graph

    def repeat(self, work: Work, size: int, times: int) -> concurrent.futures.Future[None]:
        """Queue nothing more until it is done.

        The driver queues only a few steps of a model and then blocks, so a thread waits for it.
        """
        self.run(work, size)
        return self._thread.submit(self._replay, self._graphs[work.__name__, size], times - 1)

    def _replay(self, graph: torch.cuda.CUDAGraph, times: int) -> None:
        with torch.cuda.stream(self._stream):
            for _ in range(times):
                graph.replay()
