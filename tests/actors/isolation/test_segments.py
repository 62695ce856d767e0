"""Shared memory that is used again."""

import os

from opstage.actors.isolation.wire.segments import (
    SPARES,
    Blocks,
    Segment,
    Spares,
    close_all,
    give_back,
)


def test_a_segment_is_used_again_only_once_its_reader_has_given_it_back():
    def write(data):
        blocks = Blocks()
        blocks.add(memoryview(data))
        return spares.write(blocks)

    spares = Spares()
    sent = [bytes([index]) * (9000 - index) for index in range(SPARES + 2)]
    descriptors = list(map(write, sent))
    assert [Segment(each).memory.tobytes() for each in descriptors] == sent
    give_back(descriptors[1])
    descriptors.append(write(b"short"))
    assert os.path.sameopenfile(descriptors[1], descriptors[-1])
    sent[1] = b"short"
    assert [Segment(each).memory.tobytes() for each in descriptors] == [*sent, b"short"]
    close_all(descriptors)
