// The two failures that have types of their own in Python. The stable ABI delivers every exception
// as a RuntimeError, so cute_attn/_errors.py tells these apart by the start of the message.
#pragma once

#include <stdexcept>
#include <string>

namespace cute_attn {

// A legitimate call that no kernel serves. It is thrown before any launch.
struct Unsupported : std::runtime_error {
  explicit Unsupported(const std::string& reason)
      : std::runtime_error("cute_attn: unsupported: " + reason) {}
};

// It starts as torch's message does, because some batch-size finders look for those words.
struct OutOfMemory : std::runtime_error {
  explicit OutOfMemory(const std::string& action)
      : std::runtime_error("CUDA out of memory. cute_attn was " + action) {}
};

}  // namespace cute_attn
