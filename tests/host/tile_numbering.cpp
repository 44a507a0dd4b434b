// Every sequence has tiles of its own for its rows and one more, and a tile finds its way back.
#include <random>
#include <vector>

#include "attention/quantized.h"
#include "expect.h"

using namespace cute_attn;

void check(const Lengths& lengths, int batch, int longest, int rows) {
  constexpr int kHeads = 3;
  const TileNumbering numbering = TileNumbering::make(lengths, batch, kHeads, longest, rows);
  for (int index = 0; index < batch * kHeads; ++index) {
    const int sequence = index / kHeads, head = index % kHeads;
    for (int tile = 0; tile <= ceil_div(lengths.span(sequence, longest).length, rows); ++tile) {
      const int number = numbering.first(lengths, sequence, head) + tile;
      EXPECT(number < numbering.count);
      const TileNumbering::Place place = numbering.find(lengths, batch, number);
      EXPECT(place.batch == sequence && place.head == head && place.tile == tile);
    }
  }
}

int main() {
  std::mt19937 random;
  for (int trial = 0; trial < 3000; ++trial) {
    const int rows = 32 * (2 + trial % 3), batch = 1 + random() % 6, longest = 1 + random() % 400;
    std::vector<int> starts{int(random() % 3 * 100)};
    for (int i = 0; i < batch; ++i)
      starts.push_back(starts.back() + random() % 3 * (random() % 200));
    check({}, batch, longest, rows);
    check({starts.data(), starts.back()}, batch, longest, rows);
  }
}
