"""A world of real processes, and what happens when one of them fails.

An exception is recoverable if its process owes no transfer. The process then sends it in place of its next exchange,
and all processes raise there. Any other failure is final: the alarm breaks every connection.
"""

import pickle
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from fpipe.errors import Error
from fpipe.runtime.effects import RECOVERABLE, Close, Compute, Effect, Effects, Exchange, Failed, Open, T
from fpipe.worlds import wire
from fpipe.worlds.alarm import Report
from fpipe.worlds.groups import JobSettings
from fpipe.worlds.links import Links
from fpipe.worlds.world import World

_NEWS_SECONDS = 2  # how long a broken connection waits for the alarm to say why
_LEAVING = "the end of fp.connect()"


class RankError(Error):
    """A call ended here because another rank raised, died or stalled."""


class _Message(NamedTuple):
    """One process's part in an exchange."""

    call: int  # how many calls the process has begun
    label: str
    value: bytes
    failure: str | None = None


class DistributedWorld(World):
    def __init__(self, store: dist.Store, settings: JobSettings) -> None:
        super().__init__(settings.grid, [settings.grid.member(settings.process)], settings.device, settings.timeout)
        self._name = settings.grid.name(settings.process)
        self._calls = 0
        self._owing = False  # Other processes count on a transfer that this one has not finished.
        self._unconfirmed = False  # Transfers have ended here, and no exchange has shown that they did everywhere.
        self._verdict: str | None = None  # why this call has failed, once an exchange has told all processes
        self._failure: list[Exception] = []  # what the running program will raise once its transfers end
        self._left = False
        self._links = Links(store, settings)

    @contextmanager
    def _call(self) -> Iterator[None]:
        if self._left:
            raise Error("This world has ended. Use its pipelines within `with fp.connect() as world:`.")
        if (report := self._links.alarm.report) is not None:
            raise self._error(report)
        self._calls, self._verdict = self._calls + 1, None
        try:
            yield
            if self._unconfirmed:
                self._exchange(None, "the end of the call")
        except BaseException as error:
            self._spread(error)
            raise
        finally:
            self._links.end_call()

    def _run(self, programs: Sequence[Effects[T]]) -> list[T]:
        (program,) = programs
        try:
            effect = next(program)
            while True:
                try:
                    answer = [self._perform(effect)]  # in a list, so that this frame lets go as it hands it over
                except RECOVERABLE as error:
                    effect = program.throw(error)
                else:
                    del effect
                    effect = program.send(answer.pop())
        except StopIteration as stop:
            return [stop.value]
        except RankError as lost:
            if self._failure:  # It came first, and may well be the cause.
                raise self._failure.pop() from lost
            raise
        finally:
            self._failure.clear()

    def _exchange(self, value: Any, label: str, *, then_owing: bool = False) -> list[Any]:
        if self._verdict is None:
            messages = self._swap(_Message(self._calls, label, wire.dumps(value)))
            self._verdict = self._fault(messages)
            self._owing = then_owing and self._verdict is None
        if self._verdict is not None:
            raise RankError(self._verdict)
        return [pickle.loads(message.value) for message in messages]

    def commit(self) -> None:
        self._owing = True

    def leave(self, error: BaseException | None) -> None:
        """Close the connections: on a normal exit after all ranks have come, so that no last message is lost."""
        alarm = self._links.alarm
        self._left, self._calls = True, self._calls + 1
        try:
            if error is not None:
                alarm.sound(self._describe(error))
            elif alarm.report is None:
                with suppress(RankError):
                    if fault := self._fault(self._swap(_Message(self._calls, _LEAVING, b""))):
                        alarm.sound(fault)
        finally:
            self._links.close()

    def _perform(self, effect: Effect) -> Any:
        links = self._links
        if links.alarm.report is not None:
            raise self._lost(None)
        if type(effect) is Compute:
            links.begin(effect.label)
            return None
        if type(effect) is Failed:
            self._failure += filter(None, [effect.error])
            links.note_failure(_summary(effect.error) if effect.error else None, impatient=effect.may_block_others)
            return None
        if type(effect) is Exchange:
            return self._exchange(effect.value, effect.label)
        if type(effect) is Open and not self._owing:  # A process that has failed since the last exchange says so here.
            self._exchange(None, "the start of its transfers", then_owing=True)
        try:
            answer = links.perform(effect)
        except RECOVERABLE:
            raise
        except RuntimeError as error:
            raise self._lost(error) from error
        if type(effect) is Close:
            self._owing, self._unconfirmed = False, True
        return answer

    def _swap(self, message: _Message) -> list[_Message]:
        self._owing, self._unconfirmed = True, False
        try:
            said = self._links.exchange(tuple(message), message.label)
        except RuntimeError as error:
            raise self._lost(error) from None
        return [_Message(*theirs) for theirs in said]

    def _fault(self, messages: Sequence[_Message]) -> str | None:
        """Why an exchange fails, which all processes work out alike."""
        fault = next((message.failure for message in messages if message.failure), None)
        first, name = messages[0], self.grid.name
        if any(message.call != first.call for message in messages):
            cause = (
                f"A call failed on some ranks after it had ended on others. Restart from a checkpoint. {fault or ''}"
            )
            fault = self._links.alarm.sound(cause.strip()).cause
        elif not fault and (other := next((p for p, m in enumerate(messages) if m.label != first.label), None)):
            fault = (
                f"The ranks disagree on the call: {name(0)} has {first.label}, and {name(other)} has "
                f"{messages[other].label}. Every rank must make the same calls in the same order."
            )
        return fault

    def _spread(self, error: BaseException) -> None:
        """Let the other processes know of an exception that ends a call here."""
        alarm = self._links.alarm
        # A stage's own collective raises when its partner dies, or when the alarm breaks it.
        in_stage = self._owing and not isinstance(error.__cause__, RankError)
        if in_stage and isinstance(error, RuntimeError) and (report := alarm.heard(0.5)):
            raise self._error(report) from error
        if self._owing or not isinstance(error, Exception):
            alarm.sound(self._describe(error))
        elif self._verdict is None and alarm.report is None:
            try:
                self._fault(self._swap(_Message(self._calls, "a call that failed", b"", self._describe(error))))
                self._owing = False
            except RankError:
                pass  # This process's own exception says more.
            except BaseException:
                alarm.sound(self._describe(error))
                raise

    def _lost(self, error: RuntimeError | None) -> RankError:
        """Find out why a connection broke."""
        alarm = self._links.alarm
        report = alarm.heard(_NEWS_SECONDS)
        return self._error(
            report or alarm.sound(f"A transfer failed while {self._name} {self._links.status()}: {error}")
        )

    def _error(self, report: Report) -> RankError:
        statuses = report.statuses
        # The ranks that were not waiting come first: after a timeout, they are the cause.
        order = sorted(statuses, key=lambda p: (p != self.process, statuses[p].startswith("was waiting"), p))
        lines = [f"  {self.grid.name(p)}{' (this one)' * (p == self.process)} {statuses[p]}" for p in order[:8]]
        return RankError("\n".join([report.cause, *lines]))

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, RankError):
            return str(error)
        return f"An exception ended the call on {self._name}: {_summary(error)}"


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
