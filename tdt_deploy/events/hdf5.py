"""Events in HDF5: 3ET+'s compound dataset, SEET's (N, 4) array, or separate t, x, y and p datasets."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from tdt_deploy.errors import BadInput, Unavailable
from tdt_deploy.events.source import EventSource, RawEvents, columns_of, find_fields, in_chunks, numeric

_3ET_DTYPE = np.dtype([(field, "<u8") for field in "txyp"])
_MAX_EDGES = 20_000_000


def open_hdf5(path: Path) -> EventSource:
    with h5py.File(path, "r") as file:
        node = next((file[name] for name in ("events", "CD/events") if name in file), file)
        usual_size = edges = None
        if isinstance(node, h5py.Group):
            datasets = [
                node[name]
                for name in find_fields([name for name in node if isinstance(node[name], h5py.Dataset)])
            ]
        else:
            datasets = [node]
            if node.dtype == _3ET_DTYPE or (node.dtype.names and path.stem == path.resolve().parent.name):
                usual_size = (640, 480)
            elif not node.dtype.names:
                if node.shape[1:] != (4,):
                    raise BadInput(
                        f"Its events have shape {node.shape}, and need fields or columns t, x, y, p."
                    )
                if "frame_ts" in file:
                    usual_size, edges = (240, 180), _edges(file["frame_ts"])
        lengths = [len(data) for data in datasets]
        if len(set(lengths)) > 1:
            raise BadInput(f"Its t, x, y and p differ in length: {lengths}. Write it again.")
        _check_compression(datasets[0])
        read = partial(_read, path, [data.name for data in datasets])
        return EventSource(read, lengths[0], _stated_size(node) or _stated_size(file), usual_size, edges)


def _read(path: Path, names: list[str], rows: slice) -> Iterator[RawEvents]:
    with h5py.File(path, "r") as file:
        datasets = [file[name] for name in names]
        for chunk in in_chunks(rows, len(datasets[0])):
            parts = [data[chunk] for data in datasets]
            if len(parts) > 1:
                yield numeric(parts)
            else:
                yield columns_of(parts[0]) if parts[0].dtype.names else numeric(list(parts[0].T))


def _check_compression(dataset: h5py.Dataset) -> None:
    settings = dataset.id.get_create_plist()
    for code, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise Unavailable(
                f"{dataset.file.filename} needs the HDF5 compression filter {code}, which is not installed. "
                "Point HDF5_PLUGIN_PATH at that plugin, or save the file with gzip."
            )


def _edges(dataset: h5py.Dataset) -> np.ndarray:
    if not 2 <= len(dataset) <= _MAX_EDGES:
        raise BadInput(f"Its frame_ts has {len(dataset):,} edges, outside the limits, 2 to {_MAX_EDGES:,}.")
    return dataset[:].ravel()


def _stated_size(node: h5py.HLObject) -> tuple[int, int] | None:
    attributes = node.attrs
    if "width" in attributes and "height" in attributes:
        width, height = (np.ravel(attributes[side])[0] for side in ("width", "height"))
    elif "sensor_size" in attributes:  # tonic's (width, height, polarities)
        width, height = attributes["sensor_size"][:2]
    elif "geometry" in attributes:  # Prophesee's "1280x720"
        width, height = np.asarray(attributes["geometry"]).astype(str).item().split("x")
    else:
        return None
    return int(width), int(height)
