"""Mailboxes, replies and supervision, on trio's virtual clock."""

from types import SimpleNamespace

import pytest
import trio
import trio.testing

from opstage.actors.base.actor import MAX_RESTARTS, RESTART_WINDOW, Actor, Message, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.errors import ClosedError, RunError

pytestmark = pytest.mark.trio_only


class Do(Message[object], frozen=True):
    """The handler is in the message."""

    handler: object


def echo(value):
    return Do(lambda reply: reply.resolve(value))


def throw(error):
    def handler(_):
        raise error

    return Do(handler)


NEVER = Do(lambda reply: None)


class Puppet(Actor):
    def __init__(self, supervisor, log=None, label="puppet", starting=0, stopping=0, fault=None):
        super().__init__(supervisor, label)
        self.log = [] if log is None else log
        self._starting, self._stopping, self._fault = starting, stopping, fault

    async def set_up(self):
        await trio.sleep(self._starting)
        if self._fault:
            raise self._fault
        self.log.append(f"{self.label} up")

    async def tear_down(self):
        with trio.move_on_at(self.supervisor.deadline()):
            await trio.sleep(self._stopping)
        self.log.append(f"{self.label} down")

    def restart(self):
        self.log.append(f"{self.label} restarted")

    @handles(Do)
    def _do(self, message, reply):
        message.handler(reply)


async def started(supervisor, *args, **options):
    await supervisor.start(actor := Puppet(supervisor, *args, **options))
    return actor


def ignore(_):
    pass


async def test_an_ask_is_a_checkpoint_even_when_it_is_answered_at_once():
    async with Supervisor() as supervisor:
        actor = await started(supervisor)
        with trio.testing.assert_checkpoints():
            assert await actor.ask(echo(1)) == 1


async def test_a_deferred_reply_holds_up_no_other_ask_and_its_first_answer_stands(autojump_clock):
    async def answer_later(reply):
        await trio.sleep(5)
        reply.resolve(await actor.ask(echo("first")))
        reply.reject(RunError("second"))

    async with Supervisor() as supervisor:
        actor = await started(supervisor)
        assert await actor.ask(Do(lambda reply: supervisor.spawn(answer_later, reply))) == "first"
        assert trio.current_time() == 5


async def test_a_message_sent_from_a_handler_waits_for_it_to_end():
    order = []

    def outer(reply):
        for number in 1, 2:
            actor.tell(Do(lambda _, number=number: order.append(number)))
        order.append(0)
        reply.resolve(None)

    async with Supervisor() as supervisor:
        actor = await started(supervisor)
        await actor.ask(Do(outer))
    assert order == [0, 1, 2]


@pytest.mark.parametrize("answered", [False, True])
async def test_an_asker_that_goes_away_has_its_work_undone_once(answered, autojump_clock):
    undone = []

    def handler(reply):
        reply.on_abandon = lambda: undone.append(trio.current_time())
        if answered:
            supervisor.spawn(cancel_then_answer, reply)

    async def cancel_then_answer(reply):
        await trio.sleep(3)
        scope.cancel()
        reply.resolve("too late")

    async with Supervisor() as supervisor:
        actor = await started(supervisor)
        with trio.move_on_after(9 if answered else 3) as scope:
            await actor.ask(Do(handler))
    assert scope.cancelled_caught and undone == [3]


@pytest.mark.parametrize("error", [RunError("no"), TypeError("no"), ValueError("no")])
async def test_a_refusal_is_the_answer_to_one_ask(error):
    async with Supervisor() as supervisor:
        actor = await started(supervisor)
        pending = actor.send(NEVER, ignore)
        with pytest.raises(type(error)):
            await actor.ask(throw(error))
        assert not pending.done and actor.log == ["puppet up"]


async def test_any_other_exception_fails_its_own_actors_asks_and_restarts_it():
    async with Supervisor() as supervisor:
        actor, other = await started(supervisor), await started(supervisor)
        ours, theirs = actor.send(NEVER, ignore), other.send(NEVER, ignore)
        with pytest.raises(ClosedError, match=r"puppet failed with KeyError.*restarted") as caught:
            await actor.ask(throw(KeyError("bug")))
        assert isinstance(caught.value.__cause__, KeyError)
        assert isinstance(ours.error, ClosedError) and not theirs.done
        assert actor.log == ["puppet up", "puppet restarted"]
        assert await actor.ask(echo(1)) == 1


async def test_restarts_have_a_budget_that_time_renews(monkeypatch, autojump_clock):
    monkeypatch.setattr(
        "opstage.actors.base.actor.time", SimpleNamespace(monotonic=trio.current_time)
    )
    async with Supervisor() as supervisor:
        actor = await started(supervisor)
        for _ in range(2):
            await trio.sleep(RESTART_WINDOW)
            for _ in range(MAX_RESTARTS):
                actor.tell(throw(KeyError()))
            assert await actor.ask(echo(1)) == 1
        actor.tell(throw(KeyError()))
        with pytest.raises(ClosedError, match="too many restarts"):
            await actor.ask(echo(1))
        await actor.stopped.wait()


async def test_every_ask_ends_when_the_actor_stops(autojump_clock):
    async with Supervisor() as supervisor:
        actor = await started(supervisor, stopping=2)
        supervisor.spawn(supervisor.stop, actor, "told to stop")
        with pytest.raises(ClosedError, match="told to stop"):
            await actor.ask(NEVER)
        await supervisor.stop(actor)
        with pytest.raises(ClosedError, match="told to stop"):
            await actor.ask(echo(1))
    assert actor.log == ["puppet up", "puppet down"]


async def test_a_start_is_acknowledged_after_set_up_and_a_failed_one_after_teardown(autojump_clock):
    async with Supervisor() as supervisor:
        await started(supervisor, log := [], "a", starting=3)
        assert (log, trio.current_time()) == (["a up"], 3)
        with pytest.raises(RunError):
            await started(supervisor, log, "b", stopping=2, fault=RunError())
        assert (log, trio.current_time()) == (["a up", "b down"], 5)


async def test_a_cancelled_start_returns_at_once_and_is_torn_down_behind(autojump_clock):
    async with Supervisor() as supervisor:
        actor = Puppet(supervisor, starting=100, stopping=5)
        with trio.move_on_after(1):
            await supervisor.start(actor)
        assert (actor.log, trio.current_time()) == ([], 1)
        await actor.stopped.wait()
        assert (actor.log, trio.current_time()) == (["puppet down"], 6)


@pytest.mark.parametrize("road", ["return", "raise", "cancel"])
async def test_actors_stop_in_reverse_by_any_road(road, autojump_clock):
    log, raised = [], None
    try:
        with trio.CancelScope() as scope:
            async with Supervisor() as supervisor:
                for label in "abc":
                    await started(supervisor, log, label, stopping=1)
                if road == "raise":
                    raise KeyError("mine")
                if road == "cancel":
                    scope.cancel()
                    await trio.sleep_forever()
    except KeyError as error:
        raised = error
    assert (log[3:], trio.current_time()) == (["c down", "b down", "a down"], 3)
    assert (raised is not None) == (road == "raise")


async def test_actors_share_one_deadline_at_close(autojump_clock):
    async with Supervisor(shutdown_timeout=10) as supervisor:
        for _ in range(3):
            await started(supervisor, stopping=1000)
    assert 10 <= trio.current_time() <= 11
    with pytest.raises(ClosedError, match="closed"):
        await started(supervisor)
