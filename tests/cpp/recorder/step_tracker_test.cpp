#include "tensortap/recorder/step_tracker.h"

#include <sstream>
#include <stdexcept>

#include "catch.h"
#include "tensortap/bindings/smdebug_conventions.h"

namespace tensortap::detail {
namespace {

/// Plays a training loop that is written as words, and writes down the steps that come of it.
///
/// Words: `forward` and `other` are calls of the first and of another model, and `layer` one of a
/// submodule alone. `optimizer` registers one, and `update0` says that the first has stepped.
/// `train` and `eval` set the model's flag, and `TRAIN`, `EVAL` and `PREDICT` call `set_mode`.
/// `step` and `close` are the hook's methods. `=name` saves a tensor, and `#name` saves a scalar.
///
/// The result lists each step with what fell into it, such as "T0[forward =x] E0[forward]".
class Loop : public StepTracker::Listener {
 public:
  explicit Loop(std::shared_ptr<const StepPolicy> policy, const StepCounts& first = {})
      : steps(std::move(policy), first, *this) {
    steps.expect_forwards();
  }

  std::string play(const std::string& words) {
    std::istringstream in(words);
    for (std::string word; in >> word;) act(word);
    return log_;
  }

  StepTracker steps;
  bool refuses_to_begin = false;

 private:
  void act(const std::string& word) {
    if (word == "forward" || word == "other" || word == "layer") {
      word == "layer" ? steps.ensure_open(steps.coming_mode())
                      : steps.on_forward(word == "forward", steps.coming_mode());
      note(word);
    } else if (word == "optimizer") {
      steps.add_optimizer();
    } else if (word.starts_with("update")) {
      steps.on_update(word.back() - '0');
    } else if (word == "train" || word == "eval") {
      steps.set_training(word == "train");
    } else if (word == "step") {
      if (steps.prepare_explicit_end()) add_kept();
      steps.end();
    } else if (word == "close") {
      steps.finish_pending_steps();
    } else if (word[0] == '=' || word[0] == '#') {
      const auto kind = word[0] == '=' ? TensorKind::saved_tensor : TensorKind::saved_scalar;
      steps.on_saved_value(word, kind) ? kept_.push_back(word) : note(word);
    } else {
      steps.set_mode(word == "TRAIN" ? Mode::TRAIN : word == "EVAL" ? Mode::EVAL : Mode::PREDICT);
    }
  }

  void on_step_begin(const Step& step, bool /*mode_changed*/) override {
    if (refuses_to_begin) throw std::runtime_error("refused");
    log_ += (log_.empty() ? "" : " ") + std::string(name_of(step.mode).substr(0, 1)) +
            std::to_string(step.number) + "[";
    add_kept();
  }
  void on_step_end(const Step& /*step*/) override { log_ += ']'; }
  void note(const std::string& word) { log_ += (log_.back() == '[' ? "" : " ") + word; }
  void add_kept() {
    for (const auto& word : std::exchange(kept_, {})) note(word);
  }

  std::string log_;
  std::vector<std::string> kept_;
};

struct Example {
  const char* name;
  const char* loop;
  const char* steps;
};

void check_all(const std::shared_ptr<const StepPolicy>& policy,
               std::initializer_list<Example> cases) {
  for (const auto& [name, loop, steps] : cases) {
    INFO(name);
    CHECK(Loop(policy).play(loop) == steps);
  }
}

TEST_CASE("automatic steps") {
  check_all(
      std::make_shared<AutomaticSteps>(),
      {{"each forward pass is a step", "forward forward close", "T0[forward] T1[forward]"},
       {"a step lasts until the optimizer has stepped",
        "optimizer forward forward update0 forward close", "T0[forward forward] T1[forward]"},
       {"it waits for every optimizer",
        "optimizer optimizer forward update0 forward update1 forward close",
        "T0[forward forward] T1[forward]"},
       {"an update outside any step does not end the next",
        "optimizer update0 forward forward close", "T0[forward forward]"},
       {"a second model ends no step", "other forward other other forward close",
        "T0[other] T1[forward other other] T2[forward]"},
       {"a submodule alone begins a step", "layer layer close", "T0[layer layer]"},
       {"an evaluation ends a step that waits for its optimizer",
        "optimizer forward eval forward forward train forward close",
        "T0[forward] E0[forward] E1[forward] T1[forward]"},
       {"a mode that is set overrides the flag", "PREDICT eval forward train forward close",
        "P0[forward] P1[forward]"},
       {"a new mode ends the step at once", "forward EVAL #loss forward close",
        "T0[forward] E0[#loss forward]"},
       {"the same mode ends nothing", "optimizer forward TRAIN forward close",
        "T0[forward forward]"},
       {"step() makes no empty step", "step forward step step close", "T0[forward]"},
       {"a value that is saved after the forward pass stays in its step",
        "forward #loss forward #loss close", "T0[forward #loss] T1[forward #loss]"},
       {"a value that is saved at the top of the loop goes to the coming step",
        "#lr forward #loss #lr forward #loss close", "T0[#lr forward #loss] T1[#lr forward #loss]"},
       {"but not between micro-batches", "optimizer =x forward =x forward update0 =x forward close",
        "T0[=x forward =x forward] T1[=x forward]"},
       {"step() puts such a value into the step that it ends", "#lr forward #lr step close",
        "T0[#lr forward #lr]"},
       {"values without a forward pass are a step of their own", "#a step #a eval close",
        "T0[#a] T1[#a]"},
       {"kept values keep their mode", "#a EVAL forward close", "T0[#a] E0[forward]"}});
}

TEST_CASE("explicit steps") {
  check_all(
      std::make_shared<StepPolicy>(),
      {{"only step() ends one", "forward forward step forward close",
        "T0[forward forward] T1[forward]"},
       {"empty steps count", "step step forward step close", "T0[] T1[] T2[forward]"},
       {"the flag is read when a step begins", "forward eval forward step forward close",
        "T0[forward forward] E0[forward]"},
       {"a saved value never skips ahead", "#lr forward #lr step close", "T0[#lr forward #lr]"}});
}

TEST_CASE("smdebug's steps") {
  Setup setup;
  use_smdebug_conventions(setup);
  check_all(setup.step_policy,
            {{"each call of any model is a step, in the mode GLOBAL", "eval forward other close",
              "G0[forward] G1[other]"},
             {"a new mode applies from the next step", "forward TRAIN #loss forward close",
              "G0[forward #loss] T0[forward]"},
             {"a tensor that is saved after a new mode waits for it",
              "forward EVAL =x forward close", "G0[forward] E0[=x forward]"},
             {"so does one that was saved before it", "=x EVAL forward close", "E0[=x forward]"}});
}

TEST_CASE("each mode counts its own steps") {
  Loop loop(std::make_shared<AutomaticSteps>());
  loop.play("forward forward eval forward train forward");
  CHECK(loop.steps.open() == Step{Mode::TRAIN, 2, 3});
  CHECK(loop.steps.first_step_of_mode() == 3);
}

TEST_CASE("a resumed run goes on from its numbers") {
  Loop loop(std::make_shared<AutomaticSteps>(), {10, 2, 0, 12});
  CHECK(loop.play("forward eval forward") == "T10[forward] E2[forward");
  CHECK(loop.steps.open()->global == 13);
}

TEST_CASE("a step that cannot begin takes no number") {
  Loop loop(std::make_shared<AutomaticSteps>());
  loop.refuses_to_begin = true;
  CHECK_THROWS(loop.play("#lr forward"));
  loop.refuses_to_begin = false;
  CHECK(loop.play("forward close") == "T0[#lr forward]");
}

TEST_CASE("a forward ends a step unless gradients are being accumulated") {
  const AutomaticSteps policy;
  CHECK(policy.forward_ends_step({}));
  CHECK_FALSE(policy.forward_ends_step({.optimizer_pending = true}));
  CHECK(policy.forward_ends_step({.coming_mode = Mode::EVAL, .optimizer_pending = true}));
  CHECK_FALSE(policy.forward_ends_step({.of_first_root = false}));
  CHECK_FALSE(StepPolicy().forward_ends_step({}));
}

}  // namespace
}  // namespace tensortap::detail
