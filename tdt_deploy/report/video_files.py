"""Pictures into an MP4 or a GIF, each written as it comes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import GifImagePlugin, Image

from tdt_deploy.errors import BadInput
from tdt_deploy.extras import require
from tdt_deploy.files import atomic_path
from tdt_deploy.outputs import VIDEO_COMMENT

PICTURES_PER_S = 25
MAX_GIF_S = 60

AddPicture = Callable[[Image.Image], None]
"""Takes pictures that share one size and one palette."""


def check_format(path: Path, pictures: int) -> None:
    if path.suffix.lower() == ".mp4":
        require("av", f"Writing {path}")
    elif pictures > MAX_GIF_S * PICTURES_PER_S:
        raise BadInput(
            f"{path} would last {math.ceil(pictures / PICTURES_PER_S):,} s, past a GIF's limit of "
            f"{MAX_GIF_S} s. Give --video a name that ends in .mp4."
        )


@contextmanager
def open_video(path: Path) -> Iterator[AddPicture]:
    """The file appears once the block ends without an error."""
    writer = _mp4 if path.suffix.lower() == ".mp4" else _gif
    with atomic_path(path) as scratch, scratch.open("wb") as file, writer(file) as add:
        yield add


@contextmanager
def _mp4(file: BinaryIO) -> Iterator[AddPicture]:
    import av

    with av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = VIDEO_COMMENT
        stream = container.add_stream("h264", PICTURES_PER_S, {"preset": "ultrafast", "crf": "26"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"  # the one that every player shows
        codec.thread_count = 1  # the other cores are the network's

        def add(picture: Image.Image) -> None:
            if not codec.is_open:
                codec.width, codec.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture.convert("RGB")))))

        yield add
        container.mux(stream.encode())


@contextmanager
def _gif(file: BinaryIO) -> Iterator[AddPicture]:
    """`Image.save` would hold every picture until the last."""

    def add(picture: Image.Image) -> None:
        if not file.tell():
            settings = {"loop": 0, "comment": VIDEO_COMMENT, "optimize": False}
            file.writelines(GifImagePlugin.getheader(picture, info=settings)[0])
        file.writelines(GifImagePlugin.getdata(picture, duration=1000 // PICTURES_PER_S))

    yield add
    file.write(b";")  # the trailer
