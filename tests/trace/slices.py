"""Reads a trace with Perfetto's published schema, and prints each track's slices as JSON.

It fails on a field that the schema lacks, on time that runs backwards, and on a slice that is not closed.
"""

import json
import sys
from pathlib import Path
from typing import Any

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as schema


def main() -> None:
    data = Path(sys.argv[1]).read_bytes()
    trace = schema.Trace.FromString(data)
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == len(data), "some fields are not in the schema"
    tracks: dict[int, dict[str, Any]] = {}
    stacks: dict[int, list[dict[str, Any]]] = {}
    now = 0
    for packet in trace.packet:
        assert packet.trusted_packet_sequence_id
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in tracks and (not tracks or track.parent_uuid in tracks)
            tracks[track.uuid], stacks[track.uuid] = {"name": track.name, "slices": []}, []
            continue
        assert packet.HasField("timestamp") and packet.timestamp >= now
        event, now = packet.track_event, packet.timestamp
        stack = stacks[event.track_uuid]
        if event.type == schema.TrackEvent.TYPE_SLICE_END:
            stack.pop()["end"] = now
            continue
        found = {note.name: note.int_value for note in event.debug_annotations}
        found |= {"name": event.name, "start": now, "depth": len(stack)}
        tracks[event.track_uuid]["slices"].append(found)
        if event.type == schema.TrackEvent.TYPE_SLICE_BEGIN:
            stack.append(found)
        else:
            assert event.type == schema.TrackEvent.TYPE_INSTANT
    assert not any(stacks.values()), "a slice is never closed"
    json.dump(list(tracks.values()), sys.stdout)


if __name__ == "__main__":
    main()
