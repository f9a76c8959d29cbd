"""The `Work` objects that calls return to torch."""

import atexit
import datetime
import queue
import threading
from collections.abc import Callable, Sequence

import torch
from torch._C._distributed_c10d import Work as TorchWork

from symcoll import _native

Finisher = Callable[[], object]


class Work(TorchWork):
    """A call's native requests, and the finishers that copy staged outputs back after them."""

    def __init__(
        self,
        outputs: Sequence[torch.Tensor],
        requests: Sequence[_native.Request] = (),
        finishers: Sequence[Finisher] = (),
        completer: "Completer | None" = None,
    ) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._requests = requests
        self._finishers = list(finishers)
        self._completer = completer
        self._finishing = threading.Lock()
        self._source = -1
        self._devices: list[torch.device] = []
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        for request in self._requests:
            try:
                receipt = request.wait(timeout.total_seconds() if timeout else None)
            except TimeoutError as error:
                raise RuntimeError(f"Timed out: {error}") from None
            if receipt is not None:
                self._source = receipt[0]
        with self._finishing:
            while self._finishers:
                self._finishers.pop(0)()
        return True

    def is_completed(self) -> bool:
        is_done = all(request.done() for request in self._requests)
        if is_done:
            self.exception()
        return is_done

    def exception(self) -> Exception | None:
        try:
            self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return not self.is_completed() or self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        return self._source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            inner: torch.futures.Future[None] = torch.futures.Future(devices=[*self._devices])
            # C++ would see `set_exception` as a result. It sees a callback's exception as an error.
            self._future = inner.then(lambda _: self.result())
            if self._completer is None or self.is_completed():
                inner.set_result(None)
            else:
                self._completer.add(self, inner)
        return self._future


class StreamWork(Work):
    """A call that is on a GPU's stream. `wait` makes the current stream wait for that one."""

    def __init__(
        self, outputs: Sequence[torch.Tensor], team: _native.Team, device: torch.device
    ) -> None:
        super().__init__(outputs)
        self._team, self._devices = team, [device]
        self._enqueued = torch.cuda.current_stream(device).record_event()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._devices[0]).wait_event(self._enqueued)
        self._team.check_device(False)
        return True

    def is_completed(self) -> bool:
        return bool(self._enqueued.query())


class Completer:
    """Completes futures on Python threads, since the program may never wait for their work.

    Threads are added as needed: a future's callback may wait for a later future, and a receive may
    end in any order.
    """

    def __init__(self, abort: Callable[[str], None]) -> None:
        self._abort = abort
        self._jobs: queue.SimpleQueue[tuple[Work, torch.futures.Future[None]] | None] = (
            queue.SimpleQueue()
        )
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def add(self, work: Work, future: torch.futures.Future[None]) -> None:
        if not self._idle.acquire(blocking=False):
            if not self._threads:
                atexit.register(self.close)
            self._threads.append(
                threading.Thread(target=self._run, name="symcoll-futures", daemon=True)
            )
            self._threads[-1].start()
        self._jobs.put((work, future))

    def close(self) -> None:
        """Ends the threads, so that none is in native code when the interpreter ends."""
        atexit.unregister(self.close)
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join(1)
            if thread.is_alive():
                self._abort("it closed the group with calls under way")
                thread.join(1)

    def _run(self) -> None:
        while job := self._jobs.get():
            job[0].exception()
            job[1].set_result(None)
            del job
            self._idle.release()
