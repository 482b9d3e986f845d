"""Stand-ins for the CUDA libraries and TensorRT. They prove call order, sizes and clean-up, never speed.

Work on the stream waits until it is synchronised, as on a GPU, and every call must fit the real binding.
A fake plan is a header and an ONNX graph, which ONNX Runtime runs on the fake device's memory.
"""

import ctypes
import inspect
import json
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tdt_deploy.runners.signature import DYNAMIC, graph_tensors

real_driver = pytest.importorskip("cuda.bindings.driver")
real_trt = pytest.importorskip("tensorrt_rtx")

HEADER = b"vtrt"
STREAM = 0x57
ELAPSED_MS = 0.25
PROFILE = ((1, 2), (1, 4), (2, 6))  # least, tuned and most (batch, window) of a plan with dynamic shapes
LAYERS = (  # name, metadata and ms. The first two are in the form of TensorRT-RTX's build log
    ("conv1_spatial_myl0_1", "[ONNX Layer: conv1_spatial]\x1f[ONNX Layer: conv1_spatial/Relu_4]", 0.125),
    ("__myl_FcCastAdd_myl0_9", "[ONNX Layer: gru/MatMul_34]\x1f[ONNX Layer: gru/Add_37]", 0.0625),
    ("__myl_Cast_myl0_18", "", 0.03125),
)


class FakeGpu:
    """What the fake libraries share. Tests read `calls`, and set the attributes that inject faults."""

    def __init__(self, bindings_version):
        self.bindings_version = bindings_version
        self.capability = (8, 9)
        self.driver_version = 12080
        self.failing = {}  # driver function → the status that it returns
        self.capturable = True
        self.breaks_capture = False
        self.load_error = None
        self.graph = None  # runs in place of any plan's
        self.calls, self.queue, self.memory, self.pinned, self.alive = [], [], {}, {}, []
        self.depth = 0
        self.capture = None

    def allocate(self, size_bytes, pool):
        block = np.full(size_bytes, 0xFF, np.uint8)  # NaN as a float, so that a read before a write shows
        pool[block.ctypes.data] = block
        return block.ctypes.data

    def enqueue(self, name, work):
        assert self.depth, f"{name} needs a current context"
        self.calls.append(name)
        (self.queue if self.capture is None else self.capture).append(work)

    def copy(self, name, device, host, size_bytes):
        assert len(self.memory[device]) == len(self.pinned[host]) == size_bytes
        target, source = (device, host) if name == "upload" else (host, device)
        self.enqueue(name, lambda: ctypes.memmove(target, source, size_bytes))

    def zero(self, address, value, size_bytes):
        assert len(self.memory[address]) == size_bytes
        self.enqueue("zero", lambda: self.memory[address].fill(value))

    def wait(self):
        assert self.capture is None
        self.calls.append("wait")
        while self.queue:
            self.queue.pop(0)()

    def elapsed_ms(self):
        assert not self.queue, "the events have not happened yet"
        return ELAPSED_MS

    def release(self, name):
        self.calls.append(f"free {name}")
        self.alive.remove(name)

    def leaks(self):
        return [*self.alive, *self.memory, *self.pinned, *["current context"] * self.depth]


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def bindings_driver(gpu):
    real = real_driver
    graphs = []

    def create(name, handle):
        gpu.alive.append(name)
        return handle

    def nest(step):
        gpu.depth += step

    def end_capture(stream):
        graphs.append(gpu.capture)
        gpu.capture = None
        return create("graph", real.CUgraph(len(graphs)))

    def free(pool, address):
        assert gpu.depth
        del pool[int(address)]

    capability = {
        real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 0,
        real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 1,
    }
    behaviours = {
        "cuInit": lambda Flags: None,
        "cuDeviceGet": lambda ordinal: real.CUdevice(ordinal),
        "cuDeviceGetAttribute": lambda attrib, dev: gpu.capability[capability[attrib]],
        "cuDeviceGetName": lambda length, dev: b"Fake GPU\0".ljust(length),
        "cuDriverGetVersion": lambda: gpu.driver_version,
        "cuDevicePrimaryCtxRetain": lambda dev: create("CUDA context", real.CUcontext(1)),
        "cuDevicePrimaryCtxRelease": lambda dev: gpu.release("CUDA context"),
        "cuCtxPushCurrent": lambda ctx: nest(1),
        "cuCtxPopCurrent": lambda: nest(-1),
        "cuStreamCreate": lambda Flags: create("stream", real.CUstream(STREAM)),
        "cuStreamDestroy": lambda hStream: gpu.release("stream"),
        "cuStreamSynchronize": lambda hStream: gpu.wait(),
        "cuEventCreate": lambda Flags: create("event", real.CUevent(1)),
        "cuEventDestroy": lambda hEvent: gpu.release("event"),
        "cuEventRecord": lambda hEvent, hStream: gpu.enqueue("event", list),
        "cuEventElapsedTime": lambda hStart, hEnd: gpu.elapsed_ms(),
        "cuMemAlloc": lambda bytesize: real.CUdeviceptr(gpu.allocate(bytesize, gpu.memory)),
        "cuMemFree": lambda dptr: free(gpu.memory, dptr),
        "cuMemHostAlloc": lambda bytesize, Flags: gpu.allocate(bytesize, gpu.pinned),
        "cuMemFreeHost": lambda p: free(gpu.pinned, p),
        "cuMemsetD8Async": lambda dstDevice, uc, N, hStream: gpu.zero(dstDevice, uc, N),
        "cuMemcpyHtoDAsync": lambda dstDevice, srcHost, ByteCount, hStream: gpu.copy(
            "upload", dstDevice, srcHost, ByteCount
        ),
        "cuMemcpyDtoHAsync": lambda dstHost, srcDevice, ByteCount, hStream: gpu.copy(
            "download", srcDevice, dstHost, ByteCount
        ),
        "cuStreamBeginCapture": lambda hStream, mode: setattr(gpu, "capture", []),
        "cuStreamEndCapture": lambda hStream: end_capture(hStream),
        "cuGraphDestroy": lambda hGraph: gpu.release("graph"),
        "cuGraphInstantiate": lambda hGraph, flags: create("executable", real.CUgraphExec(int(hGraph))),
        "cuGraphExecDestroy": lambda hGraphExec: gpu.release("executable"),
        "cuGraphLaunch": lambda hGraphExec, hStream: gpu.enqueue(
            "replay", lambda: [work() for work in graphs[int(hGraphExec) - 1]]
        ),
    }

    def checked(name, behaviour):
        signature = inspect.signature(getattr(real, name))

        def call(*arguments):
            named = signature.bind(*arguments).arguments  # so each value lands under its real name
            assert int(named.get("hStream", STREAM)) == STREAM
            if name in gpu.failing:
                return getattr(real.CUresult, gpu.failing[name]), None
            result = behaviour(**named)
            return (real.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call

    enums = ("CUresult", "CUdevice_attribute", "CUstream_flags", "CUstreamCaptureMode")
    members = {name: checked(name, behaviour) for name, behaviour in behaviours.items()}
    members |= {name: getattr(real, name) for name in enums}
    return _module("cuda.bindings.driver", CUDA_VERSION=gpu.bindings_version, **members)


def pycuda_driver(gpu):
    """pycuda cannot be installed without the CUDA toolkit. These signatures follow its 2026.1 source."""

    class Error(Exception):
        pass

    class Context:
        def push(self):
            gpu.depth += 1

        @staticmethod
        def pop():
            gpu.depth -= 1

    class Device:
        def __init__(self, ordinal):
            self.name, self.compute_capability = lambda: "Fake GPU", lambda: gpu.capability
            self.retain_primary_context = Context

    class Stream:
        handle, synchronize = STREAM, staticmethod(gpu.wait)

    class Event:
        def record(self, stream):
            gpu.enqueue("event", list)

        def time_till(self, end):
            return gpu.elapsed_ms()

    class Allocation:
        def __init__(self, size_bytes, pool=gpu.memory):
            self.pool, self.address = pool, None
            if "cuMemAlloc" in gpu.failing:
                raise Error("cuMemAlloc failed: out of memory")
            self.address = gpu.allocate(size_bytes, pool)

        def __int__(self):
            return self.address

        def __del__(self):
            self.pool.pop(self.address, None)

    def pagelocked_empty(shape, dtype):
        owner = Allocation(int(np.prod(shape)) * dtype.itemsize, gpu.pinned)
        owner.__array_interface__ = {"shape": shape, "typestr": dtype.str, "data": (int(owner), False)}
        return np.asarray(owner)

    return _module(
        "pycuda.driver",
        Error=Error, Device=Device, Stream=Stream, Event=Event,
        init=lambda: None, get_driver_version=lambda: gpu.driver_version,
        mem_alloc=Allocation, pagelocked_empty=pagelocked_empty,
        memset_d8_async=lambda dest, data, size, stream: gpu.zero(dest, data, size),
        memcpy_htod_async=lambda dest, src, stream: gpu.copy("upload", dest, src.ctypes.data, src.nbytes),
        memcpy_dtoh_async=lambda dest, src, stream: gpu.copy("download", src, dest.ctypes.data, dest.nbytes),
    )  # fmt: skip


def _like(real_class):
    """Check that each public member is the real class's, with the parameters of one of its overloads."""

    def check(fake):
        for name, member in vars(fake).items():
            if not name.startswith("_"):
                documented = getattr(real_class, name).__doc__
                if inspect.isfunction(member):
                    overloads = [re.findall(r"(?:\(|, )(\w+): ", line) for line in documented.splitlines()]
                    assert list(inspect.signature(member).parameters) in overloads, name
        return fake

    return check


def tensorrt_module(gpu):
    trt = real_trt
    dtypes = {np.dtype(trt.nptype(kind)): kind for kind in (trt.float32, trt.float16, trt.uint8, trt.int32)}

    class Owned:
        def __init__(self, kind):
            self._kind = kind
            gpu.alive.append(kind)

        def __del__(self):
            gpu.release(self._kind)

    @_like(trt.IExecutionContext)
    class Context(Owned):
        def __init__(self, engine):
            super().__init__("execution context")
            self._session, self._tensors, self._inputs = engine._session, engine._tensors, engine._inputs
            self._addresses, self._leading, self._warm = {}, (), False
            self._profiler, self._emits, self._unreported = None, True, []

        profiler = property(fset=lambda self, value: setattr(self, "_profiler", value))
        enqueue_emits_profile = property(fset=lambda self, value: setattr(self, "_emits", value))

        def report_to_profiler(self):
            assert gpu.depth and not gpu.queue
            reported = bool(self._unreported) and self._unreported.pop()
            self._unreported.clear()
            for name, _, ms in LAYERS if reported else ():
                self._profiler.report_layer_time(name, ms)
            return reported

        def set_input_shape(self, name, shape):
            self._leading = shape[:2]
            return all(low <= size <= high for size, low, high in zip(shape, *PROFILE[::2], strict=False))

        def get_tensor_shape(self, name):
            return trt.Dims(self._leading + self._tensors[name].shape[len(self._leading) :])

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return True

        def is_stream_capturable(self, stream):
            return gpu.capturable

        def execute_async_v3(self, stream_handle):
            assert stream_handle == STREAM and (self._warm or gpu.capture is None)
            if gpu.breaks_capture and gpu.capture is not None:
                return False
            self._warm, session, inputs = True, self._session, self._inputs
            views = {
                name: gpu.memory[self._addresses[name]]
                .view(tensor.dtype)
                .reshape(self.get_tensor_shape(name))
                for name, tensor in self._tensors.items()
            }

            unreported = self._unreported
            profiled = isinstance(self._profiler, trt.IProfiler)  # a graph keeps what it was captured with
            assert not (profiled and self._emits and gpu.capture is not None), (
                "reporting waits for the stream"
            )

            def run():
                unreported.append(profiled)
                names = [name for name in views if name not in inputs]
                results = session.run(names, {name: views[name] for name in inputs})
                for name, result in zip(names, results, strict=True):
                    views[name][...] = result

            gpu.enqueue("execute", run)
            return True

    @_like(trt.EngineInspector)
    class Inspector:
        def get_engine_information(self, format):
            assert format == trt.LayerInformationFormat.JSON
            return json.dumps({"Layers": [{"Name": name, "Metadata": nodes} for name, nodes, _ in LAYERS]})

    @_like(trt.ICudaEngine)
    class Engine(Owned):
        def __init__(self, graph):
            super().__init__("engine")
            inputs, outputs = graph_tensors(onnx.load_model_from_string(graph))
            self._session, self._inputs = ort.InferenceSession(graph), {tensor.name for tensor in inputs}
            self._tensors = {tensor.name: tensor for tensor in inputs + outputs}

        @property
        def num_io_tensors(self):
            return len(self._tensors)

        def get_tensor_name(self, index):
            return list(self._tensors)[index]

        def get_tensor_shape(self, name):
            return trt.Dims(self._tensors[name].shape)

        def get_tensor_dtype(self, name):
            return dtypes[self._tensors[name].dtype]

        def get_tensor_format(self, name):
            return trt.TensorFormat.LINEAR

        def get_tensor_mode(self, name):
            return trt.TensorIOMode.INPUT if name in self._inputs else trt.TensorIOMode.OUTPUT

        def get_tensor_profile_shape(self, name, profile_index):
            assert DYNAMIC in self._tensors[name].shape
            return [trt.Dims(leading + self._tensors[name].shape[2:]) for leading in PROFILE]

        def create_execution_context(self, strategy=None):
            return Context(self)

        def create_engine_inspector(self):
            return Inspector()

    @_like(trt.Runtime)
    class Runtime(Owned):
        def __init__(self, logger):
            super().__init__("runtime")
            self._logger = logger

        def deserialize_cuda_engine(self, serialized_engine):
            assert gpu.depth
            if gpu.load_error:
                self._logger.log(trt.ILogger.ERROR, gpu.load_error)
                return None
            return Engine(gpu.graph or serialized_engine.removeprefix(HEADER))

    same = ("ILogger", "TensorFormat", "TensorIOMode", "ComputeCapability", "nptype", "__version__")
    same += ("IProfiler", "LayerInformationFormat")
    return _module("tensorrt_rtx", Runtime=Runtime, **{name: getattr(trt, name) for name in same})


def install(monkeypatch, library="cuda-bindings", fake_tensorrt=True, bindings_version=12090):
    """Put a fake GPU behind `library` for the rest of the test."""
    gpu = FakeGpu(bindings_version)
    modules = {"tensorrt": None} | ({"tensorrt_rtx": tensorrt_module(gpu)} if fake_tensorrt else {})
    if library == "pycuda":
        modules |= {"cuda": None, "pycuda": _module("pycuda"), "pycuda.driver": pycuda_driver(gpu)}
    else:
        modules |= {"cuda.bindings.driver": bindings_driver(gpu)}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return gpu
