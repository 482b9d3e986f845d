"""Events in HDF5: 3ET+'s compound dataset, an (N, 4) array, or separate t, x, y and p datasets."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from tdt_deploy.errors import BadInput, Unavailable
from tdt_deploy.events.columns import column_order
from tdt_deploy.events.hdf5_rows import filters_of, read_rows
from tdt_deploy.events.source import (
    CHUNK_EVENTS,
    EventSource,
    NotEvents,
    RawEvents,
    columns_of,
    find_fields,
    numeric,
)
from tdt_deploy.extras import require

_3ET_DTYPE = np.dtype([(field, "<u8") for field in "txyp"])
_MAX_EDGES = 20_000_000
_VGA = (640, 480)  # the sensors of 3ET+ and DSEC
_SEET_SIZE = (240, 180)
_SEET_SLICE_US = (4200, 4800)  # about 4.4 ms, between the frames of videos at 240 and 200 Hz
_ECF_FILTER = 0x8ECF


def open_hdf5(path: Path, order: str | None) -> EventSource:
    with h5py.File(path, "r") as file:
        node = next((file[name] for name in ("events", "CD/events") if name in file), file)
        datasets = _fields(node) if isinstance(node, h5py.Group) else [node]
        lengths = [len(data) for data in datasets]
        if len(set(lengths)) > 1:
            raise BadInput(f"Its t, x, y and p differ in length: {lengths}. Write it again.")
        for data in datasets:
            load_filters(data)
        size, usual_size, edges, columns = _stated_size(node) or _stated_size(file), None, None, [0, 1, 2, 3]
        is_dsec = "t_offset" in file and "ms_to_idx" in file
        if isinstance(node, h5py.Group):
            usual_size = _VGA if is_dsec else None
        elif node.dtype.names:
            if node.dtype == _3ET_DTYPE or path.stem == path.resolve().parent.name:
                usual_size = _VGA
        elif node.shape[1:] != (4,):
            raise BadInput(f"Its events have shape {node.shape}, and need fields or columns t, x, y, p.")
        elif "frame_ts" not in file:
            columns = column_order(list(node[:CHUNK_EVENTS].T), order)
        elif _is_seet(file["frame_ts"], size):
            usual_size, edges = _SEET_SIZE, file["frame_ts"][:].ravel()
        read = partial(_read, path, [data.name for data in datasets], columns)
        is_camera = is_dsec or "CD/events" in file
        return EventSource(read, lengths[0], size, usual_size, edges, "us" if is_camera else None)


def _fields(group: h5py.Group) -> list[h5py.Dataset]:
    try:
        names = find_fields([name for name in group if isinstance(group[name], h5py.Dataset)])
    except NotEvents as error:
        if place := group.file.visititems(_likely_events):
            raise BadInput(f"{error} If {place} holds them, save them under the name events.") from None
        raise
    return [group[name] for name in names]


def _likely_events(name: str, node: h5py.HLObject) -> str | None:
    if isinstance(node, h5py.Group):
        likely = any(x in node and y in node for x, y in (("x", "y"), ("xs", "ys"))) and len(node) >= 4
    else:
        likely = isinstance(node, h5py.Dataset) and (len(node.dtype) >= 4 or (node.shape or ())[1:] == (4,))
    return name if likely or "event" in name.lower() else None


def _read(path: Path, names: list[str], columns: list[int], rows: slice) -> Iterator[RawEvents]:
    with h5py.File(path, "r") as file:
        for parts in zip(*(read_rows(file[name], rows) for name in names), strict=True):
            if len(parts) > 1:
                yield numeric(parts)
            elif parts[0].dtype.names:
                yield columns_of(parts[0])
            else:
                yield numeric([parts[0][:, column] for column in columns])


def load_filters(dataset: h5py.Dataset) -> None:
    """Make the dataset's compression readable, or say what it needs."""
    path = dataset.file.filename
    for code in filters_of(dataset):
        if code != _ECF_FILTER and not h5py.h5z.filter_avail(code):
            require("hdf5plugin", f"The compression of {path}")  # importing it registers Blosc and others
        if h5py.h5z.filter_avail(code):
            continue
        if code == _ECF_FILTER:
            raise Unavailable(
                f"{path} is compressed with Prophesee's ECF. Convert it with their metavision_file_to_dat, "
                "or point HDF5_PLUGIN_PATH at their ECF plugin."
            )
        raise Unavailable(
            f"{path} needs the HDF5 compression filter {code}, which is not installed. "
            "Point HDF5_PLUGIN_PATH at that plugin, or save the file with gzip."
        )


def _is_seet(frame_ts: h5py.Dataset, size: tuple[int, int] | None) -> bool:
    """Every file from v2e has the times of its video's frames. Only SEET's are the edges of slices."""
    if size not in (None, _SEET_SIZE) or not 2 <= frame_ts.size <= _MAX_EDGES:
        return False
    load_filters(frame_ts)
    return _SEET_SLICE_US[0] < np.median(np.diff(frame_ts[:].ravel().astype(float))) < _SEET_SLICE_US[1]


def _stated_size(node: h5py.HLObject) -> tuple[int, int] | None:
    attributes = node.attrs
    if "width" in attributes and "height" in attributes:
        width, height = (np.ravel(attributes[side])[0] for side in ("width", "height"))
    elif "sensor_size" in attributes:  # tonic's (width, height, polarities)
        width, height = attributes["sensor_size"][:2]
    elif "geometry" in attributes:  # Prophesee's "1280x720"
        width, height = np.asarray(attributes["geometry"]).astype(str).item().split("x")
    elif isinstance(node, h5py.File) and "frame_ts" in node and "frame" in node:  # v2e's video
        height, width = node["frame"].shape[1:3]
    else:
        return None
    return int(width), int(height)
