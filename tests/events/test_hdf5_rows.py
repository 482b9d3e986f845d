import h5py
import numpy as np
import pytest
from recordings import make_events

from tdt_deploy import BadInput, Data
from tdt_deploy.events.hdf5_rows import read_rows

pytest.importorskip("deflate")

EVENTS = make_events(frames=4)
PADDED = np.dtype([("t", ">i8"), ("x", "<u2"), ("y", ">f4"), ("p", "?")], align=True)
TABLE = EVENTS.view("<u8").reshape(-1, 4)
ROWS = [slice(None), slice(130, 131), slice(99, 1101), slice(1150, 5000), slice(1200, None)]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("tdt_deploy.events.source.CHUNK_EVENTS", 250)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        yield file


def rows_of(data, rows=slice(None)):
    return [row for part in read_rows(data, rows) for row in part.tolist()]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("length", [70, 1100])
@pytest.mark.parametrize("values", [EVENTS, EVENTS.astype(PADDED), TABLE, EVENTS["p"] == 1])
def test_gzip_is_read_without_hdf5s_zlib(file, values, length, shuffle, monkeypatch):
    chunks = (length, *values.shape[1:])
    data = file.create_dataset("events", data=values, chunks=chunks, compression="gzip", shuffle=shuffle)
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    for rows in ROWS:
        assert rows_of(data, rows) == values[rows].tolist()


@pytest.mark.parametrize(
    "settings",
    [{"chunks": (70, 2)}, {"fletcher32": True}, {"scaleoffset": 0}, {"compression": "lzf"}],
    ids=str,
)
def test_other_storage_is_left_to_hdf5(file, settings):
    data = file.create_dataset("events", data=TABLE, **{"chunks": (70, 4), "compression": "gzip"} | settings)
    assert rows_of(data) == TABLE.tolist()


def test_chunks_that_are_unwritten_or_stored_plain(file):
    data = file.create_dataset("t", (35,), "<i8", chunks=(10,), compression="gzip", fillvalue=7)
    data[:10] = 1
    data.id.write_direct_chunk((20,), np.arange(10, dtype="<i8").tobytes(), filter_mask=1)
    path = file.filename
    file.close()
    with h5py.File(path) as written:
        assert rows_of(written["t"]) == [1] * 10 + [7] * 10 + [*range(10)] + [7] * 5


def test_a_damaged_chunk_is_refused(file):
    data = file.create_dataset("events", data=EVENTS, chunks=(70,), compression="gzip")
    packed = data.id.read_direct_chunk((700,))[1]
    data.id.write_direct_chunk((700,), packed[:-4] + bytes(4))  # its checksum
    path = file.filename
    file.close()
    with pytest.raises(BadInput, match=r"a\.h5 is truncated, damaged"):
        list(Data(path).recordings()[0].chunks())
