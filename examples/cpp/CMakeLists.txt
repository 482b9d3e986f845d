cmake_minimum_required(VERSION 3.18)
project(track_eye CXX)

# Set CMAKE_PREFIX_PATH to ONNX Runtime 1.22 or newer: an unpacked release, or conda's onnxruntime-cpp.
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(track_eye track_eye.cpp)
target_compile_features(track_eye PRIVATE cxx_std_17)
target_include_directories(track_eye SYSTEM PRIVATE ${ORT_INCLUDE})
# A conda build needs the C++ library that lies beside it, which may be newer than the compiler's.
get_filename_component(ORT_FOLDER ${ORT_LIBRARY} DIRECTORY)
target_link_directories(track_eye PRIVATE ${ORT_FOLDER})
target_link_libraries(track_eye PRIVATE ${ORT_LIBRARY})
