#pragma once

#include <cstdint>

namespace cute_attn {

// Hands out consecutive, aligned pieces of one buffer. Without a buffer it only counts.
class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  template <class T>
  void place(T*& pointer, int64_t count) {
    pointer = base_ && count ? reinterpret_cast<T*>(base_ + bytes_) : nullptr;
    bytes_ += (count * sizeof(T) + 255) / 256 * 256;
  }

  int64_t bytes() const { return bytes_; }

 private:
  char* base_;
  int64_t bytes_ = 0;
};

}  // namespace cute_attn
