"""Runs the post-processing graph over one stream, beside an engine of any runtime."""

import functools
from typing import Literal, NamedTuple

import numpy as np
import onnxruntime as ort

from tdt_deploy import spec
from tdt_deploy.errors import BadInput
from tdt_deploy.postprocess.graph import MEMORY_FRAMES, postprocess_graph
from tdt_deploy.runners.signature import FRAMES, LOGITS, NEXT_PREFIX, STATE_PREFIX

Postprocess = bool | Literal["paper"]
"""Which positions a tracker gives: post-processed, the network's own, or those of the paper's rule."""
_SILENT_FRAMES_A_CALL = 100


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
def _session(representation: spec.Representation) -> ort.InferenceSession:
    """It holds no state, so all streams and threads share it."""
    settings = ort.SessionOptions()
    # More would not pay. Left to count the cores itself, it aborts on a Jetson that has some turned off.
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4  # errors come as exceptions
    graph = postprocess_graph(representation).SerializeToString()
    return ort.InferenceSession(graph, settings, ["CPUExecutionProvider"])


class Postprocessor:
    def __init__(self, representation: spec.Representation) -> None:
        self._representation, self._session = representation, _session(representation)
        states = [tensor for tensor in self._session.get_inputs() if tensor.name.startswith(STATE_PREFIX)]
        self._states = [state.name for state in states]
        self._inputs = {state.name: np.zeros(state.shape, np.float32) for state in states}
        self._outputs = [*Answers._fields, *(NEXT_PREFIX + name for name in self._states)]

    def __call__(self, frames: np.ndarray, logits_x: np.ndarray, logits_y: np.ndarray) -> Answers:
        """The stream's next frames (1, T, C, 60, 80), and the network's logits for those same frames."""
        inputs, count = self._inputs, len(Answers._fields)
        inputs[FRAMES], inputs[LOGITS[0]], inputs[LOGITS[1]] = frames, logits_x, logits_y
        outputs = self._session.run(self._outputs, inputs)
        inputs.update(zip(self._states, outputs[count:], strict=True))
        return Answers(*outputs[:count])

    def from_events(self, frames: np.ndarray) -> Answers:
        """With no network. `blink` and `valid` are the same as with one, and the rest means nothing."""
        widths = (spec.GRID_WIDTH, spec.GRID_HEIGHT)
        return self(frames, *(np.zeros((*frames.shape[:2], bins), np.float32) for bins in widths))

    def pass_silence(self, count: int) -> None:
        """As `count` empty frames would, which move no position."""
        shape, dtype = spec.frame_shape(self._representation), spec.frame_dtype(self._representation)
        for left in range(min(count, MEMORY_FRAMES), 0, -_SILENT_FRAMES_A_CALL):
            self.from_events(np.zeros((1, min(left, _SILENT_FRAMES_A_CALL), *shape), dtype))
