"""A world of real processes: what happens when one of them fails, and how they come together again."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from fpipe.errors import Error
from fpipe.interpreter.effects import Compute, Effect, Effects, Exchange, T
from fpipe.worlds.alarm import Report
from fpipe.worlds.links import Links, Settings
from fpipe.worlds.world import World

_NEWS_SECONDS = 2  # how long a broken connection waits for the alarm to say why


class RankError(Error):
    """A call ended here because another rank raised, died or stalled."""


class _Refusal(NamedTuple):
    """What a rank says in place of the opening exchange of a call that it could not begin."""

    cause: str


class DistributedWorld(World):
    def __init__(self, store: dist.Store, settings: Settings) -> None:
        super().__init__(settings.grid, [settings.grid.member(settings.process)], settings.device)
        self._store, self._settings = store, settings
        self._name = settings.grid.name(settings.process)
        self._calls = self._failures = 0
        self._failed = self._guarded = self._begun = self._left = False
        self._links = Links(dist.PrefixStore("0", store), settings)

    def run(self, programs: Sequence[Effects[T]]) -> list[T]:
        (program,) = programs
        answer: list[Any] = [None]  # in a list, so that this frame lets go of a packet as it hands it over
        with self.guard():
            try:
                while True:
                    answer.append(self._perform(program.send(answer.pop())))
            except StopIteration as stop:
                return [stop.value]

    def exchange(self, value: Any, label: object = "an exchange") -> list[Any]:
        with self.guard():
            values: list[Any] = self._perform(Exchange(value, label))
            return values

    @contextmanager
    def guard(self) -> Iterator[None]:
        if self._guarded:
            yield
            return
        if self._left:
            raise Error("This world has ended. Use its pipelines within `with fp.connect() as world:`.")
        if self._failed:
            self._rejoin()
        self._guarded, self._begun, self._calls = True, False, self._calls + 1
        try:
            yield
        except BaseException as error:
            self._failed = True
            if not self._begun and isinstance(error, Exception):
                # An alarm now could end the previous call on a slower rank, and put the ranks out of step.
                with suppress(RuntimeError):
                    self._links.perform(Exchange(_Refusal(self._describe(error)), "the start of a call"))
            lanes = self.grid.lanes > 1  # The alarm also breaks the mesh's groups, which are not ours to build again.
            if lanes and self._begun and isinstance(error, RuntimeError) and (report := self._links.alarm.heard(0.5)):
                raise self._error(report) from error
            if not isinstance(error, RankError):
                self._links.alarm.sound(self._describe(error), final=lanes)
            raise
        finally:
            self._guarded = False
            self._links.doing = "no call", None, None

    def leave(self, error: BaseException | None) -> None:
        """Close the connections: on a normal exit after all ranks have come, so that no last message is lost."""
        if error is not None or self._failed:
            self._links.alarm.sound(
                self._describe(error) if error else f"The job was left by {self._name}.", final=True
            )
        elif self._links.alarm.report is None:
            self._links.leaving = True
            with suppress(RuntimeError):
                self._links.perform(Exchange(({"call": "the end of fp.connect()"}, None), "the end of fp.connect()"))
        self._left = True
        self._links.close()

    def _perform(self, effect: Effect) -> Any:
        links, self._begun = self._links, True
        if type(effect) is Compute:
            links.doing = effect.label, None, None
            if links.alarm.report is not None:
                raise self._lost(None)
            return None
        try:
            answer = links.perform(effect)
        except RuntimeError as error:
            if isinstance(error, MemoryError) or "memory" in str(error) or links.doing[2] is None:
                raise
            raise self._lost(error) from None
        links.doing = links.doing[0], None, None
        if type(effect) is Exchange and (refusals := [said for said in answer if type(said) is _Refusal]):
            raise self._error(links.alarm.sound(refusals[0].cause, final=self.grid.lanes > 1))
        return answer

    def _lost(self, error: RuntimeError | None) -> RankError:
        """Find out why a connection broke."""
        links, timeout = self._links, self._settings.timeout
        waited = time.monotonic() - (links.doing[2] or time.monotonic())
        stalled = links.alarm.report is None and (waited >= timeout or "Timed out" in str(error))
        if stalled or (report := links.alarm.heard(_NEWS_SECONDS)) is None:
            cause = f"The timeout of {timeout:g} s passed" if stalled else f"A connection broke ({error})"
            report = links.alarm.sound(f"{cause} while {self._name} {links.status()}.", final=self.grid.lanes > 1)
        return self._error(report)

    def _error(self, report: Report) -> RankError:
        statuses = {**report.statuses, self.process: self._links.status()}
        # The ranks that were not waiting come first: after a timeout, they are the cause.
        order = sorted(statuses, key=lambda p: (p != self.process, statuses[p].startswith("was waiting"), p))
        lines = [f"  {self.grid.name(p)}{' (this one)' * (p == self.process)} {statuses[p]}" for p in order[:8]]
        return RankError("\n".join([report.cause, *lines]))

    def _describe(self, error: BaseException) -> str:
        return f"An exception ended the call on {self._name}: {''.join(traceback.format_exception_only(error)).strip()}"

    def _rejoin(self) -> None:
        """Every rank has had the failed call end in an error. Build new connections once all have come back."""
        store = dist.PrefixStore(str(self._failures + 1), self._store)
        everyone = [f"back{process}" for process in range(self.processes)]
        deadline = time.monotonic() + self._settings.timeout
        report = self._links.alarm.report
        if report is None or not report.final:
            store.set(everyone[self.process], str(self._calls))
        while True:
            report = self._links.alarm.report  # read first: a rank that has seen all come back closes its old alarm
            with suppress(RuntimeError):  # the store may have gone with its host
                if store.check(everyone):
                    break
            if report is not None and (report.final or time.monotonic() > deadline):
                raise RankError(f"Not every rank has come back from an earlier failure. {report.cause}")
            time.sleep(0.01)
        if len(set(store.multi_get(everyone))) > 1:
            raise RankError("A call failed on some ranks after it had ended on others. Restart from a checkpoint.")
        self._links.close()
        self._links = Links(store, self._settings)
        self._failures, self._failed = self._failures + 1, False
