// Prints the plan of each call of sweep.h on each card, so that `diff` shows which a change
// touched.
//
// A line has the call, the chosen variants, the scratch, the first launches, and two hashes over
// all launches: one of their kernels and grids, and one of their parameters and tensor maps.
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "cards.h"
#include "plan/planner.h"
#include "plan/variants.h"
#include "sweep.h"

using namespace cute_attn;

namespace {

uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

class Recorder final : public Executor {
 public:
  void launch(const Kernel& kernel, int64_t blocks, const void* params, size_t bytes) override {
    note(std::string(kernel.name) + "_" + std::string(kernel.suffix) + "<" +
         std::to_string(blocks) + "," + std::to_string(kernel.threads) + "," +
         std::to_string(kernel.shared_bytes) + ">");
    // The hash is a sum over the words that are not 0, so it survives a reordering of fields.
    uint64_t sum = 0;
    for (const char* word = static_cast<const char*>(params); bytes >= 4; word += 4, bytes -= 4) {
      if (std::memcmp(word, "\0\0\0", 4) != 0) sum += hash_of({word, 4});
    }
    params_ = params_ * 31 + sum;
  }

  void clear(void*, int64_t bytes) override { note("clear<" + std::to_string(bytes) + ">"); }

  int* tile_counter(int* spare) override { return spare; }

  TensorMap encode(const TensorMapSpec& spec) override {
    static_assert(sizeof(spec) <= sizeof(TensorMap));
    TensorMap map = {};
    std::memcpy(&map, &spec, sizeof(spec));
    return map;
  }

  void print() const {
    std::printf("%s (%d) %016" PRIx64 " %016" PRIx64 "\n", first_.c_str(), count_, grids_, params_);
  }

 private:
  void note(const std::string& launch) {
    constexpr int kShown = 8;
    if (count_++ < kShown) first_ += " " + launch;
    grids_ = grids_ * 31 + hash_of(launch);
  }

  std::string first_;
  int count_ = 0;
  uint64_t grids_ = 0, params_ = 0;
};

Tensors tensors_of(const Problem& problem, const Request& request) {
  using sweep::address, sweep::operand;
  auto of_queries = [&](int number, int dim) {
    return operand(number, problem.heads, problem.queries, dim);
  };
  auto of_keys = [&](int number, int dim) {
    return operand(number, problem.kv_heads(), problem.keys, dim);
  };
  const ForwardCall forward{problem,
                            of_queries(1, problem.dim),
                            of_keys(2, problem.dim),
                            of_keys(3, problem.dim_v),
                            of_queries(4, problem.dim_v),
                            request.infers ? nullptr : address<SplitLse>(5)};
  if (request.pass == Pass::forward) return {{forward}};
  return {{forward, of_queries(6, problem.dim_v), of_queries(7, problem.dim),
           of_keys(8, problem.dim), of_keys(9, problem.dim_v)},
          address(10)};
}

void dump(const Planner& planner, const sweep::Case& one, const char* mode,
          const Request& request) {
  std::printf("sm%d/%d %s %s:", planner.card.capability, planner.card.sms, one.name.c_str(), mode);
  const Choice choice = planner.choose(one.problem, request);
  const Plan plan = planner.plan(one.problem, request, choice);
  auto print = [](const Variant& variant, const Report& report) {
    std::printf(" %s %" PRId64 " %d %d", variant.name.data(), report.blocks, report.splits,
                report.pre_post_distance);
  };
  print(*choice.main, plan.report);
  if (choice.mask_gradient) print(*choice.mask_gradient, plan.mask_gradient_report);
  std::printf(" scratch %" PRId64 " |", plan.scratch.bytes());
  Recorder recorder;
  plan.run(tensors_of(one.problem, request), sweep::address(11), recorder);
  recorder.print();
}

}  // namespace

int main() {
  for (const Card& card : cards::kAll) {
    const Planner planner{card, all_variants()};
    sweep::for_each_case([&](const sweep::Case& one) {
      if (one.problem.is_dense())
        dump(planner, one, "infer", {.pass = Pass::forward, .infers = true});
      dump(planner, one, "forward", {.pass = Pass::forward});
      if (!one.problem.is_cached()) dump(planner, one, "backward", {.pass = Pass::backward});
      if (one.float_mask)
        dump(planner, one, "mask-backward",
             {.pass = Pass::backward, .mask_gradient = one.float_mask});
    });
  }
}
