// Ops that describe the build and its plans as JSON, and steer the plans for tests and tuning.
#include <torch/csrc/stable/library.h>

#include <iomanip>

#include "api/call.h"
#include "launch/cost_model.h"
#include "runtime/images.h"
#include "runtime/planners.h"
#include "unfused/magnitudes.h"

namespace cute_attn::api {
namespace {

// The members of a JSON object, or the items of a list. Strings go in through std::quoted.
class Json {
 public:
  template <class Value>
  Json& add(const Value& value) {
    text_ << (text_.tellp() > 0 ? ", " : "") << std::boolalpha << value;
    return *this;
  }
  template <class Value>
  Json& add(const char* name, const Value& value) {
    add(std::quoted(name)).text_ << ": " << value;
    return *this;
  }
  std::string object() const { return enclosed('{', '}'); }
  std::string list() const { return enclosed('[', ']'); }

 private:
  std::string enclosed(char open, char close) const { return open + text_.str() + close; }

  std::ostringstream text_;
};

Json described(const Variant& variant) {
  constexpr const char* kArithmetics[] = {"half", "split", "bf16x3", "fp64", "int8", "e4m3"};
  Json features, json;
  for (const Feature& feature : variant.features()) {
    if (feature.is_on) features.add(std::quoted(feature.name));
  }
  json.add("name", std::quoted(variant.name)).add("kernel", std::quoted(variant.kernel));
  json.add("pass", std::quoted(name_of(variant.pass)));
  json.add("family", std::quoted("sm" + std::to_string(int(variant.family))));
  json.add("arithmetic", std::quoted(kArithmetics[int(variant.arithmetic)]));
  json.add("general", variant.general).add("features", features.list());
  json.add("dim", variant.dim).add("dim_v", variant.dim_v);
  json.add("queries", variant.queries).add("keys", variant.keys);
  json.add("threads", variant.threads).add("shared_bytes", variant.shared_bytes);
  json.add("tflops", variant.tflops);
  return json;
}

std::string build_info() {
  Json sass, variants, constants;
  cost::model.for_each([&](const char* name, double value) { constants.add(name, value); });
  for (int target : kTargets.sass) sass.add(target);
  for (const Variant* variant : compiled_variants()) variants.add(described(*variant).object());
  const std::string cuda =
      std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
  return Json()
      .add("cuda", std::quoted(cuda))
      .add("cutlass", std::quoted(CUTE_ATTN_CUTLASS_VERSION))
      .add("ptx", kTargets.ptx)
      .add("sass", sass.list())
      .add("cost_model", constants.object())
      .add("variants", variants.list())
      .object();
}

void add_pass(Json& passes, const Job& job, const Report& report, int64_t scratch_bytes) {
  Json json = described(job.variant);
  json.add("estimate", job.variant.cost(job));
  json.add("blocks", report.blocks).add("splits", report.splits);
  json.add("scratch_bytes", scratch_bytes).add("pre_post_distance", report.pre_post_distance);
  passes.add(json.object());
}

void add_passes(Json& passes, const Planner& planner, const Problem& problem,
                const Request& request) {
  const Choice choice = planner.choose(problem, request);
  const Plan plan = planner.plan(problem, request, choice);
  const int64_t main_bytes =
      planner.plan(problem, request, {.main = choice.main, .stand_by = choice.stand_by})
          .scratch.bytes();
  add_pass(passes, {*choice.main, problem, planner.card}, plan.report, main_bytes);
  if (!choice.mask_gradient) return;
  add_pass(passes, {*choice.mask_gradient, problem, planner.card}, plan.mask_gradient_report,
           plan.scratch.bytes() - main_bytes);
}

std::string explained(const Call& call, bool mask_needs_grad, bool infers) {
  const Problem problem = call.problem();
  Json passes, copies;
  if (!has_no_scores(problem)) {
    const Planner planner = planner_for(call.query.get_device_index());
    add_passes(passes, planner, problem, call.forward_request(infers));
    if (!call.allows_8bit)
      add_passes(passes, planner, problem, call.backward_request(mask_needs_grad));
    if (!is_addressable(call.query)) copies.add(std::quoted("query"));
    if (!is_addressable(call.key)) copies.add(std::quoted("key"));
    if (!is_addressable(call.value)) copies.add(std::quoted("value"));
    if (call.must_copy_mask()) copies.add(std::quoted("attn_mask"));
    if (call.value.size(3) != problem.dim_v) copies.add(std::quoted("output"));
  }
  return Json().add("passes", passes.list()).add("copies", copies.list()).object();
}

template <class... Arguments>
struct ExplainOver {
  static std::string explain(bool mask_needs_grad, Arguments... arguments, bool infers,
                             bool invariant, std::optional<Tensor> summary, bool allows_8bit,
                             std::optional<Tensor> blocks, std::optional<Tensor> patterns) {
    Call call{std::move(arguments)..., invariant, summary, allows_8bit};
    require(blocks.has_value() == patterns.has_value(), "blocks and patterns go together");
    if (blocks) call.sparsity = Sparsity{*blocks, *patterns};
    return explained(call, mask_needs_grad, infers);
  }
};

// Throws if the build cannot run on this card.
std::string describe_card(int64_t device) {
  const Card& card = card_of(device);
  Json json;
  json.add("capability", card.capability).add("has_fast_fp64", card.has_fast_fp64());
  json.add("tensor_speed", card.tensor_speed).add("l2_bytes", card.l2_bytes);
  json.add("peak_bytes_per_microsecond", card.peak_bytes_per_microsecond);
  json.add("longest_in_fp64", unfused::kLongestUnsplit)
      .add("widest_in_fp64", unfused::kWidestUnsplit);
  return json.object();
}

void set_cost(std::string name, double value) { set_cost_constant(name, value); }

void restrict_variants(std::string pattern, int64_t shared_bytes, int64_t scratch_bytes) {
  restrict_planners(pattern, shared_bytes, scratch_bytes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cute_attn, library) {
  library.def("build_info() -> str");
  library.def(("explain(bool mask_needs_grad, " + std::string(Call::kSchema) +
               ", bool infers=False, " + Call::kLaterSchema +
               ", Tensor? blocks=None, Tensor? patterns=None) -> str")
                  .c_str());
  library.def("describe_card(int device) -> str");
  library.def("set_cost(str name, float value) -> ()");
  library.def("restrict_variants(str pattern, int shared_bytes, int scratch_bytes) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CompositeExplicitAutograd, library) {
  library.impl("build_info", TORCH_BOX(&build_info));
  library.impl("explain", TORCH_BOX(&Call::WithTypes<ExplainOver>::explain));
  library.impl("describe_card", TORCH_BOX(&describe_card));
  library.impl("set_cost", TORCH_BOX(&set_cost));
  library.impl("restrict_variants", TORCH_BOX(&restrict_variants));
}

}  // namespace cute_attn::api
