#include "plan/variants.h"

#include "fp64/backward.h"
#include "fp64/forward.h"
#include "fp64/mask_gradient.h"
#include "sm80/backward.h"
#include "sm80/block_decode.h"
#include "sm80/decode.h"
#include "sm80/forward.h"
#include "sm80/fp32_backward.h"
#include "sm80/fp32_forward.h"
#include "sm80/fp32_mask_gradient.h"
#include "sm80/mask_gradient.h"
#include "sm80/quantized_forward.h"
#include "sm80/short_backward.h"
#include "sm80/short_forward.h"
#include "sm80/tangent.h"
#include "sm80/unfused.h"
#include "sm90/backward.h"
#include "sm90/backward_deferred.h"
#include "sm90/backward_pair.h"
#include "sm90/backward_wide.h"
#include "sm90/decode.h"
#include "sm90/forward.h"
#include "sm90/latent_decode.h"
#include "sm90/mask_gradient.h"
#include "sm90/quantized_forward.h"
#include "sm90/tangent.h"
#include "sm90/unfused.h"
#include "sm90/wide_forward.h"

namespace cute_attn {
namespace {

template <class Config>
class VariantOf final : public Variant {
 public:
  constexpr VariantOf(std::string_view name, bool general, std::string_view kernel, int tflops,
                      Config config)
      : Variant(config.spec(), name, kernel, general, tflops), config_(config) {}

  bool serves(const Job& job) const override { return config_.serves(job); }
  double cost(const Job& job) const override { return config_.cost(job); }
  Report launches(const Job& job, Plan& plan) const override { return config_.launches(job, plan); }
  Features features() const override { return config_.features(); }

 private:
  Config config_;
};

// Each row stands for one or two calls of BUILD(name, general, kernel, tflops, fields...).
#define BUILD_plain(name, ...) BUILD(name, false, __VA_ARGS__)
#define BUILD_general(name, ...) BUILD(name##_general, true, __VA_ARGS__)
#define BUILD_fp32(...) BUILD_general(__VA_ARGS__)
#define BUILD_e4m3(...) BUILD_plain(__VA_ARGS__)
#define BUILD_both(...) BUILD_plain(__VA_ARGS__) BUILD_general(__VA_ARGS__)
#define VARIANT(kernel, label, builds, ...) BUILD_##builds(kernel##_##label, kernel, __VA_ARGS__)

#define KERNEL(name, source, Config, function, targets) using name##_config = Config;
#define BUILD(name, general, kernel, tflops, ...) \
  constexpr VariantOf name(#name, general, #kernel, tflops, kernel##_config{__VA_ARGS__});
#include "plan/variants.def"
#undef BUILD
#undef KERNEL

#define KERNEL(...)
#define BUILD(name, ...) &name,
constexpr const Variant* kVariants[] = {
#include "plan/variants.def"
};

}  // namespace

std::span<const Variant* const> all_variants() { return kVariants; }

}  // namespace cute_attn
