// A warp's attention for 16 queries of one KV head, on tensor cores, with an online softmax.
#pragma once

#include "attention_tiles.cuh"
#include "ptx_mma.cuh"

namespace onnxq::cuda {

constexpr int kWarpQueries = 16;
constexpr float kLog2OfE = 1.44269504f;

// Less than any score, yet finite: so a query that has seen nothing needs no branch.
constexpr float kLowestScore = -3.40282347e38f;

__device__ __forceinline__ float fade(float score, float top) {
  return ptx::power_of_two((score - top) * kLog2OfE);
}

// One of a lane's two queries. Lanes 4r to 4r + 3 have the rows r and r + 8.
struct Query {
  int first_seen, last_seen;
  int64_t bias;  // where its row starts

  __device__ __forceinline__ static Query of(const OnnxqAttention& op, const Extent& extent,
                                             int64_t batch, int head, int token) {
    return {extent.first_seen(op, token), extent.last_seen(op, token),
            batch * op.bias_strides[0] + head * op.bias_strides[1] + token * op.bias_strides[2]};
  }
};

// kKeys neighbouring slots.
struct KeyTile {
  int first;
  uint64_t visible;  // a bit for each
};

// Tiles run back from the newest slot, which leaves the oldest one ragged.
template <int kKeys>
struct KeyWalk {
  int64_t batch;
  int kv_head;
  int oldest, newest;  // the slots that any of the team's queries sees
  int step;            // from one of the team's tiles to its next

  __device__ __forceinline__ KeyTile tile_at(const OnnxqAttention& op, int first) const {
    uint64_t visible = 0;
#pragma unroll
    for (int done = 0; done < kKeys; done += kWarpSize) {
      const int slot = first + done + lane();
      const bool seen =
          done + lane() < kKeys && slot >= oldest && slot <= newest && !is_padding(op, batch, slot);
      visible |= uint64_t{__ballot_sync(kWholeWarp, seen)} << done;
    }
    return {first, visible};
  }

  __device__ __forceinline__ bool reaches(int first) const { return first + kKeys > oldest; }

  template <class S, class Threads>
  __device__ __forceinline__ void request(const OnnxqAttention& op, const HeadRows& rows,
                                          const KeyTile& tile, uint32_t to,
                                          int count = kKeys) const {
    const uint8_t* first = rows.at(batch, kv_head, tile.first);
    request_rows<S, Threads>(rows, op.head_size, to, count,
                             [first, visible = tile.visible, stride = rows.slot_stride](int i) {
                               return visible >> i & 1 ? first + i * stride : nullptr;
                             });
  }
};

template <class S, int kKeys>
class WarpAttention {
  using T = typename S::T;
  using Scores = FragmentC[kKeys / 8];

 public:
  // The weighted values so far, as a 16 x kWidth matrix; and for each query the score that the
  // weights are relative to, and this lane's part of their total.
  FragmentC sums[S::kWidth / 8] = {};
  float top[2] = {kLowestScore, kLowestScore}, total[2] = {};

  // The team has requested the queries, and the keys and values of `tile`, to these offsets. Each
  // of keys and values is refilled while the other is multiplied.
  template <class Threads>
  __device__ __forceinline__ void attend(const Attention& job, const KeyWalk<kKeys>& walk,
                                         KeyTile tile, const Query (&queries)[2],
                                         uint32_t query_rows, uint32_t key_rows,
                                         uint32_t value_rows) {
    const OnnxqAttention& op = job.op;
#pragma unroll 1
    for (bool first = true; walk.reaches(tile.first); first = false) {
      ptx::wait_for_copies<0>();
      Threads::synchronize();  // the keys are there, and the last values are free
      if (!first) walk.template request<S, Threads>(op, job.values, tile, value_rows);
      const KeyTile next = walk.tile_at(op, tile.first - walk.step);
      Scores scores = {};
      multiply_keys(query_rows, key_rows, scores);

      ptx::wait_for_copies<0>();
      Threads::synchronize();  // the values are there, and the keys are free
      if (walk.reaches(next.first)) walk.template request<S, Threads>(op, job.keys, next, key_rows);
      adjust(op, tile, queries, scores);
      turn_into_weights(scores);
      add_values(value_rows, scores);
      tile = next;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) total[half] = combine_lanes<4>(total[half], Sum{});
  }

 private:
  // ldmatrix moves words, so this is the same for every type: an mma takes two chunks of each row.
  __device__ __forceinline__ static void multiply_keys(uint32_t queries, uint32_t keys,
                                                       Scores& scores) {
    queries += lane() % 16 * S::kStride + lane() / 16 * kChunkBytes;
    keys += (lane() / 16 * 8 + lane() % 8) * S::kStride + lane() / 8 % 2 * kChunkBytes;
#pragma unroll 4
    for (int offset = 0; offset < S::kBytes; offset += 2 * kChunkBytes) {
      const uint4 q = ptx::load_matrices(shared_at(queries + offset));
#pragma unroll
      for (int i = 0; i < kKeys / 8; i += 2) {
        const uint4 k = ptx::load_matrices(shared_at(keys + offset + 8 * i * S::kStride));
        ptx::mma<T>({{q.x, q.y, q.z, q.w}}, {{k.x, k.y}}, scores[i]);
        ptx::mma<T>({{q.x, q.y, q.z, q.w}}, {{k.z, k.w}}, scores[i + 1]);
      }
    }
  }

  // Calls use(score, which query, which key of the tile, less the lane's first).
  template <class Use>
  __device__ __forceinline__ static void for_each(Scores& scores, Use use) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      use(scores[i / 4].values[i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  // The scale, the soft cap, the bias, and what is hidden.
  __device__ __forceinline__ static void adjust(const OnnxqAttention& op, const KeyTile& tile,
                                                const Query (&queries)[2], Scores& scores) {
    for_each(scores, [&](float& score, int, int) { score *= op.scale; });
    if (op.softcap > 0) {
      const float exponent = 2 * kLog2OfE / op.softcap;
      for_each(scores, [&](float& score, int, int) {
        score = op.softcap * (1 - 2 / (1 + ptx::power_of_two(score * exponent)));  // tanh
      });
    }
    const int own = 2 * (lane() % 4);
    uint64_t seen[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query& query = queries[half];
      seen[half] = tile.visible & lowest_bits(query.last_seen + 1 - tile.first) &
                   ~lowest_bits(query.first_seen - tile.first);
    }
    if (op.bias) {
      for_each(scores, [&](float& score, int half, int key) {
        const T* entry =
            static_cast<const T*>(op.bias) + queries[half].bias + tile.first + own + key;
        uint32_t bits = 0;
        ptx::load_if<T>(seen[half] >> own >> key & 1, bits, entry);
        score += widen_bits<T>(bits);
      });
    }
    if ((seen[0] & seen[1]) == lowest_bits(kKeys)) return;
    for_each(scores, [&](float& score, int half, int key) {
      if (!(seen[half] >> own >> key & 1)) score = -INFINITY;
    });
  }

  __device__ __forceinline__ static uint64_t lowest_bits(int count) {
    return count <= 0 ? 0 : ~uint64_t{0} >> (64 - lesser(count, kKeys));
  }

  __device__ __forceinline__ void turn_into_weights(Scores& scores) {
    float highest[2] = {top[0], top[1]}, factor[2];
    for_each(scores,
             [&](float score, int half, int) { highest[half] = fmaxf(highest[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float now =
          combine_lanes<4>(highest[half], [](float a, float b) { return fmaxf(a, b); });
      factor[half] = fade(top[half], now);
      total[half] *= factor[half];
      top[half] = now;
    }
    for_each(scores, [&](float& score, int half, int) {
      score = fade(score, top[half]);
      total[half] += score;
    });
#pragma unroll
    for (int i = 0; i < S::kWidth / 2; ++i) sums[i / 4].values[i % 4] *= factor[i / 2 % 2];
  }

  __device__ __forceinline__ void add_values(uint32_t values, const Scores& weights) {
    if constexpr (std::is_same_v<T, float>) {
      // A lane has the weights of keys 2q and 2q + 1, so those take the mma's places q and q + 4.
      values += 2 * (lane() % 4) * S::kStride + lane() / 4 * sizeof(float);
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const float* w = weights[i].values;
        const FragmentA a = {
            {bits_of_float(w[0]), bits_of_float(w[2]), bits_of_float(w[1]), bits_of_float(w[3])}};
#pragma unroll
        for (int j = 0; j < S::kWidth / 8; ++j) {
          const uint8_t* value = shared_at(values + 8 * i * S::kStride + 8 * j * sizeof(float));
          ptx::mma<T>(a, {{ptx::load<Pair>(value), ptx::load<Pair>(value + S::kStride)}}, sums[j]);
        }
      }
    } else {
      values += lane() % 16 * S::kStride + lane() / 16 * kChunkBytes;
#pragma unroll
      for (int i = 0; i < kKeys / 8; i += 2) {
        FragmentA a;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float* w = weights[i + j / 2].values + j % 2 * 2;
          a.pairs[j] = ptx::narrow_pair<T>(w[0], w[1]);
        }
#pragma unroll
        for (int j = 0; j < S::kWidth / 8; j += 2) {
          const uint4 v = ptx::load_transposed_matrices(
              shared_at(values + 8 * i * S::kStride + j * kChunkBytes));
          ptx::mma<T>(a, {{v.x, v.y}}, sums[j]);
          ptx::mma<T>(a, {{v.z, v.w}}, sums[j + 1]);
        }
      }
    }
  }
};

// A query that saw nothing has sums of zero, and keeps them. If a sink's weight overflows, the sink
// has all the weight, and the output is rightly zero too.
__device__ __forceinline__ float inverse_of_total(const OnnxqAttention& op, int head, float top,
                                                  float total) {
  if (op.sinks) total += fade(ptx::load<float>(op.sinks + head), top);
  return total == 0.0f ? 0.0f : 1.0f / total;
}

// Writes kCount elements of a head's output, from `index`.
template <class T, int kCount>
__device__ __forceinline__ void write_attended(const Attention& job, int64_t head_row, int index,
                                               const Floats<kCount>& values) {
  T* destination = static_cast<T*>(job.op.output) + head_row * job.op.head_size + index;
  if (!job.aligned_output) {
    store_ragged(destination, values, job.op.head_size - index);
  } else if (index < job.op.head_size) {
    store_aligned(destination, values);
  }
}

}  // namespace onnxq::cuda
