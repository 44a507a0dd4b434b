// Ops that describe the build and its plans as JSON, and steer the plans for tests and tuning.
#include <torch/csrc/stable/library.h>

#include <iomanip>

#include "api/call.h"
#include "dispatch/images.h"
#include "dispatch/launch.h"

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
  const Geometry& geometry = variant.geometry;
  Json json;
  json.add("name", std::quoted(variant.name))
      .add("queries", geometry.queries)
      .add("keys", geometry.keys);
  json.add("dim", geometry.dim).add("dim_v", geometry.dim_v).add("all_keys", geometry.all_keys);
  json.add("blocked", geometry.columns > 0)
      .add("unfused", geometry.columns > 0)
      .add("fp32", geometry.parts > 1);
  json.add("packed", geometry.packed)
      .add("decodes", geometry.decodes)
      .add("whole_heads", geometry.whole_heads)
      .add("defers", geometry.defers)
      .add("does_chores", geometry.can_fuse_pre_post);
  json.add("threads", geometry.threads).add("shared_bytes", geometry.shared_bytes);
  return json;
}

std::string build_info() {
  Json sass, variants;
  for (int target : kTargets.sass) sass.add(target);
  for (const Variant* variant : compiled_variants()) variants.add(described(*variant).object());
  const std::string cuda =
      std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
  return Json()
      .add("cuda", std::quoted(cuda))
      .add("cutlass", std::quoted(CUTE_ATTN_CUTLASS_VERSION))
      .add("ptx", kTargets.ptx)
      .add("sass", sass.list())
      .add("variants", variants.list())
      .object();
}

std::string explained(const Call& call, bool mask_needs_grad, bool infers) {
  const Problem problem = call.problem();
  Json passes, copies;
  if (!has_no_scores(problem)) {
    const int device = call.query.get_device_index();
    auto add = [&](const Variant& variant, int64_t blocks, int splits, int64_t scratch_bytes,
                   int chore_distance = 0) {
      passes.add(described(variant)
                     .add("blocks", blocks)
                     .add("splits", splits)
                     .add("scratch_bytes", scratch_bytes)
                     .add("chore_distance", chore_distance)
                     .object());
    };
    Plan forward = plan_for(Pass::forward, problem, device, {call.forced_family(), infers});
    Plan backward = plan_for(Pass::backward, problem, device, {call.forced_family()});
    std::optional<MaskGradientPlan> mask_plan;
    if (mask_needs_grad && !backward.sums_mask_gradient())
      mask_plan = plan_mask_gradient(backward, call.mask_shape(), device);
    for (Plan* plan : {&forward, &backward}) {
      add(*plan->variant, plan->blocks, plan->parts(), plan->place(nullptr),
          plan->pre_post.distance);
    }
    if (mask_plan) {
      const auto& [variant, gradient] = *mask_plan;
      const int64_t floats = int64_t{gradient.splits} * gradient.batches * gradient.heads *
                             gradient.rows * gradient.columns;
      add(*variant, gradient.blocks(), gradient.splits,
          gradient.is_final(call.mask_shape()) ? 0 : 4 * floats);
    }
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
  static std::string explain(bool mask_needs_grad, Arguments... arguments, bool infers) {
    return explained({std::move(arguments)...}, mask_needs_grad, infers);
  }
};

void require_card(int64_t device) { card_of(device); }

void restrict_variants(std::string pattern, int64_t shared_bytes, int64_t scratch_bytes) {
  restrict_plans(pattern, shared_bytes, scratch_bytes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cute_attn, library) {
  library.def("build_info() -> str");
  library.def(("explain(bool mask_needs_grad, " + std::string(Call::kSchema) +
               ", bool infers=False) -> str")
                  .c_str());
  library.def("require_card(int device) -> ()");
  library.def("restrict_variants(str pattern, int shared_bytes, int scratch_bytes) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CompositeExplicitAutograd, library) {
  library.impl("build_info", TORCH_BOX(&build_info));
  library.impl("explain", TORCH_BOX(&Call::WithTypes<ExplainOver>::explain));
  library.impl("require_card", TORCH_BOX(&require_card));
  library.impl("restrict_variants", TORCH_BOX(&restrict_variants));
}

}  // namespace cute_attn::api
