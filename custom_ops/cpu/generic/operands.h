// What every task of a matmul reads: the op, its weight, and A packed for the chosen product.
#pragma once

#include "elements.h"
#include "float_product.h"
#include "int8_product.h"
#include "norm.h"

namespace onnxq::cpu {
namespace {

// Elements of A that a packing task takes.
constexpr int64_t kPackTaskSize = 2 << 10;

Product choose_product(const OnnxqQuantMatMul& op) {
  Product product = with_any_code_width(op.weight.bits, [&op](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    return op.compute == ONNXQ_COMPUTE_FLOAT
               ? float_product<widened_bits(kBits)>(op.weight.block_size)
               : int8_product<kBits>(op.weight.block_size);
  });
  // Eight rows go as four and four, since a short tile wastes much of each load of the panel.
  product.tile_rows = ceil_div(op.m, ceil_div(op.m, product.tile_rows));
  return product;
}

struct Operands {
  Operands(const OnnxqQuantMatMul& given, const ThreadPool& pool) : op(given) {
    const int64_t rows = round_up(ceil_div(kPackTaskSize, op.weight.k), product.tile_rows);
    parallel_for(pool, ceil_div(op.m, rows), [&](int64_t task) {
      for (int64_t row = task * rows; row < smaller(op.m, (task + 1) * rows); ++row) {
        pack_row(row);
      }
    });
  }

  // The tile that starts at `first_row` is [block][row], without gaps even if it is short.
  int tile_height(int64_t first_row) const {
    return smaller<int64_t>(product.tile_rows, op.m - first_row);
  }

  uint8_t* tile_at(int64_t first_row, int64_t block) const {
    return packed.data + first_row * packed_row_bytes +
           block * tile_height(first_row) * product.packed_block_bytes;
  }

  int blocks_in_chunk(int64_t first_block) const {
    return smaller<int64_t>(chunk_blocks, blocks - first_block);
  }

  // Some blocks of a strip, as the product takes them.
  Strip codes_of(int64_t column, int64_t block, int count, PaddedStrip& padded) const {
    return product.takes_any_width ? weight.stored_codes(column, block, count, padded)
                                   : weight.widened_codes(column, block, count, padded);
  }

  void pack_row(int64_t row) const {
    const int64_t k = op.weight.k, row_in_tile = row % product.tile_rows;
    const bool has_prologue = op.norm != ONNXQ_NORM_NONE || op.gain || op.shift;
    const Standardizer norm = measure_row(op.norm, op.epsilon, op.a, op.type, row * k, k);
    float buffer[kChunk];
    for (int64_t block = 0; block < blocks; block += chunk_blocks) {
      const int64_t first = block * block_size, padded = blocks_in_chunk(block) * block_size;
      const int64_t count = smaller(padded, k - first);
      const float* values = buffer;
      if (count == padded && !has_prologue && !op.normed) {
        values = view_floats(op.a, op.type, row * k + first, count, buffer);
      } else {
        read_floats(op.a, op.type, row * k + first, count, buffer);
        if (has_prologue) normalize(buffer, count, norm, op.gain, op.shift, first);
        if (op.normed) write_floats(buffer, count, op.normed, op.type, row * k + first);
        memset(buffer + count, 0, (padded - count) * sizeof(float));
      }
      product.pack(values, blocks_in_chunk(block), block_size, row_in_tile,
                   tile_height(row - row_in_tile), tile_at(row - row_in_tile, block));
    }
  }

  const OnnxqQuantMatMul op;
  const Product product = choose_product(op);
  const WeightReader weight{op.weight};
  const int block_size = op.weight.block_size, chunk_blocks = kChunk / block_size;
  const int64_t blocks = blocks_per_row(op.weight);
  const int64_t packed_row_bytes = blocks * product.packed_block_bytes;
  const Scratch packed{static_cast<size_t>(op.m * packed_row_bytes)};
};

// The columns of a task that does about `size` multiply-adds for each row of A: a power of two,
// and a multiple of a panel's width.
int columns_per_task(int64_t size, int64_t k) {
  int columns = kSpan;
  while (columns > larger(kTileVectors * kLanes, 16) && columns * k > size) columns /= 2;
  return columns;
}

// Cuts `total` columns into tasks of at most `most`, which start at multiples of `unit`. The tasks
// are alike and even in number, or in a small matrix one thread would wait for another's last.
class ColumnTasks {
 public:
  ColumnTasks(int64_t total, int most, int unit)
      : total_(total), unit_(unit), units_(ceil_div(total, unit)), count_(ceil_div(total, most)) {
    if (count_ > 1) count_ = smaller(round_up(count_, 2), units_);
  }

  int64_t count() const { return count_; }
  int64_t first(int64_t task) const { return smaller(units_ * task / count_ * unit_, total_); }
  int width(int64_t task) const { return first(task + 1) - first(task); }

 private:
  int64_t total_, unit_, units_, count_;
};

}  // namespace
}  // namespace onnxq::cpu
