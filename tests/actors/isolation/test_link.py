"""One end of the socket between a host and its worker."""

import anyio
import msgspec

from opstage.actors.base.supervisor import Supervisor
from opstage.actors.isolation.wire.link import MAX_FRAME, Link, socket_pair
from opstage.actors.isolation.wire.protocol import Cancel, Finished, Stop
from opstage.actors.isolation.wire.segments import Blocks


async def test_a_frame_for_an_end_that_died_with_frames_unread_is_known_to_be_undelivered():
    """The host sends such a request again, where any other error would be its answer."""

    def receive(*_):
        link.send(Cancel(2), undelivered=errors.append)

    errors, (ours, theirs) = [], socket_pair()
    with ours:
        async with Supervisor() as supervisor, anyio.create_task_group() as tasks:
            link = Link(supervisor, ours, Finished, receive)
            link.send(Cancel(1))
            tasks.start_soon(link.serve)
            await anyio.wait_all_tasks_blocked()
            theirs.send(msgspec.msgpack.encode(Finished()))
            theirs.close()
        link.close()
    assert [isinstance(error, ConnectionError) for error in errors] == [True]


async def test_a_long_frame_leaves_its_blocks_as_they_were_so_that_it_can_be_sent_again():
    (blocks := Blocks()).add(memoryview(b"tensor"))
    ours, theirs = socket_pair()
    with ours, theirs:
        async with Supervisor() as supervisor:
            link = Link(supervisor, ours, Finished, print)
            link.send(Stop("a" * MAX_FRAME), blocks)
        link.close()
    assert blocks.size == len(b"tensor")
