// Gives the watch made-up summaries, and checks whom it blames.

#include <algorithm>
#include <map>
#include <sstream>

#include "catch.h"
#include "tensortap/recorder/watch.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

using enum TensorKind;

/// Plays steps of this model, in which `block` has the children `a` and `b`:
///
///     x -> embed -> block(a -> b) -> head -> criterion
///
/// A step is written as the tensors that are not finite, such as "block.a=inf head=nan". The name
/// of a layer stands for its output, "x" for the batch, "head.weight" for a parameter, and "d:"
/// before either for its gradient. A tensor may also be a `mask` of 0 and -inf, `scaled` for a
/// gradient that overflowed under a loss scaler, or `unread` by the light watch.
class Model {
 public:
  explicit Model(bool light) : light_(light) {
    const std::vector<LayerSpec> specs{{"", "Net", 0},           {"embed", "Linear", 1},
                                       {"block", "Block", 2},    {"block.a", "Linear", 3},
                                       {"block.b", "Linear", 4}, {"head", "Linear", 5}};
    const std::vector<LayerSpec> loss{{"", "criterion", 6, /*is_loss=*/true}};
    for (const auto& model : {specs, loss}) {
      for (Layer* layer : catalog_.add_model("", model, {})) {
        layer->position = std::ssize(layers_);
        layers_[layer->name] = layer;
      }
    }
  }

  /// Returns the finding as "step phase layer", with a "~" if it is not exact, or "none".
  std::string play(const std::string& steps) {
    std::istringstream in(steps);
    std::int64_t number = 0;
    for (std::string step; std::getline(in, step, '|');) play(number++, step);
    if (incidents_.next() != nullptr) incidents_.announce("");
    const auto finding = incidents_.take_alarm();
    if (!finding) return "none";
    const bool is_rough = finding->message.find(".watch = \"full\"") != std::string::npos;
    return std::to_string(finding->step) + " " + finding->phase + " " + finding->layer +
           (is_rough ? "~" : "");
  }

 private:
  void play(std::int64_t number, const std::string& words) {
    values_.clear();
    std::istringstream in(words);
    for (std::string word; in >> word;)
      values_[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    const Step step{Mode::TRAIN, number, number};
    run_.begin_step(step, number == 0);
    watch_.begin_step(step, light_);
    for (auto& [name, layer] : layers_) layer->last_step = number;
    Trace& trace = watch_.open_trace();

    const std::int32_t root = trace.add_call(*layers_["Net"], 0, -1);
    const std::int32_t x = add("x", catalog_.of_call(*layers_["Net"], 0, input, "0"), root);
    trace.add_input(root, x);
    std::map<std::string, std::int32_t> out;
    out["embed"] = call("embed", root, x);
    const std::int32_t block = begin("block", root, out["embed"]);
    out["block.a"] = call("block.a", block, out["embed"]);
    out["block.b"] = call("block.b", block, out["block.a"]);
    out["block"] = end("block", block);
    out["head"] = call("head", root, out["block"]);
    out["Net"] = end("Net", root);
    call("criterion", -1, out["Net"]);

    for (const std::string name : {"Net", "head", "block", "block.b", "block.a", "embed"}) {
      if (out[name] >= 0 && (!light_ || name == "Net")) {
        add("d:" + name, *trace.events[out[name]].entry->gradient(), -1, out[name]);
      }
      if (!layers_[name]->has_children)
        add("d:" + name + ".weight", catalog_.gradient_of(weight(name)));
    }
    watch_.check();
    for (const std::string name : {"embed", "block.a", "block.b", "head"}) {
      if (watch_.needs_diagnosis()) add(name + ".weight", weight(name));
    }
    if (watch_.needs_diagnosis()) watch_.diagnose_harm();
    watch_.end_step();
    run_.end_step(std::nullopt);
  }

  TensorEntry& weight(const std::string& layer) {
    return catalog_.of_state(*layers_[layer], parameter, "weight", nullptr);
  }

  std::int32_t begin(const std::string& name, std::int32_t parent, std::int32_t given) {
    Trace& trace = watch_.open_trace();
    const std::int32_t index = trace.add_call(*layers_[name], 0, parent);
    given >= 0 ? trace.add_input(index, given) : void(trace.calls[index].lost_input = true);
    return index;
  }

  std::int32_t end(const std::string& name, std::int32_t index) {
    TensorEntry& entry = catalog_.of_call(*layers_[name], 0, output, "0");
    catalog_.gradient_of(entry);
    const std::int32_t event = add(name, entry, index);
    watch_.open_trace().calls[index].has_outputs = event >= 0;
    return event;
  }

  std::int32_t call(const std::string& name, std::int32_t parent, std::int32_t given) {
    return end(name, begin(name, parent, given));
  }

  std::int32_t add(const std::string& name, TensorEntry& entry, std::int32_t of_call = -1,
                   std::int32_t origin = -1) {
    const std::string& value = values_[name];
    if (value == "unread") return -1;
    Trace& trace = watch_.open_trace();
    Event& event = trace.add({.entry = &entry,
                              .call = of_call,
                              .origin = origin,
                              .scaled = value == "scaled",
                              .needs_gradient = entry.kind() == output},
                             DType::float32, {});
    event.request = &plain_request();
    event.summary = {.finite = 4,
                     .nans = value == "nan" ? 1 : 0,
                     .infs = value.empty() || value == "nan" ? 0 : 1,
                     .zeros = value == "mask" ? 4 : 0,
                     .min = -1,
                     .max = 1};
    return static_cast<std::int32_t>(trace.events.size() - 1);
  }

  bool light_;
  Setup setup_{.rank = 0, .world_size = 1};
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
  Selection selection_{setup_.options};
  Catalog catalog_{setup_.naming, selection_, *warnings_};
  RunSink run_{std::nullopt, 1, catalog_, warnings_, [] {}};
  Incidents incidents_{setup_, run_, *warnings_};
  VitalsSink vitals_{setup_, selection_, catalog_, run_, incidents_};
  Watch watch_{setup_, run_, vitals_, incidents_, *warnings_};
  std::map<std::string, Layer*> layers_;
  std::map<std::string, std::string> values_;
};

struct Case {
  const char* name;
  std::string steps;
  const char* finding;
};

void check_all(bool light, std::initializer_list<Case> cases) {
  for (const auto& [name, steps, finding] : cases) {
    INFO(name);
    CHECK(Model(light).play(steps) == finding);
  }
}

// What a NaN in the output of `block.b`, and in that of `block.a`, spreads to.
constexpr std::string_view after_b = " block=nan head=nan Net=nan criterion=nan";
std::string from_b(const std::string& before) {
  return before + " block.b=nan" + std::string(after_b);
}

TEST_CASE("where both watches have read every output, they name the same place") {
  const bool light = GENERATE(false, true);
  CAPTURE(light);
  check_all(
      light,
      {{"a healthy run", " | | ", "none"},
       {"the first layer with a bad output", " | " + from_b("block.a=nan"), "1 forward block.a"},
       {"an overflow that a later layer turns into NaN", " | " + from_b("block.a=inf"),
        "1 forward block.a"},
       {"the batch", " | " + from_b("x=nan embed=nan block.a=nan"), "1 input Net"},
       {"a parameter", " | " + from_b("block.b.weight=nan"), "1 parameter block.b"},
       {"a bad parameter of another layer is no cause", " | " + from_b("head.weight=nan"),
        "1 forward block.b"},
       {"the loss", " | criterion=inf", "1 loss criterion"},
       {"a NaN that the model replaces", "block.a=nan | block.a=nan", "none"},
       {"an Inf that was always there", "block.a=inf | block.a=inf | " + from_b("block.a=inf"),
        "2 forward block.b"},
       {"a mask, even in the first step", "x=mask " + from_b("embed=nan block.a=nan"),
        "0 forward embed"},
       {"an Inf in the output that spoils a gradient", " | head=inf Net=inf d:head.weight=nan",
        "1 forward head"},
       {"an Inf in the output that spoils nothing", "head=inf Net=inf", "none"},
       {"an overflow that the scaler skips", " | d:head.weight=scaled", "none"},
       {"only the first fault", " | criterion=nan | " + from_b(""), "1 loss criterion"}});
}

TEST_CASE("the full watch names the place exactly") {
  check_all(false, {{"a block's own code", " | " + std::string(after_b), "1 forward block"},
                    {"a NaN that was replaced before the real one", " | embed=nan head=nan Net=nan",
                     "1 forward head"},
                    {"the backward pass of a layer",
                     " | d:block.a=nan d:block.a.weight=nan d:embed=nan d:embed.weight=nan",
                     "1 backward block.b"},
                    {"a parameter's own gradient", " | d:block.a.weight=inf", "1 backward block.a"},
                    {"the backward pass of the loss", " | d:Net=nan d:head=nan d:head.weight=nan",
                     "1 loss criterion"}});
}

TEST_CASE("the light watch says when it knows only a block") {
  check_all(
      true,
      {{"a layer whose input was freed", " | " + from_b("block.a=unread"), "1 forward block~"},
       {"a block whose inner outputs were freed",
        " | block.a=unread block.b=unread" + std::string(after_b), "1 forward block~"},
       {"nothing but the model's output",
        " | embed=unread block.a=unread block.b=unread block=unread head=unread Net=nan",
        "1 forward Net~"},
       {"between two gradients in a block", " | d:block.a.weight=nan d:embed.weight=nan",
        "1 backward block~"},
       {"between two gradients of the model", " | d:embed.weight=nan", "1 backward Net~"},
       {"the gradient of the output", " | d:Net=nan d:head.weight=nan", "1 loss "}});
}

}  // namespace
}  // namespace tensortap::detail
