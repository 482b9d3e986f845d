"""Runs the post-processing graph over one stream, beside an engine of any runtime."""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from tdt_deploy import spec
from tdt_deploy.errors import BadInput
from tdt_deploy.postprocess.graph import MEMORY_FRAMES, postprocess_graph
from tdt_deploy.runners.signature import FRAMES, LOGITS, NEXT_PREFIX, STATE_PREFIX

Postprocess = bool | Literal["paper"]
"""Which positions a tracker gives: post-processed, the network's own, or those of the paper's rule."""
_SILENT_FRAMES_A_CALL = 100
_DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(bool)": np.bool_}


class Answers(NamedTuple):
    """The graph's outputs, by their names."""

    xy: np.ndarray  # (1, T, 2) float32
    network_xy: np.ndarray  # (1, T, 2) float32
    confidence: np.ndarray  # (1, T) float32
    blink: np.ndarray  # (1, T) bool
    valid: np.ndarray  # (1, T) bool


def check_choice(postprocess: object) -> None:
    if postprocess not in (True, False, "paper"):
        raise BadInput(f'postprocess is {postprocess!r}. Choose from: True, False, "paper".')


@functools.cache
def _session(representation: spec.Representation) -> Any:
    """It holds no state, so all streams and threads share it."""
    import onnxruntime as ort  # late: the GPU suite times runners on machines that lack it

    settings = ort.SessionOptions()
    # More would not pay. Left to count the cores itself, it aborts on a Jetson that has some turned off.
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4  # errors come as exceptions
    graph = postprocess_graph(representation).SerializeToString()
    return ort.InferenceSession(graph, settings, ["CPUExecutionProvider"])


class Postprocessor:
    """The graph reads and writes arrays that are bound once, which saves a quarter of a tick's call."""

    def __init__(self, representation: spec.Representation) -> None:
        self._representation, self._session = representation, _session(representation)
        self._arrays: dict[str, np.ndarray] = {}
        self._bind(1)

    def _bind(self, count: int) -> None:
        """For calls of `count` frames. The state stays."""
        self._count, self._binding = count, self._session.io_binding()
        arrays, binding = self._arrays, self._binding
        for bind, tensors in (
            (binding.bind_input, self._session.get_inputs()),
            (binding.bind_output, self._session.get_outputs()),
        ):
            for tensor in tensors:
                shape = tuple(size if isinstance(size, int) else count for size in tensor.shape)
                if tensor.name not in arrays or arrays[tensor.name].shape != shape:
                    arrays[tensor.name] = np.zeros(shape, _DTYPES[tensor.type])
                array = arrays[tensor.name]
                bind(tensor.name, "cpu", 0, array.dtype.type, shape, array.ctypes.data)
        self._inputs = [arrays[name] for name in (FRAMES, *LOGITS)]
        self._states = [(arrays[n], arrays[NEXT_PREFIX + n]) for n in arrays if n.startswith(STATE_PREFIX)]
        self._answers = Answers(*(arrays[name] for name in Answers._fields))

    def __call__(self, frames: np.ndarray, logits_x: np.ndarray, logits_y: np.ndarray) -> Answers:
        """The stream's next frames (1, T, C, 60, 80), and the network's logits for those same frames.

        The next call overwrites the answers.
        """
        if frames.shape[1] != self._count:
            self._bind(frames.shape[1])
        inputs = self._inputs
        inputs[0][...], inputs[1][...], inputs[2][...] = frames, logits_x, logits_y
        self._session.run_with_iobinding(self._binding)
        for state, next_state in self._states:
            state[...] = next_state
        return self._answers

    def pass_silence(self, count: int) -> None:
        """As `count` empty frames would, which move no position."""
        shape, dtype = spec.frame_shape(self._representation), spec.frame_dtype(self._representation)
        logits = [np.zeros(bins, np.float32) for bins in (spec.GRID_WIDTH, spec.GRID_HEIGHT)]
        for left in range(min(count, MEMORY_FRAMES), 0, -_SILENT_FRAMES_A_CALL):
            self(np.zeros((1, min(left, _SILENT_FRAMES_A_CALL), *shape), dtype), *logits)
