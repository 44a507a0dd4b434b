// Against the known answers that Philox's authors publish for ten rounds.
#include "tile/philox.h"

#include <algorithm>

#include "expect.h"

using namespace cute_attn;

bool equal(PhiloxBlock a, PhiloxBlock b) { return std::ranges::equal(a.words, b.words); }

int main() {
  EXPECT(equal(philox<10>({0, 0, 0, 0}, 0), {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT(equal(philox<10>({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
               {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}
