// Events in, a post-processed position for every 10 ms out, on ONNX Runtime alone.
//
//     track_eye live.onnx postprocess.onnx WIDTH HEIGHT < events.txt > positions.csv
//
// Each line of the input is one event, "t x y p", with t in µs. Replace `main` with your camera's loop.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <iterator>
#include <optional>
#include <regex>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int64_t kSliceUs = 10'000, kLongestGapUs = 600'000'000;
constexpr int kColumns = 80, kRows = 60;
constexpr int64_t kFrameShape[] = {1, 1, 2, kRows, kColumns};

using Frame = std::vector<uint8_t>;
struct Event {
  int64_t t_us;
  int cell;  // an index into a frame
};

// The binary map: bit 8 >> k of a cell is set if it has an event in quarter k of the events' own span.
Frame BinaryMap(const std::vector<Event>& events) {
  Frame frame(2 * kRows * kColumns);
  if (events.empty()) return frame;
  auto [first, last] = std::minmax_element(events.begin(), events.end(),
                                           [](const Event& a, const Event& b) { return a.t_us < b.t_us; });
  int64_t quarter_us = (last->t_us - first->t_us) / 4;
  if (quarter_us == 0) return frame;
  for (const Event& event : events) {
    int64_t k = (event.t_us - first->t_us) / quarter_us;
    if (k < 4) frame[event.cell] |= 8 >> k;
  }
  return frame;
}

// A graph whose inputs state_* start as zeros, and are then its outputs next_state_*.
class Step {
 public:
  Step(Ort::Env& env, const std::filesystem::path& path, std::vector<std::string> inputs,
       std::vector<std::string> outputs)
      : session_(env, path.c_str(), OneThread()),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)) {
    Ort::AllocatorWithDefaultOptions allocator;
    for (size_t index = 0; index < session_.GetInputCount(); ++index) {
      std::string name = session_.GetInputNameAllocated(index, allocator).get();
      if (name.rfind("state_", 0) != 0) continue;
      Ort::TypeInfo type = session_.GetInputTypeInfo(index);
      auto tensor = type.GetTensorTypeAndShapeInfo();
      auto shape = tensor.GetShape();
      // Zero bytes are zeros of any type, and no state has elements wider than a float.
      auto& zeros = zeros_.emplace_back(tensor.GetElementCount());
      states_.push_back(Ort::Value::CreateTensor(allocator.GetInfo(), zeros.data(), zeros.size() * sizeof(float),
                                                 shape.data(), shape.size(), tensor.GetElementType()));
      inputs_.push_back(name);
      outputs_.push_back("next_" + name);
    }
  }

  std::vector<Ort::Value> Run(std::vector<Ort::Value> values) {
    std::move(states_.begin(), states_.end(), std::back_inserter(values));
    auto results = session_.Run(Ort::RunOptions(nullptr), Names(inputs_).data(), values.data(), values.size(),
                                Names(outputs_).data(), outputs_.size());
    std::move(results.end() - states_.size(), results.end(), states_.begin());
    results.erase(results.end() - states_.size(), results.end());
    return results;
  }

  std::string Manifest() const {
    Ort::AllocatorWithDefaultOptions allocator;
    auto text = session_.GetModelMetadata().LookupCustomMetadataMapAllocated("tdt_deploy.manifest", allocator);
    return text ? text.get() : "";
  }

 private:
  static Ort::SessionOptions OneThread() {  // a tick is too short to share out, and idle threads spin
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    return options;
  }

  static std::vector<const char*> Names(const std::vector<std::string>& names) {
    std::vector<const char*> pointers;
    for (const std::string& name : names) pointers.push_back(name.c_str());
    return pointers;
  }

  Ort::Session session_;
  std::vector<std::string> inputs_, outputs_;
  std::deque<std::vector<float>> zeros_;
  std::vector<Ort::Value> states_;
};

struct Position {
  int64_t t_us;  // the start of the slice that it answers
  float x, y;    // on the 80×60 grid
  bool blink, valid;
};

class Tracker {
 public:
  Tracker(Ort::Env& env, const std::string& engine, const std::string& postprocess)
      : network_(env, engine, {"frames"}, {"logits_x", "logits_y"}),
        postprocess_(env, postprocess, {"logits_x", "logits_y", "frames"}, {"xy", "blink", "valid"}) {
    std::string manifest = network_.Manifest();
    std::smatch found;
    if (std::regex_search(manifest, std::regex(R"("live": ?null)")) ||
        !std::regex_search(manifest, found, std::regex(R"("lookahead": ?(\d+))")))
      throw std::runtime_error(engine + " is not a live engine. Make one with: tdt-deploy export --live");
    lookahead = std::stoul(found[1]);
    if (!std::regex_search(manifest, std::regex(R"("representation": ?"binary_map")")))
      throw std::runtime_error(engine + " does not read binary maps. Replace BinaryMap with its framing rule.");
  }

  // One slice's events. The answer is for the slice `lookahead` ticks ago, so the first ticks have none.
  std::optional<Position> Tick(int64_t start_us, const std::vector<Event>& events) {
    waiting_.push_back(BinaryMap(events));
    auto logits = network_.Run(With({}, waiting_.back()));
    if (waiting_.size() <= lookahead) return std::nullopt;
    auto answer = postprocess_.Run(With(std::move(logits), waiting_.front()));
    waiting_.pop_front();
    const float* xy = answer[0].GetTensorData<float>();
    return Position{start_us - static_cast<int64_t>(lookahead) * kSliceUs, xy[0], xy[1],
                    *answer[1].GetTensorData<bool>(), *answer[2].GetTensorData<bool>()};
  }

  size_t lookahead;

 private:
  static std::vector<Ort::Value> With(std::vector<Ort::Value> values, Frame& frame) {
    values.push_back(Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions().GetInfo(), frame.data(),
                                              frame.size(), kFrameShape, std::size(kFrameShape)));
    return values;
  }

  Step network_, postprocess_;
  std::deque<Frame> waiting_;
};

int main(int argc, char** argv) try {
  int64_t width = argc == 5 ? std::atoi(argv[3]) : 0, height = argc == 5 ? std::atoi(argv[4]) : 0;
  if (width <= 0 || height <= 0)
    throw std::runtime_error("Usage: track_eye live.onnx postprocess.onnx WIDTH HEIGHT < events.txt");
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  Tracker tracker(env, argv[1], argv[2]);

  std::vector<Event> slice;
  int64_t start_us = 0, count = 0, t_us, x, y, p;
  auto close_slice = [&] {
    if (auto at = tracker.Tick(start_us, slice))
      std::printf("%" PRId64 ",%.5f,%.5f,%d,%d\n", at->t_us, at->x, at->y, at->blink, at->valid);
    slice.clear();
    start_us += kSliceUs;
  };
  auto refuse = [&](const char* why) { throw std::runtime_error("Event " + std::to_string(count) + why); };

  std::puts("t_us,x,y,blink,valid");
  for (int read; (read = std::scanf("%" SCNd64 "%" SCNd64 "%" SCNd64 "%" SCNd64, &t_us, &x, &y, &p)) != EOF;) {
    ++count;
    if (read != 4) refuse(" is not four whole numbers. Give t x y p, with spaces between and no header.");
    if (x < 0 || x >= width || y < 0 || y >= height) refuse(" is off the sensor. Give its true WIDTH and HEIGHT.");
    if (count == 1) start_us = t_us;
    if (t_us < start_us) refuse(" belongs to a slice that has closed. Sort the events by time.");
    if (t_us - start_us > kLongestGapUs) refuse(" comes after ten minutes of silence. Split the stream there.");
    while (t_us >= start_us + kSliceUs) close_slice();  // a slice with no events is a frame of zeros
    int64_t channel = p > 0 ? 1 : 0, row = y * kRows / height, column = x * kColumns / width;
    slice.push_back({t_us, static_cast<int>((channel * kRows + row) * kColumns + column)});
  }
  if (count == 0) throw std::runtime_error("The input holds no events. Give t x y p on each line.");
  // The unfinished slice, then empty ones that bring out the answers still waiting.
  for (size_t tick = 0; tick <= tracker.lookahead; ++tick) close_slice();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "Error: %s\n", error.what());
  return 2;
}
