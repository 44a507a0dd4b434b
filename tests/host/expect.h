#pragma once

#include <cstdio>
#include <cstdlib>

#define EXPECT(...)                                                                   \
  do {                                                                                \
    if (!(__VA_ARGS__)) {                                                             \
      std::fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::exit(1);                                                                   \
    }                                                                                 \
  } while (false)
