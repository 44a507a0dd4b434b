// Ops that describe the build, and steer its plans for tests and tuning.
#include <torch/csrc/stable/library.h>

#include <sstream>
#include <utility>

#include "dispatch/images.h"
#include "dispatch/launch.h"

namespace cute_attn::api {
namespace {

std::string build_info() {
  std::ostringstream json;
  json << R"({"cuda": ")" << CUDART_VERSION / 1000 << '.' << CUDART_VERSION % 1000 / 10
       << R"(", "cutlass": ")" CUTE_ATTN_CUTLASS_VERSION R"(", "ptx": )" << kTargets.ptx
       << R"(, "sass": [)";
  const char* separator = "";
  for (int target : kTargets.sass) json << std::exchange(separator, ", ") << target;
  json << R"(], "variants": [)";
  separator = "";
  for (const Variant* variant : compiled_variants()) {
    const Geometry& geometry = variant->geometry;
    json << std::exchange(separator, ", ") << R"({"name": ")" << variant->name << R"(", "dim": )"
         << geometry.dim << R"(, "dim_v": )" << geometry.dim_v << R"(, "queries": )"
         << geometry.queries << R"(, "keys": )" << geometry.keys << R"(, "threads": )"
         << geometry.threads << R"(, "shared_bytes": )" << geometry.shared_bytes << '}';
  }
  json << "]}";
  return json.str();
}

void restrict_variants(std::string pattern, int64_t shared_bytes) {
  restrict_plans(pattern, shared_bytes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cute_attn, library) {
  library.def("build_info() -> str");
  library.def("restrict_variants(str pattern, int shared_bytes) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CompositeExplicitAutograd, library) {
  library.impl("build_info", TORCH_BOX(&build_info));
  library.impl("restrict_variants", TORCH_BOX(&restrict_variants));
}

}  // namespace cute_attn::api
